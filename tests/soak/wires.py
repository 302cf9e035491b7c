"""Faults of the network, made only inside a hosts.Network."""

import contextlib
import os
from pathlib import Path


def _connections(pid):
    """A process's established TCP connections, each as (own end, other end) in /proc's notation."""
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            sockets.add(os.readlink(descriptor))
    tables = [Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")]
    rows = [row.split() for t in tables if t.exists() for row in t.read_text().splitlines()[1:]]
    # The last 8 digits of an address are the same for IPv4 and for its IPv6 form.
    return [
        (r[1][-13:], r[2][-13:]) for r in rows if r[3] == "01" and f"socket:[{r[9]}]" in sockets
    ]


def _port(end):
    return int(end.rpartition(":")[2], 16)


def reset(host, pids, rank, dice):
    """Resets one, some or all of the rank's connections. Returns the ranks at their ends."""
    own = _connections(pids[rank])
    chosen = dice.sample(own, min(len(own), dice.choice((1, 3, len(own), len(own)))))
    ends = {rank}
    for other, pid in pids.items():
        if any((far, near) in chosen for near, far in _connections(pid)):
            ends.add(other)
    tests = [f"( sport = :{_port(near)} and dport = :{_port(far)} )" for near, far in chosen]
    if tests:
        host.shell(f"ss -K -tn '{' or '.join(tests)}'")
    return ends


def partition(network, host):
    network.switch.shell(f"""nft '
        add table bridge cut
        add chain bridge cut forward {{ type filter hook forward priority 0; }}
        add rule bridge cut forward iifname {host.name} drop
        add rule bridge cut forward oifname {host.name} drop'
    """)


def heal(network):
    network.switch.shell("nft delete table bridge cut")
    # Or an address that could not be resolved meanwhile would stay unreachable for a second.
    for host in network.hosts:
        host.shell("ip neighbour flush dev eth0")
