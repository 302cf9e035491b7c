"""`spawn` on real Dask and Ray, and in a real Jupyter kernel.

Dask and Ray probe outside addresses, so all of this runs on hosts that are network namespaces.
"""

import importlib.util
import re
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from support.jobs import require

NO_TELEMETRY = {"RAY_USAGE_STATS_ENABLED": 0, "RAY_DISABLE_IMPORT_WARNING": 1}
MANUAL = (Path(__file__).parents[2] / "docs/spawn.md").read_text()

# What must hold on any cluster of two workers. `run` spawns on it.
CHECKS = """
import os, signal, socket, threading, time
import numpy as np, pyc10d, pytest

def total(rank):
    pyc10d.all_reduce(x := np.array([rank + 1]))
    return int(x[0]), socket.gethostname(), os.getpid()

def fail(rank):
    if rank == 1:
        raise KeyError("no such shard")
    while True:
        time.sleep(0.01)

def deadlock(rank):
    if rank == 0:
        threading.Timer(0.5, os.kill, (CALLER, signal.SIGINT)).start()
    pyc10d.recv(np.zeros(1), src=1 - rank)

CALLER = os.getpid()
signal.signal(signal.SIGINT, signal.default_int_handler)

def check(executor, size):
    def run(fn, nprocs=size):
        return pyc10d.spawn(fn, nprocs, executor=executor)

    sums, hosts, pids = zip(*run(total))
    assert set(sums) == {size * (size + 1) // 2} and len(set(pids)) == size
    with pytest.raises(KeyError, match=r"(?s)on rank 1: .*no such shard.*in fail"):
        run(fail)
    with pytest.raises(KeyboardInterrupt):
        run(deadlock, 2)
    with pytest.raises(pyc10d.DistBackendError, match="too few workers"):
        run(total, size + 1)
    assert [each[0] for each in run(total)] == list(sums)
    with pytest.raises(pyc10d.PeerLostError, match=r"^rank 1 .* has died"):
        run(lambda rank: os._exit(1) if rank == 1 else pyc10d.barrier())
    return hosts, pids
"""


def example(word):
    """The manual's block that has the word. It needs a cluster, so the docs' tests leave it out."""
    (source,) = [each for each in re.findall(r"```py\n(.*?)```", MANUAL, re.S) if word in each]
    return source


def run_on_first_host(network, folder, needed, *sources, env=None):
    require(importlib.util.find_spec(needed), f"{needed} is not installed")
    (script := folder / "program.py").write_text("\n".join(map(textwrap.dedent, sources)))
    (done,) = network.run_commands([[sys.executable, script]], [0], NO_TELEMETRY | (env or {}))
    assert done.returncode == 0, done.stdout
    return done.stdout


def test_dask_on_one_host(network, tmp_path):
    source = """
        if __name__ == "__main__":
            from concurrent.futures import ThreadPoolExecutor
            from distributed import Client

            FOLDER = os.path.dirname(__file__)
            with Client(n_workers=2, threads_per_worker=4, dashboard_address=None) as client:
                workers = set(client.run(os.getpid).values())
                # Its scheduler is free to put both tasks on one worker.
                found = pyc10d.spawn(total, 2, executor=client.get_executor())
                assert {pid for *_, pid in found} == workers

                def meet(rank, name):  # two jobs at once must not choose one worker
                    os.mkdir(f"{FOLDER}/{name}")
                    while not os.path.exists(f"{FOLDER}/{1 - name}"):
                        time.sleep(0.01)
                    return os.getpid()

                def job(name):
                    return pyc10d.spawn(meet, 1, (name,), executor=client, timeout=60)[0]

                assert set(ThreadPoolExecutor(2).map(job, range(2))) == workers
                assert set(check(client, 2)[1]) == workers
                client.wait_for_workers(2)
                assert pyc10d.spawn(abs, 2, executor=client) == [0, 1]
                assert not any(client.run(lambda: os.getenv("PYC10D_JOB_KEY")).values())
    """
    run_on_first_host(network, tmp_path, "distributed", CHECKS, source)


def test_dask_across_two_hosts(network, tmp_path):
    """The hosts share no key, and the caller's has one worker of three."""
    source = f"""
        import subprocess, sys
        from distributed import Client, LocalCluster

        cluster = LocalCluster(
            n_workers=0, host="{network[0].ipv4}", scheduler_port=8786, dashboard_address=None
        )
        worker = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        for prefix in [], {network[1].prefix}, {network[1].prefix}:
            subprocess.Popen([*prefix, *worker, "--no-nanny", "--no-dashboard", "--nthreads=2"])
        client = Client(cluster)
        client.wait_for_workers(3)

        def place(rank):
            return os.environ["LOCAL_RANK"] + "/" + os.environ["LOCAL_WORLD_SIZE"]

        assert pyc10d.spawn(place, 3, executor=client) == ["0/1", "0/2", "1/2"]
        exec({example("Client").replace("scheduler:", network[0].ipv4 + ":")!r}, {{}})
        assert check(client, 3)[0] == ("n01", "n02", "n02")
        assert not os.path.exists(os.environ["PYC10D_KEY_FILE"])
        sys.stdout.flush()
        os._exit(0)  # the hosts are switched off with all that runs on them
    """
    env = {"PYC10D_PORT_RANGE": "50000-50010"}
    output = run_on_first_host(network, tmp_path, "distributed", CHECKS, source, env=env)
    assert "[3.0, 3.0, 3.0]" in output


@pytest.mark.deep
def test_ray(network, tmp_path):
    source = f"""
        import ray

        ray.init(num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
        check("ray", 2)
        exec({example('"ray"').replace("ray.init(address=", "dict(address=")!r}, {{}})
        ray.shutdown()
    """
    with tempfile.TemporaryDirectory() as short:  # for the paths of Unix sockets
        output = run_on_first_host(
            network, tmp_path, "ray", CHECKS, source, env={"RAY_TMPDIR": short}
        )
    assert "[1.0, 1.0]" in output


def test_in_a_jupyter_kernel(network, tmp_path):
    source = r'''
        import os
        from jupyter_client.manager import start_new_kernel

        manager, kernel = start_new_kernel()

        def cell(code, on_output=lambda text: None):
            shown = []

            def show(message):
                shown.append(message["content"].get("text", ""))
                on_output("".join(shown))

            reply = kernel.execute_interactive(code, output_hook=show, timeout=100)
            return reply["content"], "".join(shown)

        cell("""
        import dataclasses, os, time, numpy as np, pyc10d

        @dataclasses.dataclass
        class Total:
            value: int

        def total(rank):
            pyc10d.all_reduce(x := np.array([rank + scale]))
            print("hello from", rank)
            return Total(int(x[0]))

        def fail(rank):
            return 1 / (rank - 1)
        """)
        reply, shown = cell("scale = 10; print(pyc10d.spawn(total, 2) == [Total(21)] * 2)")
        assert sorted(shown.splitlines()) == ["True", "[0] hello from 0", "[1] hello from 1"], reply

        reply, _ = cell("pyc10d.spawn(fail, 2)")
        assert reply["ename"] == "ZeroDivisionError", reply
        assert "on rank 1" in reply["evalue"] and "return 1 / (rank - 1)" in reply["evalue"], reply

        once = [manager.interrupt_kernel]
        reply, shown = cell(
            "pyc10d.spawn(lambda rank: (print(os.getpid()), time.sleep(1000)), 2)",
            lambda text: text.count("\n") == 2 and once and once.pop()(),
        )
        assert reply["ename"] == "KeyboardInterrupt", reply
        assert not any(os.path.exists(f"/proc/{pid}") for pid in shown.split()[1::2]), shown
        assert cell("print(pyc10d.spawn(lambda rank: rank, 2))")[1] == "[0, 1]\n"
        manager.shutdown_kernel(now=True)
    '''
    env = {"IPYTHONDIR": tmp_path / "ipython", "JUPYTER_DATA_DIR": tmp_path / "jupyter"}
    run_on_first_host(network, tmp_path, "ipykernel", source, env=env)
