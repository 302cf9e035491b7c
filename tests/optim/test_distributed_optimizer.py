"""DistributedOptimizer on pyc10d's tensors. test_remote_module.py has torch's."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pyc10d import PeerLostError, autograd, rpc
from pyc10d.optim import SGD, Adam, DistributedOptimizer
from pyc10d.tensor import Tensor
from support.jobs import die, run_script
from support.workers import await_no_references, drive


def leaf(*values):
    return Tensor(np.array(values, float), requires_grad=True)


def step_on_sum(optimizer, references):
    with autograd.context() as context_id:
        autograd.backward(context_id, [sum(each.to_here().sum() for each in references)])
        optimizer.step(context_id)


def test_steps_equal_local_ones():
    def loss_of(a, b, c):
        return ((a * b).tanh() * c).sum()

    def driver():
        local = [leaf(rank, -0.5) for rank in range(3)]
        remote = [rpc.remote(rank, leaf, (rank, -0.5)) for rank in range(3)]
        here = Adam(local, 0.1, amsgrad=True)
        there = DistributedOptimizer(Adam, [*remote, remote[1]], 0.1, amsgrad=True)
        for _ in range(5):
            here.zero_grad()
            loss_of(*local).backward()
            here.step()
            with autograd.context() as context_id:
                autograd.backward(context_id, [loss_of(*(each.to_here() for each in remote))])
                there.step(context_id)
        stepped = [each.to_here().numpy() for each in remote]
        assert np.allclose(stepped, [each.numpy() for each in local], 1e-12, 0)
        del remote[:], there
        await_no_references(0, 1, 2)

    drive(driver, 3)


def test_only_the_contexts_gradients_count_and_grad_is_left_alone():
    def driver():
        used, unused, far = leaf(1), leaf(1), rpc.remote(1, leaf, (1,))
        used.grad, unused.grad = [7], [8]
        before = used.grad
        references = [rpc.RRef(used), rpc.RRef(unused), far]
        step_on_sum(DistributedOptimizer(SGD, references, 0.25, weight_decay=1), references[:1])
        assert [each.to_here().item() for each in references] == [0.5, 1, 1]
        assert used.grad is before
        assert (used.grad.item(), unused.grad.item()) == (7, 8)

    drive(driver)


class Dawdling(SGD):
    def step(self):
        time.sleep(0.002)  # lets another step in, if anything does
        super().step()


def test_steps_that_share_parameters_take_turns():
    def driver():
        shared = [rpc.remote(1, leaf, (0,)) for _ in range(2)]

        def trainer(order):
            optimizer = DistributedOptimizer(Dawdling, shared[::order], lr=1)
            for _ in range(10):
                step_on_sum(optimizer, shared)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(trainer, [1, -1, 1, -1]))
        assert [each.to_here().item() for each in shared] == [-40, -40]

    drive(driver)


class FailingOnW1(Dawdling):
    def step(self):
        if rpc.get_worker_info().name == "w1":
            raise ArithmeticError("no step today")
        super().step()


def test_errors_name_the_worker_and_come_after_the_other_steps():
    def driver():
        references = [rpc.remote(rank, leaf, (0,)) for rank in (1, 0)]
        with pytest.raises(ValueError, match=r"w1.*lr must be"):
            DistributedOptimizer(SGD, references, lr=-1)
        with pytest.raises(TypeError, match=r"w1.*not to a list"):
            DistributedOptimizer(SGD, [rpc.remote(1, list)])
        optimizer = DistributedOptimizer(FailingOnW1, references, lr=1)
        for steps in (1, 2):
            with pytest.raises(ArithmeticError, match=r"w1.*no step today"):
                step_on_sum(optimizer, references)
            assert references[1].local_value().item() == -steps
        assert rpc.rpc_sync(1, lambda r: r.local_value().grad, references[:1]) is None

        with autograd.context() as ended:
            pass
        with pytest.raises(RuntimeError, match=str(ended)):
            optimizer.step(ended)

        with pytest.raises(PeerLostError):
            rpc.rpc_sync(1, die)
        with pytest.raises(PeerLostError, match="w1"):
            step_on_sum(optimizer, references[1:])

    drive(driver, lost=[1])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((SGD([leaf(1)]), []), TypeError, "must be a class"),
        ((SGD, None), TypeError, "list of RRefs"),
        ((SGD, [leaf(1)]), TypeError, r"rpc.RRef\(parameter\)"),
        ((SGD, []), ValueError, "empty"),
    ],
)
def test_mistakes_are_loud(arguments, error, message):
    with pytest.raises(error, match=message):
        DistributedOptimizer(*arguments)


def test_nothing_imports_torch_until_a_remote_module_is_wanted(tmp_path):
    program = """
        import sys
        import pyc10d.nn, pyc10d.optim

        assert "torch" not in sys.modules
        sys.modules["torch"] = None  # as if it were not installed
        pyc10d.nn.RemoteModule
    """
    assert "pip install torch" in run_script(tmp_path, program).stderr.splitlines()[-1]
