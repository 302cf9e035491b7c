"""Real mpirun and torchrun, on two hosts."""

import importlib.util
import sys
import textwrap
from pathlib import Path

import pytest

import pyc10d
from support.jobs import mpirun, require
from support.reports import REPORT, reports


@pytest.fixture
def script(tmp_path):
    def write(source):
        (tmp_path / "program.py").write_text(textwrap.dedent(source))
        return str(tmp_path / "program.py")

    return write


@pytest.fixture
def under_mpirun(network, script):
    """Runs a program on three ranks, placed round-robin. The hosts share no key."""

    def run(source, program="mpirun", **env):
        command, shell = mpirun(3, program), network.remote_shell()
        if "--oversubscribe" in command:
            command += ["--host", "n01:2,n02:1", "--map-by", "node", "--bind-to", "none"]
            command += ["--mca", "plm_rsh_agent", shell, "--mca", "btl", "self,tcp"]
            command += ["--mca", "pml", "ob1"]
            for layer in ("oob", "btl"):
                command += ["--mca", f"{layer}_tcp_if_include", "eth0"]
        else:
            command += ["-hosts", "n01,n02", "-launcher", "rsh", "-launcher-exec", shell]
            command += ["-iface", "eth0"]
            env |= {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "eth0"}
            env |= {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "eth0"}
        own_key = ["sh", "-c", 'PYC10D_KEY_FILE="$PYC10D_KEY_FILE.$(hostname)" exec "$@"', "sh"]
        command += [*own_key, sys.executable, script(source)]
        return network.run_commands([command], [0], env)[0]

    return run


OF_THREE = [f"{rank} of 3: 6" for rank in range(3)]
AGAIN = "    pyc10d.destroy_process_group()\n" + REPORT


@pytest.mark.mpi
def test_mpirun_needs_no_settings(under_mpirun):
    uses_mpi = "    from mpi4py import MPI\n    assert MPI.COMM_WORLD.allreduce(1) == 3\n"
    assert reports(under_mpirun(REPORT + uses_mpi + AGAIN)) == sorted(2 * OF_THREE)


@pytest.mark.mpi
def test_mpirun_overrules_a_master_on_localhost(under_mpirun):
    done = under_mpirun(REPORT, MASTER_ADDR="localhost", MASTER_PORT=29500)
    assert reports(done) == OF_THREE


def test_tasks_with_different_ports_are_not_joined_over_mpi(under_mpirun):
    own_port = """
    import os
    os.environ["MASTER_PORT"] = "2950" + os.environ["OMPI_COMM_WORLD_RANK"]"""
    done = under_mpirun(own_port + REPORT, MASTER_ADDR="localhost")
    assert done.returncode != 0 and "has the MASTER_PORT 29500" in done.stdout


@pytest.mark.parametrize("failure", ["raise OSError('the cause')", "sys.exit('the cause')"])
@pytest.mark.mpi
def test_a_failing_rank_ends_the_job(under_mpirun, failure):
    done = under_mpirun(f"""
        import sys, time
        from pyc10d import get_rank, init_process_group
        init_process_group()
        if get_rank() == 1:
            {failure}
        time.sleep(1000)
    """)
    assert done.returncode != 0 and "the cause" in done.stdout


@pytest.mark.mpi
def test_groups_from_communicators(under_mpirun):
    done = under_mpirun("""
        import os, numpy, pyc10d
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        pending = world.irecv()  # must not take a message of pyc10d's
        for comm in (world.Split(0, -world.rank), world.Split(world.rank % 2), MPI.COMM_SELF):
            group = pyc10d.ProcessGroup.from_mpi(comm)
            assert (group.rank(), group.size()) == (comm.rank, comm.size)
            pyc10d.all_reduce(total := numpy.array([world.rank + 1]), group=group)
            assert total[0] == comm.allreduce(world.rank + 1)
        assert not pending.Test()
        pending.Cancel()
        pending.Wait()
    """)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("has_default", [False, True])
@pytest.mark.mpi
def test_subgroups_of_a_communicator_count_its_ranks(under_mpirun, has_default):
    done = under_mpirun(f"""
        import numpy, pyc10d
        from mpi4py import MPI
        if {has_default}:
            pyc10d.init_process_group()
        own = MPI.COMM_WORLD.rank
        comm = MPI.COMM_WORLD.Split(0, -own)  # its ranks 0, 1, 2 are the world's 2, 1, 0
        parent = pyc10d.ProcessGroup.from_mpi(comm)
        pyc10d.broadcast(x := numpy.array([own]), src=0, group=parent)
        assert x[0] == 2
        pair = pyc10d.split_group(parent, [[2, 1]])
        assert (pair is None) == (own == 2)
        if pair is not None:
            assert pyc10d.get_process_group_ranks(pair) == [2, 1]
            pyc10d.broadcast(x := numpy.array([own]), src=2, group=pair)
            pyc10d.broadcast(y := numpy.array([own]), group_src=1, group=pair)
            assert (x[0], y[0]) == (0, 1)
            if own == 0:
                pyc10d.send(x, dst=1, group=pair)
            else:
                assert pyc10d.recv(x, group=pair) == 2
        host, _ = pyc10d.new_subgroups(group=parent)
        names = comm.allgather(own)
        pyc10d.all_reduce(total := numpy.array([10**own]), group=host)
        assert total[0] == sum(10 ** names[rank] for rank in pyc10d.get_process_group_ranks(host))
        assert sorted(comm.allgather(host.size())) == [1, 2, 2]
    """)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("timeout", "alarm", "error"), [(0.2, 0, "DistTimeoutError"), (1000, 0.2, "KeyboardInterrupt")]
)
@pytest.mark.mpi
def test_waiting_in_mpi_for_a_rank_that_never_comes(under_mpirun, timeout, alarm, error):
    done = under_mpirun(f"""
        import signal, time
        from mpi4py import MPI
        from pyc10d import ProcessGroup
        if MPI.COMM_WORLD.rank != 0:
            time.sleep(1000)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, {alarm})
        ProcessGroup.from_mpi(MPI.COMM_WORLD, timeout={timeout})
    """)
    assert done.returncode != 0 and error in done.stdout


def test_what_is_no_communicator():
    with pytest.raises(TypeError, match="mpi4py intracommunicator"):
        pyc10d.ProcessGroup.from_mpi(None)


WITHOUT_MPI4PY = "\n    import sys; sys.modules['mpi4py'] = None"


@pytest.mark.parametrize("program", ["mpirun", "mpirun.mpich"])
@pytest.mark.mpi
def test_mpirun_with_a_master_needs_no_mpi4py(under_mpirun, program):
    env = {"MASTER_ADDR": "n01", "MASTER_PORT": 29500, "PYC10D_JOB_KEY": "secret"}
    assert reports(under_mpirun(WITHOUT_MPI4PY + REPORT, program, **env)) == OF_THREE


@pytest.mark.mpi
def test_mpirun_with_neither_says_what_to_do(under_mpirun):
    done = under_mpirun(WITHOUT_MPI4PY + REPORT)
    assert done.returncode != 0
    assert "pip install mpi4py" in done.stdout and "MASTER_ADDR" in done.stdout


def library(name):
    found = sorted(Path("/usr/lib").glob(f"*/{name}"))
    require(found, f"{name} is not installed")
    return found[0]


@pytest.mark.mpi
def test_mpich_s_own_library(under_mpirun, tmp_path):
    # Debian renames the library that mpi4py's wheel asks for.
    (tmp_path / "libmpi.so.12").symlink_to(library("libmpich.so.12"))
    env = {"MPI4PY_LIBMPI": "libmpi.so.12", "LD_LIBRARY_PATH": tmp_path}
    # MPICH 4.0 on UCX's TCP can hang in MPI_Finalize, with or without pyc10d.
    source = """
        import pathlib, numpy, pyc10d
        pyc10d.init_process_group(timeout=60)
        pyc10d.all_reduce(total := numpy.array([pyc10d.get_rank() + 1]))
        pathlib.Path(f"report-{pyc10d.get_rank()}").write_text(str(total[0]))
        pyc10d.barrier()
        from mpi4py import MPI
        MPI.COMM_WORLD.Abort()
    """
    done = under_mpirun(source, "mpirun.mpich", **env)
    found = [path.read_text() for path in sorted(tmp_path.glob("report-*"))]
    assert found == ["6"] * 3, done.stdout


@pytest.mark.mpi
def test_an_mpi4py_for_another_mpi_is_caught(under_mpirun):
    done = under_mpirun(REPORT, "mpirun.mpich", MPI4PY_LIBMPI=library("libmpi.so.40"))
    assert done.returncode != 0 and "started 3 ranks, but mpi4py" in done.stdout


RESTARTING = """
    import os, pathlib, sys, pyc10d
    pyc10d.init_process_group(timeout=100)
    marker = pathlib.Path(__file__).with_name(f"started-{pyc10d.get_rank()}")
    if not marker.exists():
        marker.touch()
        pyc10d.barrier()
        assert pyc10d.get_rank() != 2, "the first attempt fails"
        pyc10d.barrier()
    assert "torch" not in sys.modules
    pyc10d.destroy_process_group()
"""


@pytest.mark.parametrize("backend", ["static", "c10d"])
@pytest.mark.torch
def test_torchrun_with_two_agents_and_a_restart(network, script, backend):
    require(importlib.util.find_spec("torch"), "torch is not installed")
    common = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3"]
    common += [f"--rdzv-backend={backend}", "--rdzv-endpoint=n01:29400", "--rdzv-id=job"]
    commands = [
        [*common, f"--node-rank={node}", f"--nproc-per-node={ranks}", script(RESTARTING + REPORT)]
        for node, ranks in enumerate([2, 1])
    ]
    agents = network.run_commands(commands, [0, 1])
    assert sorted(report for agent in agents for report in reports(agent)) == OF_THREE
    assert any("the first attempt fails" in agent.stdout for agent in agents)
