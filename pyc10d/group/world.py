"""The process's groups, from init_process_group to its exit."""

import atexit
import collections
import contextlib
import hashlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pyc10d._native import GroupOptions, configure_entries, fail_at_exit, log_stalls_after
from pyc10d._net import keys, settings
from pyc10d._timeouts import Timeout, to_seconds
from pyc10d.errors import DistError
from pyc10d.group import arguments, tracing
from pyc10d.group.communicator import Communicator
from pyc10d.group.process_group import ProcessGroup, communicator_of
from pyc10d.rendezvous import connect, join_address, launcher, newcomer
from pyc10d.rendezvous.join import Job, choose_transport
from pyc10d.rendezvous.join_server import JoinServer

NON_GROUP_MEMBER = -100
# Exit hooks cannot see the status, so a rank that gives up with work pending must not wait long.
_EXIT_PATIENCE_S = 10.0
BACKENDS = ("pyc10d", "gloo", "mpi")


def _id_of(*identity: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(identity).encode()).digest()[:8]) | 1


@dataclass(eq=False)
class World:
    """The groups on one context. The first holds all its ranks."""

    job: Job
    timeout_s: float
    backend: str
    members: list[int]  # by rank: the index among the job's peers, which a shrink does not change
    groups: list[ProcessGroup] = field(default_factory=list)
    pid: int = field(default_factory=os.getpid)
    # Of the first group, while they wait for replacements. It is among the groups.
    survivors: ProcessGroup | None = None
    # Only the default group's world takes newcomers.
    join_server: JoinServer | None = None
    join_members: list[join_address.Member] = field(default_factory=list)  # by peer
    admissions: collections.Counter[int] = field(default_factory=collections.Counter)  # by group id
    # By the parent's id, and then by the tag and the ranks.
    _creations: dict[int, collections.Counter[tuple[int, ...]]] = field(default_factory=dict)

    @property
    def first(self) -> ProcessGroup:
        if not self.groups:  # by another thread, a signal handler or a finalizer
            raise ValueError("the group has been destroyed")
        return self.groups[0]

    def host_of(self, rank: int) -> int:
        return self.job.peers[self.members[rank]].host

    def _create(
        self,
        group_id: int,
        members: Sequence[int],
        names: Sequence[int],
        timeout_s: float,
        creation_timeout_s: float | None,
        keeps_going: bool,
    ) -> ProcessGroup:
        options = GroupOptions(
            group_id,
            members,
            names,
            timeout_s,
            creation_timeout_s,
            self.job.is_oversubscribed,
            tracing.is_on(),
            keeps_going,
        )
        communicator = Communicator(self.job.context, options)
        tracing.follow(self.job, communicator)
        return ProcessGroup(communicator, communicator.rank)

    def _creations_from(
        self, parent: ProcessGroup | None
    ) -> tuple[int, collections.Counter[tuple[int, ...]]]:
        parent_id = communicator_of(parent or self.first).options.id if self.groups else 0
        return parent_id, self._creations.setdefault(parent_id, collections.Counter())

    def next_id(
        self, ranks: Sequence[int], parent: ProcessGroup | None = None, tag: int = 0
    ) -> int:
        parent_id, counts = self._creations_from(parent)
        return _id_of(parent_id, tag, list(ranks), counts[tag, *ranks] + 1)

    def create_group(
        self,
        ranks: Sequence[int],
        timeout_s: float,
        creation_timeout_s: float | None = None,
        names: Sequence[int] | None = None,
        keeps_going: bool = False,
        parent: ProcessGroup | None = None,
        tag: int = 0,
    ) -> ProcessGroup:
        """Collective among those ranks alone, who agree on the id by counting.

        Each parent and tag has a count of its own, since their threads may come in any order.
        """
        group_id = self.next_id(ranks, parent, tag)
        self._creations_from(parent)[1][tag, *ranks] += 1
        members = [self.members[rank] for rank in ranks]
        group = self._create(
            group_id, members, names or ranks, timeout_s, creation_timeout_s, keeps_going
        )
        self.groups.append(group)
        return group

    def create_first(
        self, seed: int, timeout_s: float, creation_timeout_s: float, keeps_going: bool
    ) -> ProcessGroup:
        """For a world that succeeds another. The seed makes its groups' ids unlike that one's."""
        ranks = self.members
        self.groups.append(
            self._create(_id_of(seed), ranks, ranks, timeout_s, creation_timeout_s, keeps_going)
        )
        return self.first

    def create_successor(
        self,
        old: ProcessGroup,
        kept: list[int],
        attempt: int,
        creation_timeout_s: float,
        keeps_names: bool,
    ) -> ProcessGroup:
        """It is not yet among the groups."""
        was = communicator_of(old).options
        names = [was.names[rank] for rank in kept] if keeps_names else range(len(kept))
        members = [was.members[rank] for rank in kept]
        new = self._create(
            _id_of(was.id, attempt),
            members,
            names,
            was.timeout_s,
            creation_timeout_s,
            was.keeps_going,
        )
        new.group_desc, new.shrunk_from = old.group_desc, kept
        return new

    def replace(self, old: ProcessGroup, new: ProcessGroup) -> None:
        if old is self.groups[0]:
            retired = [group for group in self.groups if group is not new]
            self.groups, self.survivors = [new], None
            self.members = list(communicator_of(new).options.members)
            self._creations.clear()
        else:
            retired, self.groups = [old], [new if group is old else group for group in self.groups]
        for group in retired:
            with contextlib.suppress(DistError):  # the shrink is the answer to it
                communicator_of(group).close()

    def close(
        self, groups: Sequence[ProcessGroup], finishes_work: bool, patience_s: float | None
    ) -> None:
        with contextlib.ExitStack() as closing:
            if self.groups[0] in groups:
                closing.callback(self.job.context.close)
                if self.join_server is not None:
                    closing.callback(self.join_server.close)
            for group in (groups := list(groups)):
                with contextlib.suppress(ValueError):
                    self.groups.remove(group)  # in place, since another thread may be adding one
                self._creations.pop(communicator_of(group).options.id, None)
                closing.callback(communicator_of(group).close)
            if finishes_work:
                _finish(groups, patience_s)


def _finish(groups: Sequence[ProcessGroup], patience_s: float | None) -> None:
    for group in groups:
        communicator_of(group).finish(patience_s, only_routines=True)  # they may receive
    # Or two ranks, each with a send that the other will never take, would wait for ever.
    for group in groups:
        communicator_of(group).stop_receiving()
    for group in groups:
        communicator_of(group).finish(patience_s)


default: ProcessGroup | None = None
_worlds: list[World] = []
_hooked_pid = 0


def resolve(group: object) -> ProcessGroup:
    if isinstance(group, ProcessGroup):
        return group
    if is_outside(group):
        raise ValueError("this rank is not a member of that group")
    if group is not None:
        raise TypeError(f"group must be a ProcessGroup, or None for the default, not {group!r}")
    if default is None:
        raise ValueError("there is no default process group yet; call init_process_group() first")
    return default


def _find_communicator(group: object) -> Communicator | None:
    group = default if group is None else group
    if isinstance(group, ProcessGroup):
        return communicator_of(group)
    return group if isinstance(group, Communicator) else None


configure_entries(ProcessGroup, globals(), _find_communicator)


def is_outside(group: object) -> bool:
    return type(group) is int and group == NON_GROUP_MEMBER


def world_of(group: ProcessGroup) -> World:
    for world in _worlds:
        if group in world.groups:
            return world
    raise ValueError(f"{group!r} has been destroyed")


def replace(old: ProcessGroup, new: ProcessGroup) -> None:
    global default
    world = world_of(old)
    if old is default:
        default = new
    world.replace(old, new)


@contextlib.contextmanager
def succeeding(old: World, new: World) -> Iterator[None]:
    """Makes the new world the default one, and closes the old one after the block."""
    global default
    new.join_server, old.join_server = old.join_server, None
    _worlds[_worlds.index(old)], default = new, new.first
    try:
        yield
    finally:
        with contextlib.suppress(DistError):
            for group in old.groups:  # so that nobody takes the farewell for this rank's end
                with contextlib.suppress(DistError):
                    communicator_of(group).retire()
            old.close(old.groups, False, None)
        tracing.finish(old.job)


def worlds() -> list[World]:
    return _worlds.copy()


def group_count() -> int:
    return sum(len(world.groups) for world in _worlds)


def backend_name(backend: object) -> str:
    """Of torch's "cpu:gloo,cuda:nccl", the CPU's."""
    names = "pyc10d" if backend is None else str(backend).lower()
    for name in names.split(","):
        if (name := name.strip().removeprefix("cpu:")) in BACKENDS:
            return name
    raise ValueError(f"pyc10d runs on CPUs and has no backend {backend!r}; leave it out")


def _read_settings() -> None:
    log_stalls_after(settings.stall_seconds())
    tracing.read_settings()


def found(
    join: Callable[[], Job],
    timeout_s: float,
    backend: str = "pyc10d",
    names: Sequence[int] | None = None,
    keeps_going: bool = False,
) -> ProcessGroup:
    """Makes a world, and returns its first group. `names` are what errors call the ranks."""
    _read_settings()
    try:
        job = join()
    except DistError as error:
        error.group_survived = False
        raise
    world = World(job, timeout_s, backend, list(range(len(job.peers))))
    try:
        group = world.create_group(range(len(job.peers)), timeout_s, None, names, keeps_going)
    except BaseException:
        job.context.close()
        raise
    _worlds.append(world)
    _say_goodbye_at_exit()
    return group


def _enter(applicant: newcomer.Applicant, timeout_s: float) -> ProcessGroup:
    from pyc10d.group import admission

    _read_settings()
    try:
        world = admission.enter(applicant, timeout_s)
    except DistError as error:
        error.group_survived = False
        raise
    _worlds.append(world)
    _say_goodbye_at_exit()
    return world.first


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: Timeout | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: object = None,
    group_name: str = "",
    pg_options: object = None,
    device_id: object = None,
    *,
    transport: str | None = None,
    keep_going: bool = False,
) -> None:
    """Joins the job and creates the default group. Every rank calls it.

    Under a launcher no argument is needed, and a lone process is a world of one.

    Args:
        backend: Accepted so that ported code runs: "pyc10d", "gloo" or "mpi".
        init_method: Where to meet: "env://", the default, "tcp://HOST:PORT" or "file://PATH".
            With a `join_address()`, this process waits until a running job admits it, and then
            takes that job's timeout, transport and `keep_going`.
        timeout: How long start-up, and any call, may wait without progress. 30 minutes by default.
        world_size: The number of ranks, if not the launcher's.
        rank: This process's rank, if not the launcher's.
        store: A store to meet in, instead of `init_method`.
        group_name: Ignored, as are `pg_options` and `device_id`.
        transport: "auto", "shm" or "tcp". By default PYC10D_TRANSPORT, or else "auto".
        keep_going: Whether transfers between the other ranks go on after a rank is lost.

    Raises:
        ValueError: The default group exists already, or a setting makes no sense.
        DistTimeoutError: A rank did not start in time. The message names it.
        DistNetworkError: The address or port cannot be used.
        AuthenticationError: This rank has another key than rank 0.

    Example:
        Under `pyc10d run -n 2 program.py`:

        >>> pyc10d.init_process_group(timeout=60)
        >>> pyc10d.get_world_size()
        2
    """
    global default
    if default is not None and communicator_of(default).is_owned:
        raise ValueError("the default group exists already; call destroy_process_group() first")
    name, timeout_s = backend_name(backend), to_seconds(timeout)
    keeps_going = arguments.flag("keep_going", keep_going)
    if applicant := newcomer.applicant(init_method, store, launcher.argument("rank", rank)):
        choose_transport(transport)  # to refuse a bad one
        default = _enter(applicant, timeout_s)
        return
    default = found(
        lambda: connect.connect(init_method, store, rank, world_size, timeout_s, transport),
        timeout_s,
        name,
        keeps_going=keeps_going,
    )
    world = world_of(default)
    world.join_members = members = join_address.members_of(world.job)
    job_id = f"{members[0].id:016x}"
    world.join_server = JoinServer(job_id, members[world.job.rank], keys.from_variable())


def from_mpi(comm: Any, timeout: Timeout | None, transport: str | None) -> ProcessGroup:
    timeout_s = to_seconds(timeout)
    return found(lambda: connect.connect_mpi(comm, timeout_s, transport), timeout_s)


def _is_failing() -> bool:
    error = sys.exception()
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


def _destroy(group: ProcessGroup, finishes_work: bool, patience_s: float | None = None) -> None:
    global default
    world = world_of(group)
    if group is not world.groups[0]:
        world.close([group], finishes_work, patience_s)
        return
    _worlds.remove(world)
    if group is default:
        default = None
    try:
        world.close(world.groups, finishes_work, patience_s)
    finally:
        tracing.finish(world.job)


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Frees a group's sockets, memory and threads; the default group takes its subgroups along.

    Background collectives and sends finish first, unless an exception is being handled, and
    unmatched receives are cancelled. Exiting does the same, but gives up on a stall after 10 s.

    Args:
        group: By default, the default group.

    Raises:
        MismatchError: The ranks' last calls disagreed, and no call has reported that.

    Example:
        >>> pyc10d.destroy_process_group()
        >>> pyc10d.is_initialized()
        False
    """
    if not is_outside(group):
        _destroy(resolve(group), not _is_failing())


def shut_down(group: ProcessGroup) -> None:
    """It stays among the groups, and so its subgroups go on."""
    with contextlib.closing(communicator_of(group)):
        if not _is_failing():
            _finish([group], None)


def _leave_at_exit() -> None:
    has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for world in [world for world in _worlds if world.pid == os.getpid()]:
        try:
            _destroy(world.groups[0], not (has_crashed or _is_failing()), _EXIT_PATIENCE_S)
        except DistError as error:
            print(f"pyc10d.{type(error).__name__} at exit: {error}", file=sys.stderr)
            fail_at_exit()


def _say_goodbye_at_exit() -> None:
    global _hooked_pid
    if _hooked_pid == os.getpid():
        return
    _hooked_pid = os.getpid()
    atexit.register(_leave_at_exit)
    # A child of multiprocessing skips atexit, and the others would take its exit for a death.
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, _leave_at_exit, exitpriority=-100)
