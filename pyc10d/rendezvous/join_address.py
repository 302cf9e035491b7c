"""Where a running job's members listen for newcomers, and that list as a string.

    join://JOB/ID,ID,...                     members that listen on their own host only
    join://JOB/ID@HOST:PORT:PROBE_PORT,...   members that other hosts can reach

Each member's entry follows from the peer table, so any member can list the others without asking.
"""

import re
from typing import NamedTuple

from pyc10d._net import addresses, settings
from pyc10d._net.authenticate import Service
from pyc10d._net.endpoints import UnixEndpoint
from pyc10d.rendezvous import launcher
from pyc10d.rendezvous.join import Job

SCHEME = "join://"
SERVICE = Service("a member of the job", b"pyc10d join\0", 1, grace_s=0, greets_within_s=10)
MOST_LISTED = 8

_ENTRY = re.compile(r"([0-9a-f]{16})(?:@([^\s,@/]+):([0-9]{1,5}):([0-9]{1,5}))?")


class Member(NamedTuple):
    id: int  # of the context with which it came into the job
    host: str = ""  # empty if it listens on no TCP port
    port: int = 0
    probe_port: int = 0  # open for as long as the member lives, unless `port` is; 0 if unknown

    @property
    def endpoint(self) -> UnixEndpoint:
        return UnixEndpoint(f"join/{self.id}")

    def __str__(self) -> str:
        tcp = f"@{self.host}:{self.port}:{self.probe_port}" if self.host else ""
        return f"{self.id:016x}{tcp}"


class JoinAddress(NamedTuple):
    job: str
    members: list[Member]

    def __str__(self) -> str:
        return f"{SCHEME}{self.job}/{','.join(map(str, self.members))}"


def is_join_address(init_method: object) -> bool:
    return isinstance(init_method, str) and init_method.strip().lower().startswith(SCHEME)


def parse(text: str) -> JoinAddress:
    job, _, entries = text.strip()[len(SCHEME) :].partition("/")
    members = []
    for entry in entries.split(","):
        match = _ENTRY.fullmatch(entry)
        ports = [int(port or 0) for port in match.groups()[2:]] if match else []
        if not match or len(job) != 16 or max(ports) > settings.LAST_PORT:
            raise ValueError(f"init_method must be all that join_address() gave, not {text!r}")
        members.append(Member(int(match[1], 16), match[2] or "", *ports))
    return JoinAddress(job, members)


def members_of(job: Job) -> list[Member]:
    """By index among the peers. One that finds its port taken takes another, and later says so."""
    first, last = settings.port_range()
    spans_hosts = any(peer.host for peer in job.peers)
    only_host = None if job.transport == "shm" else addresses.chosen_by_user() or job.master_host
    members, local_ranks = [], dict.fromkeys(range(len(job.peers)), 0)
    for peer in job.peers:
        local_rank = local_ranks[peer.host]
        local_ranks[peer.host] += 1
        # The contexts take the ports of a range from its start.
        port = last - local_rank % (last - first + 1)
        port = port or launcher.derived_port(job.peers[peer.host].id + local_rank)
        if spans_hosts:
            members.append(Member(peer.id, peer.ip, port, peer.port))
        else:
            members.append(Member(peer.id, only_host, port) if only_host else Member(peer.id))
    return members


def listing(job: str, members: list[Member], own: Member) -> JoinAddress:
    """`own` comes first. The others are spread evenly, and so over the hosts."""
    start, count = members.index(own), min(len(members), MOST_LISTED)
    places = (start + step * len(members) // count for step in range(count))
    return JoinAddress(job, [members[place % len(members)] for place in places])
