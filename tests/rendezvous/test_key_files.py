"""Key files as people and container platforms provide them."""

import os
import tempfile
from pathlib import Path

import pytest

import pyc10d
from pyc10d._net import keys
from support.jobs import sum_of_ranks, sums_of_ranks, values_of

USER = 54321


@pytest.mark.parametrize(
    ("content", "mode", "advice"),
    [("secret", 0o644, "chmod 600"), ("secret", 0o640, "chmod 600"), ("\n", 0o600, "is empty")],
)
def test_a_refusal_says_what_to_do(tmp_path, monkeypatch, content, mode, advice):
    (path := tmp_path / "key").write_text(content)
    path.chmod(mode)
    monkeypatch.setenv("PYC10D_KEY_FILE", str(path))
    with pytest.raises(pyc10d.AuthenticationError, match=advice):
        keys.from_user_file()
    assert path.read_text() == content


@pytest.fixture
def folder():
    """Unlike tmp_path, one that another user can reach."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


def mount_secret(host, folder, mode, group=0, access="ro"):
    """As the kubelet does: root's file on a tmpfs, behind two symbolic links."""
    host.shell(f"""
        mount -t tmpfs tmpfs {folder}
        cd {folder}
        mkdir ..2024_01_01
        echo secret > ..2024_01_01/key
        chown 0:{group} ..2024_01_01/key
        chmod {mode} ..2024_01_01/key
        ln -s ..2024_01_01 ..data
        ln -s ..data/key key
        mount -o remount,bind,{access} {folder}
    """)


def become_user():
    os.setgroups([])
    os.setgid(USER)
    os.setuid(USER)


@pytest.mark.parametrize(
    ("mode", "group", "access"), [("644", 0, "ro"), ("440", USER, "ro"), ("440", USER, "rw")]
)
def test_a_kubernetes_secret(network, folder, mode, group, access):
    def join(rank):
        "".encode("idna")  # loads the codec, since Python itself may be in root's home
        become_user()
        pyc10d.init_process_group(timeout=60)
        return sum_of_ranks()

    for host in network.hosts:
        mount_secret(host, folder, mode, group, access)
    outcomes = network.launch(join, [0, 1], {"PYC10D_KEY_FILE": folder / "key"})
    assert values_of(outcomes) == sums_of_ranks(2)


@pytest.mark.parametrize(
    ("mode", "access", "name", "advice"),
    [
        ("644", "rw", "key", "mount it read-only"),
        ("666", "ro", "key", "written by anybody"),
        ("400", "ro", "key", "fsGroup"),
        ("644", "ro", "", "is a folder"),
        ("644", "ro", "kye", "Check the path"),
    ],
)
def test_a_secret_that_is_mounted_wrongly(network, folder, mode, access, name, advice):
    def read(_):
        become_user()
        keys.from_user_file()

    mount_secret(network[0], folder, mode, access=access)
    (outcome,) = network.spawn(read, [0], lambda _: {"PYC10D_KEY_FILE": folder / name})
    assert isinstance(outcome.error, pyc10d.AuthenticationError) and advice in str(outcome.error)
