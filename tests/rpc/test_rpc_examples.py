import importlib.util
import re
import subprocess
from pathlib import Path

import pytest

from support.jobs import PATIENCE_S, pyc10d_run, require, run_script

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name, size=3):
    command = [*pyc10d_run(size), EXAMPLES / name]
    return subprocess.check_output(command, text=True, timeout=PATIENCE_S)


@pytest.mark.parametrize(
    ("name", "size"), [("parameter_server.py", 3), ("split_digits.py", 2), ("pipeline.py", 3)]
)
@pytest.mark.slow
def test_the_digits_are_learnt(name, size):
    assert float(re.search(r"accuracy (.*)%", output_of(name, size))[1]) >= 95


def test_agent_and_observers():
    assert "best lever 2" in output_of("agent_and_observers.py")


@pytest.mark.torch
def test_torchs_tensors_and_futures(tmp_path):
    require(importlib.util.find_spec("torch"), "torch is not installed")
    program = """
        import os, torch
        from pyc10d import rpc

        @rpc.functions.async_execution
        def later(x):
            future = torch.futures.Future()
            rpc.rpc_async("w0", torch.neg, (x,)).then(lambda done: future.set_result(done.value()))
            return future

        def storage_bytes(x):
            return x.untyped_storage().nbytes()

        rpc.init_rpc(f"w{os.environ['RANK']}")
        whole = torch.arange(10**6).reshape(1000, -1)
        for x in (whole, whole[:, 3], whole[5:50].T, whole.bfloat16(), torch.tensor(1.5)):
            assert torch.equal(rpc.rpc_sync("w1", later, (x,)), -x)
            assert rpc.rpc_sync("w1", storage_bytes, (x,)) == x.nbytes
        rpc.shutdown()
    """
    done = run_script(tmp_path, program, pyc10d_run(2))
    assert done.returncode == 0, done.stderr
