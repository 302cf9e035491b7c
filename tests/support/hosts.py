"""Several hosts on one machine: namespaces joined by veth pairs and a bridge.

Each host has its own network, name and /etc/hosts. The bridge is in a namespace too, so nothing
can reach or change the machine's network. A namespace is held by a process that ends with the
test's, so even a killed test leaves none behind.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pyc10d
from support import jobs

_KINDS = ("net", "uts", "mnt")
_UNSHARE = ["unshare", "--net", "--uts", "--mount"]


@functools.cache
def _can_make_namespaces():
    has_tools = all(map(shutil.which, ("ip", "unshare", "nsenter")))
    return has_tools and subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0


class Host:
    """Can be pickled, so a rank's function may refer to it."""

    def __init__(self, index, pid):
        self.name, self.pid = f"n{index + 1:02}", pid
        # Both ranges are reserved for examples.
        self.ipv4, self.ipv6 = f"198.51.100.{index + 1}", f"2001:db8::{index + 1}"

    @property
    def prefix(self):
        """Put before a command to run it on this host."""
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--wd"]

    def shell(self, script):
        command = [*self.prefix, "sh", "-ec", script]
        done = subprocess.run(command, capture_output=True, text=True, timeout=jobs.PATIENCE_S)
        assert done.returncode == 0, f"{script}\n{done.stderr}"
        return done.stdout

    def enter(self):
        """Moves the calling process, which must have one thread, to this host."""
        libc, folder = ctypes.CDLL(None, use_errno=True), os.getcwd()
        for kind in _KINDS:
            with open(f"/proc/{self.pid}/ns/{kind}") as namespace:
                assert libc.setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())
        os.chdir(folder)

    def sent_bytes(self, interface="eth0"):
        """Since the host was made, headers included."""
        return int(self.shell(f"cat /sys/class/net/{interface}/statistics/tx_bytes"))

    def processes(self):
        own = os.readlink(f"/proc/{self.pid}/ns/net")
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(process / "ns/net") == own:
                    yield int(process.name)


class Network:
    """Hosts n01, n02 and so on, each with an interface eth0.

    A host's end of its cable is its eth0. The other end is on `switch`, and has the host's name.
    As on Debian, a host's own name means 127.0.1.1 to itself. Each host also has a bridge like
    Docker's, which comes before eth0 and has the same address everywhere.

    A layout gives the host of each rank: [0, 1, 0] puts ranks 0 and 2 on n01, and rank 1 on n02.
    """

    def __init__(self, folder, count=2, *, ipv4=True, ipv6=False):
        jobs.require(_can_make_namespaces(), "network namespaces need root and iproute2")
        self._folder, self._ipv4, self._ipv6 = folder, ipv4, ipv6
        self._cleanup = contextlib.ExitStack()
        try:
            self.switch = self._add_namespace(count)
            self.switch.shell(
                "ip link add wires type bridge mcast_snooping 0; ip link set wires up"
            )
            self.hosts = [self._add_namespace(index) for index in range(count)]
            for host in self.hosts:
                self._name(host)
                self._plug_in(host)
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def __getitem__(self, index):
        return self.hosts[index]

    def close(self):
        self._cleanup.close()

    def _add_namespace(self, index):
        holder = subprocess.Popen(
            [*_UNSHARE, "sh", "-c", "echo ready; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=self._folder,
        )
        self._cleanup.enter_context(holder)
        assert holder.stdout.readline() == b"ready\n"
        host = Host(index, holder.pid)
        self._cleanup.callback(self._switch_off, host)
        return host

    @staticmethod
    def _switch_off(host):
        for pid in list(host.processes()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _name(self, host):
        lines = ["127.0.0.1 localhost", "::1 localhost", f"127.0.1.1 {host.name}"]
        for other in self.hosts:
            if other is not host:
                lines += [f"{other.ipv6} {other.name}"] * self._ipv6
                lines += [f"{other.ipv4} {other.name}"] * self._ipv4
        self.names_file(host).write_text("\n".join(lines) + "\n")
        host.shell(f"""
            hostname {host.name}
            mount --bind '{self.names_file(host)}' /etc/hosts
            mount -t tmpfs tmpfs /dev/shm
            mount -t sysfs -o ro sysfs /sys
        """)

    def _plug_in(self, host):
        host.shell("ip link set lo up; ip link add docker0 type bridge; ip link set docker0 up")
        self.switch.shell(f"""
            ip link add {host.name} type veth peer name eth0 netns {host.pid}
            ip link set {host.name} master wires up
        """)
        steps = []
        if self._ipv4:
            steps += ["ip address add 172.17.0.1/16 dev docker0"]
            steps += [f"ip address add {host.ipv4}/24 dev eth0"]
        if self._ipv6:
            steps += ["ip address add fd00:17::1/64 dev docker0 nodad"]
            steps += [f"ip address add {host.ipv6}/64 dev eth0 nodad"]
        else:
            steps += ["echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6"]
        host.shell("\n".join([*steps, "ip link set eth0 up"]))
        # The kernel may take a second to notice the carrier.
        for side, name in ((host, "eth0"), (self.switch, host.name), (self.switch, "wires")):
            side.shell(f"until ip link show {name} | grep -q 'state UP'; do sleep 0.01; done")

    def names_file(self, host):
        """The host's /etc/hosts, which a test may rewrite."""
        return self._folder / f"{host.name}.hosts"

    def remote_shell(self):
        """A program that stands in for ssh: `program [-options] HOST COMMAND...`."""
        cases = "".join(f"{host.name}) enter='{' '.join(host.prefix)}';; " for host in self.hosts)
        path = self._folder / "remote-shell"
        path.write_text(
            "#!/bin/sh\n"
            'while [ "${1#-}" != "$1" ]; do shift; done\n'
            f'case "$1" in {cases}*) exit 255;; esac\n'
            'shift; exec $enter sh -c "$*"\n'
        )
        path.chmod(0o755)
        return path

    def spawn(self, function, layout, env=lambda index: {}, stuck=()):
        """Like jobs.spawn, with process i on host layout[i]."""
        places = [self.hosts[index] for index in layout]

        def on_host(index):
            places[index].enter()
            return function(index)

        return jobs.spawn(on_host, len(layout), env, stuck)

    def launch(self, function, layout, env=None, stuck=()):
        """Like jobs.launch: function(rank) finds RANK, WORLD_SIZE and the master's address."""
        master = {"MASTER_ADDR": self.hosts[layout[0]].name, "MASTER_PORT": 29500}
        common = master | {"WORLD_SIZE": len(layout)} | (env or {})
        return self.spawn(function, layout, lambda rank: common | {"RANK": rank}, stuck)

    def attempt(
        self, function, layout, transport="auto", *, timeout=jobs.PATIENCE_S / 2, env=None, stuck=()
    ):
        """Like jobs.attempt: runs function(rank, size) in a job, and returns the Outcomes."""

        def in_job(rank):
            pyc10d.init_process_group(transport=transport, timeout=timeout)
            return function(rank, len(layout))

        return self.launch(in_job, layout, env, stuck)

    def run(self, function, layout, transport="auto", **options):
        """The same for a job that must succeed; returns each rank's value."""
        return jobs.values_of(self.attempt(function, layout, transport, **options))

    def run_commands(self, commands, layout, env=None):
        """Runs commands[i] on host layout[i], all at once, and returns the finished processes."""
        environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
        logs = [self._folder / f"command-{index}.log" for index in range(len(layout))]
        with contextlib.ExitStack() as running:
            processes = []
            for command, index, log in zip(commands, layout, logs, strict=True):
                process = subprocess.Popen(
                    [*self.hosts[index].prefix, *map(str, command)],
                    stdin=subprocess.DEVNULL,
                    stdout=running.enter_context(log.open("w")),
                    stderr=subprocess.STDOUT,
                    env=environment,
                )
                processes.append(running.enter_context(process))
                running.callback(process.kill)
            try:
                for process in processes:
                    process.wait(jobs.PATIENCE_S)
            except subprocess.TimeoutExpired:
                raise AssertionError("hung\n" + "".join(map(Path.read_text, logs))) from None
        return [
            subprocess.CompletedProcess(process.args, process.returncode, log.read_text(), "")
            for process, log in zip(processes, logs, strict=True)
        ]
