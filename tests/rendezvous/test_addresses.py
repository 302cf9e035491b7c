"""Finding addresses that work. Every host has a Docker bridge and calls itself 127.0.1.1."""

import ipaddress
import shutil
import socket
import struct

import pytest

import pyc10d
from pyc10d import AuthenticationError, DistNetworkError, DistTimeoutError
from support.hosts import Network
from support.jobs import require, sums_of_ranks, values_of
from test_rendezvous import join_and_sum, own_listeners

pytestmark = pytest.mark.namespaces

FAMILIES = {
    "IPv4": {"ipv4": True, "ipv6": False},
    "IPv6": {"ipv4": False, "ipv6": True},
    "both": {"ipv4": True, "ipv6": True},
}


@pytest.fixture(params=["env", "file"])
def url(request, tmp_path):
    return "env://" if request.param == "env" else f"file://{tmp_path}/job"


def listening_ip():
    ((digits, _),) = own_listeners()
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    return str(ipaddress.ip_address(struct.pack(f"={len(words)}I", *words)))


def advertised(network, layout, url, env=None):
    """The address on which each rank of a working job listens."""

    def body(rank):
        assert join_and_sum(rank, init_method=url) == sums_of_ranks(len(layout))[rank]
        return listening_ip()

    return values_of(network.launch(body, layout, env))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_rank_advertises_its_real_address(family, url, tmp_path):
    layout = [0, 1, 0, 2]
    with Network(tmp_path, 3, **FAMILIES[family]) as network:
        expected = [network[h].ipv6 if family == "IPv6" else network[h].ipv4 for h in layout]
        assert advertised(network, layout, url) == expected


def test_a_name_with_both_families_of_which_one_works(url, tmp_path):
    with Network(tmp_path, ipv6=True) as network:
        network[1].shell(f"ip address del {network[1].ipv4}/24 dev eth0")
        assert advertised(network, [0, 1], url) == [network[0].ipv6, network[1].ipv6]


def test_a_master_whose_name_means_its_bridge_to_itself(network):
    network.names_file(network[0]).write_text("172.17.0.1 n01\n")
    expected = [network[0].ipv4, network[0].ipv4, network[1].ipv4]
    assert advertised(network, [0, 0, 1], "env://") == expected


def test_ipv6_literals(tmp_path):
    with Network(tmp_path, **FAMILIES["IPv6"]) as network:
        expected = [network[0].ipv6, network[1].ipv6]
        assert advertised(network, [0, 1], f"tcp://[{network[0].ipv6}]:29500") == expected
        network[0].shell("ip address del 127.0.0.1/8 dev lo")
        for url in ("tcp://[::1]:29500", "tcp://localhost:29500", f"file://{tmp_path}/job"):
            assert advertised(network, [0, 0], url) == ["::1", "::1"]


def test_addresses_of_rank_0_that_are_silent_or_another_machine_s(tmp_path):
    with Network(tmp_path, 3) as network:
        network[0].shell("""
            ip address add 192.0.2.1/32 dev docker0; ip address add 192.0.2.2/32 dev docker0
            echo 1 > /proc/sys/net/ipv4/conf/all/arp_ignore
        """)
        network[1].shell("ip route add 192.0.2.0/24 dev eth0")
        network[2].shell("ip address add 192.0.2.2/32 dev eth0")

        def body(index):
            if index < 2:
                return join_and_sum(index, init_method=f"file://{tmp_path}/job"), listening_ip()
            with socket.create_server(("", 50000)) as stranger:
                while True:
                    stranger.accept()[0].sendall(b"SSH-2.0\r\n")

        env = {"WORLD_SIZE": 2, "PYC10D_PORT_RANGE": "50000-50009"}
        outcomes = network.spawn(body, [0, 1, 2], lambda index: env | {"RANK": index}, stuck=[2])
        assert [ip for _, ip in values_of(outcomes[:2])] == [network[0].ipv4, network[1].ipv4]


def test_the_user_chooses_the_interface(network, url):
    network[0].shell(f"ip link add fast type veth peer name fast netns {network[1].pid}")
    for index in (0, 1):
        network[index].shell(f"ip address add 192.0.2.{index + 1}/24 dev fast; ip link set fast up")
    found = advertised(network, [0, 1, 0], url, {"PYC10D_SOCKET_IFNAME": "ib0, fast"})
    assert found == ["192.0.2.1", "192.0.2.2", "192.0.2.1"]


def raise_firewall(network):
    require(shutil.which("nft"), "nftables is not installed")
    for host in network.hosts:
        host.shell("""nft '
            add table inet wall
            add chain inet wall input { type filter hook input priority 0; }
            add rule inet wall input tcp dport != { 29500, 50000-50001 } tcp flags == syn drop'
        """)


def test_the_port_range_holds_every_listener(network, url):
    raise_firewall(network)
    advertised(network, [0, 0, 1, 1], url, {"PYC10D_PORT_RANGE": "50000-50001"})


def test_a_firewall_ends_in_a_timeout(network, tmp_path):
    raise_firewall(network)
    url = f"file://{tmp_path}/job"
    outcomes = network.launch(
        lambda rank: join_and_sum(rank, init_method=url, timeout=[60, 2][rank]), [0, 1], stuck=[0]
    )
    assert isinstance(outcomes[1].error, DistTimeoutError) and outcomes[1].error.ranks == [0]


def test_hosts_without_a_common_key(network, url, tmp_path):
    common = {"WORLD_SIZE": 2, "MASTER_ADDR": "n01", "MASTER_PORT": 29500}
    outcomes = network.spawn(
        lambda rank: join_and_sum(rank, init_method=url),
        [0, 1],
        lambda rank: common | {"RANK": rank, "PYC10D_KEY_FILE": tmp_path / f"key{rank}"},
        stuck=[0],
    )
    assert isinstance(outcomes[1].error, AuthenticationError)
    assert "PYC10D_JOB_KEY" in str(outcomes[1].error)


def test_shared_memory_alone_cannot_span_hosts(network):
    for outcome in network.launch(lambda _: pyc10d.init_process_group(transport="shm"), [0, 1]):
        assert isinstance(outcome.error, DistNetworkError) and outcome.error.ranks == [1]
