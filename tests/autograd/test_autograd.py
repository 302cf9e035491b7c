"""Distributed autograd between real workers, on both kinds of tensor."""

import collections
import gc
import os
import random
import signal
import threading
import time
import weakref

import numpy as np
import pytest

from pyc10d import DistTimeoutError, PeerLostError, autograd, futures, rpc, tensor
from pyc10d.autograd import contexts, passes
from pyc10d.rpc import invocation
from support import jobs
from support.torch_ranks import use_torch
from support.workers import drive, echo

held = {}  # what a worker keeps between calls


class Ours:
    no_grad = staticmethod(tensor.no_grad)

    @staticmethod
    def leaf(values):
        return tensor.Tensor(np.array(values, np.float64), requires_grad=True)


class Torchs:
    @staticmethod
    def no_grad():
        import torch

        return torch.no_grad()

    @staticmethod
    def leaf(values):
        import torch

        return torch.tensor(np.array(values, np.float64), requires_grad=True)


@pytest.fixture(
    params=[Ours, pytest.param(Torchs, marks=pytest.mark.torch)], ids=["numpy", "torch"]
)
def kind(request, monkeypatch):
    if request.param is Torchs:
        use_torch(monkeypatch)
    return request.param


def gradient_of(leaf, context_id):
    return autograd.get_gradients(context_id)[leaf].tolist()


def square(x):
    return x * x


def square_elsewhere(x, route):
    return rpc.rpc_sync(route[0], square_elsewhere, (x, route[1:])) if route else square(x)


def square_of(reference):
    return square(reference.to_here())


def slowly(x):
    time.sleep(0.1)
    return x + 0


@rpc.functions.async_execution
def square_later(x):
    first = rpc.rpc_async("w2", echo, (x,))
    return first.then(lambda done: rpc.rpc_sync("w0", square, (done.value(),)))


async def square_in_coroutine(x):
    return square(await rpc.rpc_async("w2", echo, (x,)))


class Box:
    def __init__(self, inside):
        self.inside = inside

    def square(self, x):
        return square(x)


def unbox(nest):
    return {"out": [Box(nest["a"][0].inside * nest["b"])]}


def in_place(x):
    return x.mul_(x.clone()) if hasattr(x, "data_ptr") else square(x)


SQUARES = {
    "sync": lambda x: rpc.rpc_sync("w1", square, (x,)),
    "async": lambda x: rpc.rpc_async("w1", square, kwargs={"x": x}).wait(),
    "remote": lambda x: rpc.remote("w1", square, (x,)).to_here(),
    "lambda": lambda x: rpc.rpc_sync("w1", lambda: x * x),
    "third worker": lambda x: rpc.rpc_sync("w2", square_of, (rpc.remote("w1", slowly, (x,)),)),
    "own reference": lambda x: rpc.rpc_sync("w1", square_of, (rpc.RRef(x),)),
    "nested": lambda x: square_elsewhere(x, ["w1", "w2", "w0", "w1", "w1"]),
    "oneself": lambda x: rpc.rpc_sync("w0", square, (x,)),
    "remote on oneself": lambda x: rpc.remote("w0", square, (x,)).to_here(),
    "sync proxy": lambda x: rpc.remote("w1", Box, (0,)).rpc_sync().square(x),
    "async proxy": lambda x: rpc.remote("w1", Box, (0,)).rpc_async().square(x).wait(),
    "remote proxy": lambda x: rpc.remote("w1", Box, (0,)).remote().square(x).to_here(),
    "async_execution": lambda x: rpc.rpc_sync("w1", square_later, (x,)),
    "coroutine": lambda x: rpc.rpc_sync("w1", square_in_coroutine, (x,)),
    "containers": lambda x: rpc.rpc_sync("w1", unbox, ({"a": (Box(x),), "b": x},))["out"][0].inside,
    "in place": lambda x: rpc.rpc_sync("w1", in_place, (x,)),
}


def open_contexts():
    return len(contexts.registry().contexts)


def await_freed(*workers):
    for worker in workers:
        while rpc.rpc_sync(worker, open_contexts):
            time.sleep(0.01)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_every_way_across(kind, transport):
    def run():
        x, found = kind.leaf([1, 2]), {}
        for name, way in SQUARES.items():
            with autograd.context() as context_id:
                autograd.backward(context_id, [way(x).sum()])
                found[name] = gradient_of(x, context_id), len(autograd.get_gradients(context_id))
        await_freed("w0", "w1", "w2")
        return found, x.grad

    assert drive(run, 3, transport) == (dict.fromkeys(SQUARES, ([2, 4], 1)), None)


def make_weight(kind, values):
    held["weight"] = kind.leaf(values)


def weight_gradient(context_id):
    gradient = contexts.gradients_here(context_id).get(held["weight"])
    return None if gradient is None else gradient.tolist()


def step(name, a, b, weight=None):
    weight = held["weight"] if weight is None else weight
    return {"add": a + b, "mix": (a * b).tanh(), "weigh": a * weight, "drop": a.sin()}[name]


def step_on_references(name, a, b):
    return step(name, *(x.to_here() if isinstance(x, rpc.RRef) else x for x in (a, b)))


def test_random_graphs_match_local_ones(kind):
    def run():
        for rank in range(3):
            rpc.rpc_sync(rank, make_weight, (kind, [rank + 0.5, -1]))
        for seed in range(40):
            chance = random.Random(seed)
            weights = [kind.leaf([rank + 0.5, -1]) for rank in range(3)]
            x, twin = kind.leaf([0.3, 0.7]), kind.leaf([0.3, 0.7])
            with autograd.context() as context_id:
                spread, local = [x * 1], [twin * 1]
                for _ in range(chance.randrange(1, 20)):
                    name, rank = chance.choice(["add", "mix", "weigh", "drop"]), chance.randrange(3)
                    a, b = chance.choices(range(len(local)), range(1, len(local) + 1), k=2)
                    arguments = (name, spread[a], spread[b])
                    how = chance.choice([rpc.rpc_sync, rpc.remote, None])
                    spread.append(
                        how(rank, step_on_references, arguments)
                        if how
                        else step_on_references(*arguments)
                    )
                    local.append(step(name, local[a], local[b], weights[rank if how else 0]))
                used = {len(local) - 1, chance.randrange(len(local))}
                roots = [step_on_references("add", spread[i], spread[i]).sum() for i in used]
                autograd.backward(context_id, roots)
                sum((local[i] + local[i]).sum() for i in used).backward()
                found = [rpc.rpc_sync(rank, weight_gradient, (context_id,)) for rank in range(3)]
                found.append(gradient_of(x, context_id))
            for gradient, leaf in zip(found, [*weights, twin], strict=True):
                assert (gradient is None) == (leaf.grad is None), seed
                if gradient is not None:
                    np.testing.assert_allclose(
                        gradient, leaf.grad.tolist(), 1e-10, 1e-12, err_msg=str(seed)
                    )
        await_freed("w0", "w1", "w2")

    drive(run, 3)


def test_diamonds_run_each_node_and_hook_once(kind):
    def run():
        x, calls = kind.leaf([1.0]), collections.Counter()
        x.register_hook(lambda gradient: calls.update(["leaf"]) or gradient * gradient)
        with autograd.context() as context_id:
            y = x * 1
            for depth in range(30):
                y.register_hook(lambda _, depth=depth: calls.update([depth]))
                y = (rpc.rpc_sync("w1", echo, (y,)) + rpc.rpc_sync("w2", echo, (y,)) + 2 * y) / 4
            autograd.backward(context_id, [3 * y.sum()])
            return gradient_of(x, context_id), calls

    assert drive(run, 3) == ([9.0], dict.fromkeys(["leaf", *range(30)], 1))


def weight_grad():
    return held["weight"].grad


def times_weight(x):
    return x * held["weight"]


def test_one_leaf_in_many_contexts_at_once(kind):
    def run():
        rpc.rpc_sync("w1", make_weight, (kind, [2.0]))
        x, found = kind.leaf([3.0]), collections.defaultdict(list)

        def train(factor):
            for _ in range(10):
                with autograd.context() as context_id:
                    loss = rpc.rpc_sync("w1", times_weight, (x * factor,)).sum()
                    autograd.backward(context_id, [loss])
                    theirs = rpc.rpc_sync("w1", weight_gradient, (context_id,))
                    found[factor].append(gradient_of(x, context_id) + theirs)

        threads = [threading.Thread(target=train, args=(factor,)) for factor in range(24)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return dict(found), x.grad, rpc.rpc_sync("w1", weight_grad)

    assert drive(run) == ({n: [[2 * n, 3 * n]] * 10 for n in range(24)}, None, None)


def test_passes_add_up_and_leave_each_others_graphs(kind):
    def run():
        x = kind.leaf([3.0])
        with autograd.context() as context_id:
            first, second = (rpc.rpc_sync("w1", square, (x,)).sum() for _ in range(2))
            autograd.backward(context_id, [first])
            autograd.backward(context_id, [second], retain_graph=True)
            autograd.backward(context_id, [second])
            total = gradient_of(x, context_id)
            with pytest.raises(RuntimeError, match="retain_graph"):
                autograd.backward(context_id, [first])
        return total

    assert drive(run) == [18.0]


def with_hook(x, hook):
    y = x * 2
    y.register_hook(hook)
    return rpc.rpc_sync("w2", square, (y,))


def refuse(gradient):
    raise KeyError("no such gradient")


def test_an_exception_reaches_the_leader(kind):
    def run():
        x = kind.leaf([1.0])
        for _ in range(10):
            with autograd.context() as context_id:
                y = rpc.rpc_sync("w2", echo, (x,))
                loss = (rpc.rpc_sync("w1", with_hook, (y, refuse)) + y).sum()
                with pytest.raises(RuntimeError, match=r"'w1'.*no such gradient") as raised:
                    autograd.backward(context_id, [loss], retain_graph=True)
                assert isinstance(raised.value, KeyError)
                autograd.backward(context_id, [y.sum()])
                assert gradient_of(x, context_id) == [1.0]
        await_freed("w0", "w1", "w2")

    drive(run, 3)


def test_a_death_reaches_the_leader_and_frees_the_context_behind_it(kind):
    def run():
        with autograd.context() as context_id:
            y = rpc.rpc_sync("w1", with_hook, (kind.leaf([1.0]), lambda _: jobs.die()))
            with pytest.raises(PeerLostError, match="'w1'"):
                autograd.backward(context_id, [y.sum()])
        await_freed("w0", "w2")

    drive(run, 3, lost=[1])


def die_in_context(kind):
    with autograd.context() as context_id:
        y = with_hook(rpc.rpc_sync("w0", echo, (kind.leaf([1.0]),)), lambda _: jobs.die())
        autograd.backward(context_id, [y.sum()])


def test_a_dead_creators_context_is_freed(kind):
    def run():
        with pytest.raises(PeerLostError):
            rpc.rpc_sync("w1", die_in_context, (kind,))
        await_freed("w0", "w2")

    drive(run, 3, lost=[1])


def test_a_frozen_worker_is_named_at_the_timeout():
    def run():
        pid = rpc.rpc_sync("w1", os.getpid)
        with autograd.context() as context_id:
            freeze = lambda _: os.kill(os.getpid(), signal.SIGSTOP)  # noqa: E731
            y = rpc.rpc_sync("w1", with_hook, (Ours.leaf([1.0]), freeze))
            rpc.current.agent.timeout_s = 1
            with pytest.raises(DistTimeoutError, match="'w1'"):
                autograd.backward(context_id, [y.sum()])
        os.kill(pid, signal.SIGKILL)

    drive(run, 3, lost=[1])


def call_on_when_told(x):
    held.setdefault("go", futures.Future()).wait()
    return rpc.rpc_sync("w2", square, (x,))


def test_a_call_that_outlives_its_context_does_not_bring_it_back():
    def run():
        for _ in range(200):
            with autograd.context():
                rpc.rpc_async("w1", square_elsewhere, (Ours.leaf([1.0]), ["w2"]))
        with autograd.context():
            late = rpc.rpc_async("w1", call_on_when_told, (Ours.leaf([2.0]),))
        await_freed("w1")
        rpc.rpc_sync("w1", let_go)
        result = late.wait().tolist()
        await_freed("w0", "w1", "w2")
        return result

    assert drive(run, 3) == [4.0]


def let_go():
    held.setdefault("go", futures.Future()).set_result(None)


def test_backward_from_a_reference(kind):
    def run():
        x = kind.leaf([3.0])
        with autograd.context() as context_id:
            loss = rpc.remote("w1", lambda x: square(x).sum(), (x,))
            with pytest.raises(RuntimeError, match="needs the id"):
                loss.backward()
            with pytest.raises(RuntimeError, match="not to int"):
                rpc.remote("w1", int).backward(context_id)
            loss.backward(context_id)
            found = gradient_of(x, context_id)
        rpc.RRef((x * 5).sum()).backward()
        return found, x.grad.tolist()

    assert drive(run) == ([6.0], [5.0])


def test_gradients_are_never_dropped_in_silence(kind):
    def run():
        x = kind.leaf([3.0])
        with autograd.context() as context_id:
            kept = rpc.rpc_sync("w1", echo, (x,))
            with pytest.raises(RuntimeError, match="local backward"):
                kept.sum().backward()
            with kind.no_grad():
                unrecorded = rpc.rpc_sync("w1", echo, (x,))
            autograd.backward(context_id, [unrecorded.sum()])
            assert not autograd.get_gradients(context_id)
        with autograd.context() as context_id, pytest.raises(RuntimeError, match="detach"):
            autograd.backward(context_id, [kept.sum()])

    drive(run)


@rpc.functions.async_execution
def square_completed_without_grad(kind, x):
    future, result = futures.Future(), square(x)

    def complete():
        while not future._reactions:
            time.sleep(0.001)
        with kind.no_grad():
            future.set_result(result)

    threading.Thread(target=complete).start()
    return future


def test_a_result_is_recorded_whichever_thread_sends_it(kind):
    def run():
        x = kind.leaf([3.0])
        with autograd.context() as context_id:
            y = rpc.rpc_sync("w1", square_completed_without_grad, (kind, x))
            autograd.backward(context_id, [y.sum()])
            return gradient_of(x, context_id)

    assert drive(run) == [6.0]


@pytest.mark.torch
def test_torchs_grad_mode_does_not_outlast_a_call(monkeypatch):
    use_torch(monkeypatch)

    def run():
        import torch

        rpc.rpc_sync("w1", torch._C._set_grad_enabled, (False,))
        return rpc.rpc_sync("w1", torch.is_grad_enabled)

    assert drive(run, num_worker_threads=1)


def two_results(x):
    early, late = x * 2, x * 3
    held["witness"] = weakref.ref(hook := lambda gradient: gradient)
    early.register_hook(hook)
    late.register_hook(refuse)
    return early, late


def is_witness_gone():
    gc.collect()
    return held["witness"]() is None


def test_a_failed_pass_keeps_no_graph(kind):
    def run():
        with autograd.context() as context_id:
            early, late = rpc.rpc_sync("w1", two_results, (kind.leaf([1.0]),))
            with pytest.raises(KeyError):
                autograd.backward(context_id, [(early + late).sum()])
        while not rpc.rpc_sync("w1", is_witness_gone):
            time.sleep(0.01)

    drive(run)


def fail_once_told(gradient):
    assert held["told"].wait(jobs.PATIENCE_S)
    raise KeyError("the first cause")


def failing_branch():
    held["told"] = threading.Event()
    branch = Ours.leaf([1.0]) * 2
    branch.register_hook(fail_once_told)
    return branch


def tell():
    held["told"].set()


def test_a_failure_while_the_leader_computes_keeps_its_cause():
    def run():
        def outlast_the_failure(gradient):
            rpc.rpc_sync("w1", tell)
            (part,) = contexts.registry().require(context_id).passes.values()
            while part._error is None or part._unanswered:
                time.sleep(0.01)

        with autograd.context() as context_id:
            first = rpc.rpc_sync("w1", square, (Ours.leaf([1.0]),))
            middle = first * 2
            middle.register_hook(outlast_the_failure)
            branch = rpc.rpc_sync("w1", failing_branch)
            last = rpc.rpc_sync("w1", square, (middle,))
            aside = rpc.rpc_sync("w2", Ours.leaf, ([1.0],))
            with pytest.raises(KeyError, match="the first cause"):
                autograd.backward(context_id, [(last + branch + aside).sum()])

    drive(run, 3)


def test_bad_arguments(kind):
    def run():
        x = kind.leaf([1.0, 2.0])
        with autograd.context() as context_id:
            for roots, error, words in [
                (x.sum(), TypeError, "list of tensors"),
                ([1.0], TypeError, "must be a tensor"),
                ([], RuntimeError, "empty"),
                ([x * 2], RuntimeError, "scalar"),
                ([x.sum().detach()], RuntimeError, "no gradient"),
                ([kind.leaf(1.0)], RuntimeError, "leaf"),
            ]:
                with pytest.raises(error, match=words):
                    autograd.backward(context_id, roots)
            with pytest.raises(TypeError, match="context_id"):
                autograd.backward(None, [x.sum()])
            with pytest.raises(RuntimeError, match="do not nest"), autograd.context():
                pass
        with pytest.raises(RuntimeError, match="no autograd context"):
            autograd.get_gradients(context_id)

    drive(run, 1)
    with pytest.raises(RuntimeError, match="init_rpc"), autograd.context():
        pass


@pytest.mark.torch
def test_torch_tensor_changed_after_it_was_sent_and_sparse_gradients(monkeypatch):
    use_torch(monkeypatch)

    def run():
        import torch

        x, table = Torchs.leaf([3.0]), torch.nn.Parameter(torch.ones(3, 1))
        look_up = lambda t: torch.nn.functional.embedding(torch.tensor([1, 1]), t, sparse=True)  # noqa: E731
        with autograd.context() as context_id:
            y = x * 2
            sent = rpc.rpc_sync("w1", echo, (y,))
            y.mul_(10)
            rows = rpc.rpc_sync("w1", look_up, (table,))
            autograd.backward(context_id, [sent.sum(), rows.sum()])
            sparse = autograd.get_gradients(context_id)[table]
            return gradient_of(x, context_id), sparse.is_sparse, sparse.to_dense().tolist()

    assert drive(run) == ([2.0], True, [[0], [2], [0]])


def test_a_worker_that_imported_only_rpc_takes_part(tmp_path):
    script = """
        import operator, os, sys
        from pyc10d import rpc
        rank = int(os.environ["RANK"])
        assert "pyc10d.autograd" not in sys.modules
        rpc.init_rpc(f"w{rank}")
        if rank == 0:
            from pyc10d import autograd, tensor
            x = tensor.Tensor([3.0], requires_grad=True)
            with autograd.context() as context_id:
                autograd.backward(context_id, [rpc.rpc_sync(1, operator.mul, (x, x)).sum()])
                print("gradient", autograd.get_gradients(context_id)[x].item())
        rpc.shutdown()
        assert "torch" not in sys.modules
    """
    assert (
        "gradient 6.0" in jobs.run_script(tmp_path, script, jobs.pyc10d_run(2), check=True).stdout
    )


def count_marks():
    """From now on, counts the requests that only mark."""
    handle, held["marks"] = invocation.call, 0

    def counting(function, *rest):
        held["marks"] += function is passes._mark
        return handle(function, *rest)

    invocation.call = counting


def marks():
    return held["marks"]


def deep_square(x):
    for _ in range(50):
        x = x * 1
    return square(x)


def test_only_large_or_foreign_graphs_take_a_round_trip_to_mark(kind):
    def run():
        rpc.rpc_sync("w1", count_marks)
        x, found = kind.leaf([3.0]), []
        for way in [
            lambda: rpc.rpc_sync("w1", square, (x,)),
            lambda: rpc.rpc_sync("w1", square, (rpc.rpc_sync("w1", echo, (x * 1,)),)),
            lambda: (rpc.rpc_sync("w1", square, (x,)) + rpc.rpc_sync("w2", square, (x,))) / 2,
            lambda: rpc.rpc_sync("w1", deep_square, (x,)),
            lambda: rpc.rpc_sync("w1", square_elsewhere, (x, ["w2"])),
        ]:
            with autograd.context() as context_id:
                before = rpc.rpc_sync("w1", marks)
                autograd.backward(context_id, [way().sum()])
                found.append((gradient_of(x, context_id), rpc.rpc_sync("w1", marks) > before))
        return found

    assert drive(run, 3) == [([6.0], False)] * 3 + [([6.0], True)] * 2


@pytest.mark.parametrize("length", [1, 20_000])
@pytest.mark.parametrize("has_hook", [False, True])
def test_a_leaf_that_is_sent_twice_and_used_here(kind, length, has_hook):
    def run():
        x, seen = kind.leaf([3.0] * length), []
        with autograd.context() as context_id:
            y = rpc.rpc_sync("w1", square, (x,)) + rpc.rpc_sync("w0", echo, (x,)) + x
            if has_hook:
                x.register_hook(lambda gradient: seen.append(set(gradient.tolist())))
            for _ in range(2):
                autograd.backward(context_id, [y.sum()], retain_graph=True)
            return set(gradient_of(x, context_id)), seen, x.grad

    assert drive(run) == ({16.0}, [{8.0}] * 2 * has_hook, None)


@pytest.mark.torch
def test_torchs_hooks_run_however_a_pass_is_shortened(monkeypatch):
    def run():
        import torch

        def gradient(prepare, make=lambda x: x):
            x = torch.ones(2, 3, requires_grad=True)
            with autograd.context() as context_id:
                y = rpc.rpc_sync("w1", square, (make(x),))
                kept = prepare(x, y)
                autograd.backward(context_id, [y.sum()])
                found = autograd.get_gradients(context_id)[x]
            assert x.grad is None and found.stride() == x.stride() and found.dtype == x.dtype, kept
            return found[0, 0].item()

        def on_accumulator(x, y):
            node = torch.autograd.graph.get_gradient_edge(x).node
            node.register_hook(lambda *_: x.grad.mul_(7) is None or None)
            return node

        def transposed(x, y):
            x.data = torch.ones(3, 2).t()

        def after_accumulating(x):
            x.grad.mul_(6)

        return [
            gradient(lambda x, y: None),
            gradient(lambda x, y: None, lambda x: x * 3),
            gradient(lambda x, y: y.register_hook(lambda g: g * 3)),
            gradient(lambda x, y: y.grad_fn.register_prehook(lambda g: (g[0] * 4,))),
            gradient(lambda x, y: x.register_hook(lambda g: g * 5)),
            gradient(lambda x, y: x.register_post_accumulate_grad_hook(after_accumulating)),
            gradient(on_accumulator),
            gradient(transposed),
        ]

    use_torch(monkeypatch)
    assert drive(run) == [2, 18, 6, 8, 10, 12, 14, 2]


@pytest.mark.torch
def test_a_torch_gradient_is_kept_and_not_copied(monkeypatch):
    def run():
        import torch

        x, addresses = torch.ones(3, requires_grad=True), []
        x.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
        with autograd.context() as context_id:
            autograd.backward(context_id, [(x * 2).sum()])
            return [autograd.get_gradients(context_id)[x].data_ptr()] == addresses

    use_torch(monkeypatch)
    assert drive(run, 1)
