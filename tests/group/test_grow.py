import os
import signal
import threading
import time

import numpy as np
import pytest

import pyc10d
from pyc10d import AuthenticationError, DistBackendError, DistError, DistTimeoutError, PeerLostError
from pyc10d.group import admission, shrink, world
from pyc10d.rendezvous import join_server, protocol
from support.jobs import (
    await_file,
    die,
    held,
    launcher_variables,
    run,
    spawn,
    sum_of_ranks,
    sums_of_ranks,
    values_of,
)


class Job:
    """Runs a job's members and its newcomers side by side. Rank 0 publishes the address."""

    def __init__(self, folder):
        self.folder = folder

    def flag(self, name):
        (self.folder / name).touch()

    def await_flag(self, name):
        await_file(self.folder / name)

    def address(self):
        self.await_flag("address")
        return (self.folder / "address").read_text()

    def join(self, **options):
        pyc10d.init_process_group(init_method=self.address(), **({"timeout": 60} | options))

    def run(self, member, size, *newcomers, network=None, layout=None, env=None, **options):
        lost, stuck = options.pop("lost", ()), options.pop("stuck", ())

        def body(index):
            if index >= size:
                return newcomers[index - size]()
            pyc10d.init_process_group(**({"timeout": 60} | options))
            if index == 0:
                (self.folder / "draft").write_text(pyc10d.join_address())
                (self.folder / "draft").rename(self.folder / "address")
            return member(index)

        def variables(index):
            own = {}
            if index < size and network:
                own = {"MASTER_ADDR": network[layout[0]].name, "MASTER_PORT": 29500}
                own |= {"RANK": index, "WORLD_SIZE": size}
            elif index < size:
                own = launcher_variables(index, size, str(self.folder))
            return {"PYC10D_JOB_KEY": "secret"} | own | (env or {})

        if network:
            outcomes = network.spawn(body, layout, variables, stuck)
        else:
            outcomes = spawn(body, size + len(newcomers), variables, stuck)
        return values_of([o for i, o in enumerate(outcomes) if i not in (*lost, *stuck)])

    def newcomer(self, after=None, **options):
        def body():
            if after:
                self.await_flag(after)
            self.join(**options)
            return report()

        return body


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def report():
    return *sum_of_ranks(), pyc10d.group.WORLD.joined


def reports(size, joined):
    return [(*each, joined) for each in sums_of_ranks(size)]


def server():
    return world.world_of(pyc10d.group.WORLD).join_server


def await_waiting(count):
    while server().count_waiting() < count:
        time.sleep(0.01)


def await_failure():
    with pytest.raises(DistError) as failure:
        while True:
            pyc10d.barrier()
    return failure.value


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def strike_at(module, name, fault, call=1):
    """Before that call of the function."""
    function, calls = getattr(module, name), iter(range(1, 1000))

    def struck(*arguments, **options):
        if next(calls) == call:
            fault()
        return function(*arguments, **options)

    setattr(module, name, struck)


def test_with_nobody_waiting_the_group_and_its_subgroups_stay():
    def body(rank, size):
        before, subgroup = pyc10d.group.WORLD, pyc10d.new_group()
        assert pyc10d.grow_group() is pyc10d.grow_group(2, replace=True) is before
        subgroup.barrier()
        return report(), subgroup.joined

    assert run(body, 2) == [(each, []) for each in reports(2, [])]


@pytest.mark.parametrize("size", [1, 3])
def test_newcomers_take_the_next_ranks(job, size, transport):
    def member(rank):
        old, subgroup = pyc10d.group.WORLD, pyc10d.new_group()
        new = pyc10d.grow_group(size + 2)
        assert new is pyc10d.group.WORLD and new.rank() == rank
        assert len({old.group_name, subgroup.group_name, new.group_name}) == 3
        with pytest.raises(DistError):
            subgroup.barrier()
        return report()

    results = job.run(member, size, job.newcomer(), job.newcomer(), transport=transport)
    assert sorted(results) == reports(size + 2, [size, size + 1])


def test_one_address_serves_until_all_have_been_replaced_but_one(job, transport):
    def live():
        counts = []
        for victim in range(3):
            if victim < 2 and pyc10d.get_rank() == victim and not is_new():
                die()
            if victim < 2 and (not is_new() or pyc10d.get_rank() < victim):
                await_failure()
                assert pyc10d.grow_group(replace=True).joined == [victim]
                counts.append(len(world._worlds))
        return sum_of_ranks(), set(counts) <= {1}

    def is_new():
        return "RANK" not in os.environ

    def newcomer():
        job.join()
        return live()

    results = job.run(lambda _: live(), 3, newcomer, newcomer, transport=transport, lost=[0, 1])
    assert sorted(results) == [(each, True) for each in sums_of_ranks(3)]


def test_a_newcomer_may_ask_for_a_lost_rank(job):
    def member(rank):
        if rank:
            die()
        await_failure()
        pyc10d.grow_group(replace=True)
        return report()

    newcomers = [job.newcomer(rank=rank) for rank in (3, 1, 2)]
    results = job.run(member, 4, *newcomers, lost=[1, 2, 3])
    assert results == [reports(4, [1, 2, 3])[rank] for rank in (0, 3, 1, 2)]


@pytest.mark.parametrize("then", ["shrink", "try again"])
def test_after_a_timeout_the_survivors_go_on(job, then):
    def member(rank):
        with pytest.raises(DistTimeoutError, match="rank 4; 0 of 1") as late:
            pyc10d.grow_group(5, timeout=0.05)
        assert late.value.group_survived
        pyc10d.barrier()
        if rank == 1:
            threading.Timer(0.2, die).start()
        await_failure()
        with pytest.raises(DistTimeoutError, match="rank 1; 0 of 1") as late:
            pyc10d.grow_group(replace=True, timeout=0.05)
        assert not late.value.group_survived and await_failure().ranks == [1]
        if then == "try again":
            job.flag("go")
            pyc10d.grow_group(replace=True)
        elif rank == 2:
            return None
        else:
            assert pyc10d.shrink_group([2]).shrunk_from == [0, 3]
        return report()

    if then == "shrink":
        assert list(filter(None, job.run(member, 4, lost=[1]))) == reports(2, [])
    else:
        assert sorted(job.run(member, 4, job.newcomer("go"), lost=[1])) == reports(4, [1])


def test_replacing_mends_a_broken_group_that_has_lost_nobody():
    def body(rank, size):
        if rank == 1:
            pyc10d.group.WORLD.abort()
        await_failure()
        assert pyc10d.grow_group(replace=True).shrunk_from is None
        pyc10d.new_group().barrier()
        return report()

    assert run(body, 3) == reports(3, [])


MOMENTS = {
    "invited": (admission, "_form"),
    "meeting": (admission, "join"),
    "creating": (world.World, "create_first"),
    "voting": (shrink, "is_unanimous"),
    "adopting": (world, "succeeding"),
}


@pytest.mark.parametrize("fault", [die, pytest.param(freeze, marks=pytest.mark.slow)])
@pytest.mark.parametrize("moment", ["waiting", "invited", "meeting", "creating"])
def test_a_newcomer_that_dies_or_freezes_is_left_out(job, moment, fault):
    def member(rank):
        pyc10d.group.WORLD.set_timeout(2)
        job.await_flag("waits")
        if rank == 0 and not (moment == "waiting" and fault is die):
            await_waiting(1)
        job.flag("go")
        pyc10d.barrier(timeout=60)
        pyc10d.grow_group(3, timeout=60)
        pyc10d.group.WORLD.set_timeout(60)
        return report()

    def doomed():
        job.address()
        if moment == "waiting":
            strike_at(protocol, "receive", fault)
        else:
            strike_at(*MOMENTS[moment], fault)
        job.flag("waits")
        job.join()

    results = job.run(member, 2, doomed, job.newcomer("go"), stuck=[2])
    assert results == reports(3, [2])


@pytest.mark.parametrize("victim", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_member_dies_during_a_replacement(job, moment, victim, transport):
    def recover():
        while True:
            try:
                return sum_of_ranks()
            except PeerLostError:
                pyc10d.grow_group(replace=True)

    def member(rank):
        if rank == 3:
            die()
        if rank == victim:
            strike_at(*MOMENTS[moment], die)
        return recover()

    def newcomer():
        job.join()
        return recover()

    results = job.run(member, 4, newcomer, newcomer, transport=transport, lost=[victim, 3])
    assert sorted(results) == sums_of_ranks(4)


@pytest.mark.parametrize("moment", ["invited", "creating", "voting"])
def test_a_death_during_growth_is_raised_on_all_and_the_newcomer_waits_on(job, moment):
    def member(rank):
        if rank == 0:
            strike_at(*MOMENTS[moment], die)
        with pytest.raises(PeerLostError) as loss:
            pyc10d.grow_group(4)
        assert loss.value.ranks == [0] and pyc10d.shrink_group().shrunk_from == [1, 2]
        pyc10d.grow_group(3)
        return report()

    assert job.run(member, 3, job.newcomer(), lost=[0]) == reports(3, [2])


@pytest.mark.slow
def test_a_frozen_member_is_replaced_and_told_when_it_wakes(job):
    def member(rank):
        pids = [None] * 3
        pyc10d.all_gather_object(pids, os.getpid())
        pyc10d.group.WORLD.set_timeout(2)
        if rank == 0:
            freeze()
        await_failure()
        if rank == 0:
            with pytest.raises(PeerLostError, match=r"exclu|cannot shrink"):
                pyc10d.grow_group(replace=True)
            return None
        pyc10d.grow_group(replace=True, timeout=60)
        os.kill(pids[0], signal.SIGCONT)
        return report()

    assert sorted(job.run(member, 3, job.newcomer())[1:]) == reports(3, [0])


def test_strangers_are_refused_while_the_members_compute(job):
    def refused(name, kind, words, prepare):
        def body():
            prepare()
            with pytest.raises(kind, match=words) as refusal:
                job.join()
            assert not refusal.value.group_survived and not pyc10d.is_initialized()
            job.flag(name)

        return body

    def member(rank):
        for name in "key", "version", "network":
            job.await_flag(name)
        assert "secret" not in pyc10d.join_address()
        return pyc10d.grow_group().size()

    def older():
        protocol.__version__ = "0.0.1"

    def setting(**variables):
        return lambda: os.environ.update(variables)

    strangers = [
        refused("key", AuthenticationError, "another key", setting(PYC10D_JOB_KEY="guess")),
        refused("version", pyc10d.MismatchError, "0.0.1", older),
        refused("network", pyc10d.MismatchError, "NETWORK", setting(PYC10D_NETWORK="1us,1GB/s")),
    ]
    assert job.run(member, 2, *strangers)[:2] == [2, 2]


def test_only_so_many_wait(job):
    def member(rank):
        join_server.MOST_WAITING = 2
        job.flag("limited")
        await_waiting(2)
        job.flag("full")
        job.await_flag("refused")
        pyc10d.grow_group()
        return report()

    def third():
        job.await_flag("full")
        with pytest.raises(DistBackendError, match="2 newcomers already wait"):
            job.join()
        job.flag("refused")

    results = job.run(member, 1, job.newcomer("limited"), job.newcomer("limited"), third)
    assert sorted(results[:3]) == reports(3, [1, 2])


def test_a_spare_waits_until_its_timeout_or_the_end_of_the_job(job):
    def member(rank):
        job.await_flag("timed out")
        await_waiting(1)
        return pyc10d.grow_group(replace=True).size()

    def spare():
        with pytest.raises(DistTimeoutError, match="grow_group"):
            job.join(timeout=0.3)
        job.flag("timed out")
        with pytest.raises(PeerLostError, match="has ended"):
            job.join()

    assert job.run(member, 1, spare)[0] == 1


def test_nothing_piles_up_and_a_child_holds_nothing(job):
    def live():
        counts = []
        while pyc10d.get_world_size() < 4:
            job.flag(str(pyc10d.get_world_size()))
            pyc10d.grow_group(pyc10d.get_world_size() + 1)
            counts.append(sum(t.name == "pyc10d newcomers" for t in threading.enumerate()))
        pyc10d.barrier()
        return set(counts) <= {1}

    def sockets():
        folder = "/proc/self/fd"
        paths = [f"{folder}/{name}" for name in os.listdir(folder)]
        return {os.readlink(p) for p in paths if os.path.exists(p) and "socket" in os.readlink(p)}

    def member(rank):
        assert live()
        ours = sockets()
        if (child := os.fork()) == 0:
            os._exit(len(sockets()))
        inherited = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        pyc10d.destroy_process_group()
        return len(ours) > inherited == len(sockets()), held()[1]

    def newcomer(size):
        return lambda: job.await_flag(str(size)) or job.join() or live()

    assert job.run(member, 1, *map(newcomer, (1, 2, 3))) == [(True, 1), True, True, True]


def test_bad_arguments():
    def body(rank, size):
        for arguments in [{"min_size": 0}, {"min_size": 5000}, {"timeout": -1}]:
            with pytest.raises(ValueError):
                pyc10d.grow_group(**arguments)
        for arguments in [{"min_size": "3"}, {"replace": "False"}]:
            with pytest.raises(TypeError):
                pyc10d.grow_group(**arguments)
        with pytest.raises(pyc10d.MismatchError, match=r"min_size=2.*min_size=3"):
            pyc10d.grow_group(2 + rank)
        result, address = report(), pyc10d.join_address()
        with pytest.raises(pyc10d.MismatchError):
            pyc10d.all_reduce(
                np.zeros(4, np.int64), pyc10d.ReduceOp.MAX
            ) if rank else pyc10d.grow_group()
        pyc10d.destroy_process_group()
        with pytest.raises(ValueError, match="all that join_address"):
            pyc10d.init_process_group(init_method=address[:-3])
        return result

    assert run(body, 2) == reports(2, [])


def test_ctrl_c_ends_both_waits(job):
    def interrupted(call):
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            call()

    def member(rank):
        job.await_flag("gave up")
        if rank == 0:
            return interrupted(lambda: pyc10d.grow_group(9))
        with pytest.raises(PeerLostError) as loss:
            pyc10d.grow_group(9)
        return loss.value.ranks

    def newcomer():
        job.address()
        interrupted(job.join)
        job.flag("gave up")

    assert job.run(member, 2, newcomer) == [None, [0], None]


@pytest.mark.parametrize("env", [{}, {"PYC10D_PORT_RANGE": "29600-29608"}])
@pytest.mark.parametrize("layout", [[0, 1, 1, 0], [0, 1, 0, 1], [0, 0, 0, 1]])
def test_rank_0_is_replaced_across_hosts(job, network, layout, env):
    def member(rank):
        if rank == 0:
            die()
        await_failure()
        job.flag("lost")
        pyc10d.grow_group(replace=True)
        return report()

    options = {"network": network, "layout": layout, "env": env, "lost": [0]}
    assert sorted(job.run(member, 3, job.newcomer("lost"), **options)) == reports(3, [0])


def test_a_job_of_two_hosts_grows_on_both(job, network):
    def member(rank):
        pyc10d.grow_group(4)
        return report()

    newcomers = job.newcomer(), job.newcomer()
    results = job.run(member, 2, *newcomers, network=network, layout=[0, 1, 1, 0])
    assert sorted(results) == reports(4, [2, 3])


@pytest.mark.parametrize("is_open", [False, True])
def test_a_job_of_one_host_opens_to_others_only_when_told(job, network, is_open):
    def member(rank):
        if is_open:
            pyc10d.grow_group(4)
        else:
            job.await_flag("refused")
        return report()

    def far():
        if is_open:
            return job.newcomer()()
        with pytest.raises(PeerLostError, match="PYC10D_SOCKET_IFNAME"):
            job.join()
        job.flag("refused")

    env = {"MASTER_ADDR": "localhost"} | ({"PYC10D_SOCKET_IFNAME": "eth0"} if is_open else {})
    newcomers = [far, job.newcomer()] if is_open else [far]
    layout = [0, 0, 1, 0][: 2 + len(newcomers)]
    results = job.run(member, 2, *newcomers, network=network, layout=layout, env=env)
    assert sorted(filter(None, results)) == (reports(4, [2, 3]) if is_open else reports(2, []))
