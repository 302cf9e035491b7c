import array
import pickle
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pyc10d
from pyc10d.tensor import Tensor, cross_entropy, define_op, engine, layer_norm, no_grad
from support.jobs import run


def leaf(*values):
    return Tensor(np.array(values, float), requires_grad=True)


@pytest.mark.slow
def test_a_graph_100_000_nodes_deep():
    x = y = leaf(1)
    for _ in range(100_000):
        y = y + 1
    y.backward()
    del y
    assert x.grad.item() == 1


def test_diamonds_take_linear_time():
    x = y = leaf(1)
    for _ in range(200):
        y = y * 0.5 + y * 0.5
    y.backward()
    assert x.grad.item() == 1


def test_gradients_add_up_and_do_not_share_memory():
    x, y = leaf(1, 2), leaf(3, 4)
    for _ in range(2):
        (x + y).sum().backward()
    x.grad.zero_()
    assert y.grad.tolist() == [2, 2]


def test_threads_share_a_leaf_and_each_has_its_own_no_grad():
    x = leaf(1, 2)
    with ThreadPoolExecutor(4) as threads:
        # They start first, since on free-threaded Python a thread inherits its starter's setting.
        list(threads.map(threading.Barrier(4).wait, [60] * 4))
        with no_grad():
            list(threads.map(lambda _: (x * x).sum().backward(), range(400)))
            assert not (x * x).requires_grad
    assert x.grad.tolist() == [800, 1600]


def test_a_hook_sees_the_total_once_and_may_replace_it():
    x, seen = leaf(2), []
    y = x * 1
    y.register_hook(lambda gradient: seen.append(gradient.item()))
    handle = y.register_hook(lambda gradient: gradient * gradient)
    (y + y * 2).backward(retain_graph=True)
    assert (seen, x.grad.item()) == ([3], 9)
    handle.remove()
    y.backward()
    assert x.grad.item() == 10


def test_numpy_on_either_side_and_without_a_copy():
    x = leaf(1, 2)
    total = Tensor(0.0)
    total += (np.array([3.0, 4.0]) * x).sum() + np.ones(2) @ x
    total.backward()
    with no_grad():
        assert x.grad.tolist() == [4, 5] and np.asarray(x) is x.numpy() is x.detach().numpy()
    copy = pickle.loads(pickle.dumps(x * 2))
    assert copy.is_leaf and copy.requires_grad and copy.tolist() == [2, 4]


def test_backward_frees_what_was_saved():
    x = leaf(1, 2)
    hidden = x.exp()
    loss, alive = hidden.sum(), weakref.ref(hidden.numpy())
    del hidden
    assert alive() is not None
    loss.backward()
    assert alive() is None
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


def test_mistakes_are_loud():
    x = leaf(1, 2)
    loss = (x * x).sum()
    with pytest.raises(RuntimeError, match="no_grad"):
        x -= 1
    with no_grad():
        x[:1].reshape(1, 1).add_(1)
    for call, kind, words in [
        (loss.backward, RuntimeError, "changed in place"),
        ((x * 2).backward, ValueError, r"sum\(\)"),
        (x.detach().sum().backward, RuntimeError, "requires_grad"),
        (lambda: Tensor([1], requires_grad=True), TypeError, "floats"),
        (lambda: cross_entropy(x, np.array(-1)), ValueError, "0 to 1"),
        (
            define_op("odd", np.sin, lambda g, out, x: np.ones(3))(x).sum().backward,
            ValueError,
            "shape",
        ),
    ]:
        with pytest.raises(kind, match=words):
            call()


def test_a_user_op_gets_blocks_only_if_it_is_flagged():
    for flag in (False, True):
        sizes = []

        def gradient(g, out, x, y, sizes=sizes):
            sizes.append(x.size)
            return g * x / out

        x = Tensor(np.full(100_000, 3.0), requires_grad=True)
        (
            define_op("hypot", np.hypot, gradient, None, is_data_parallel=flag)(x, 4) * 5
        ).sum().backward()
        assert np.allclose(x.grad, 3) and (len(sizes) > 1) == flag


@pytest.mark.parametrize("seed", range(30))
def test_fused_gradients_equal_unfused_ones_bit_for_bit(seed):
    random = np.random.default_rng(seed)
    leaves = [Tensor(random.normal(size=(300, 250)).astype("f4"), True) for _ in range(2)]
    steps = [
        *(
            Tensor.tanh,
            Tensor.sigmoid,
            Tensor.relu,
            Tensor.sin,
            lambda x: x * x,
            lambda x: 2 - x * 0.5,
        ),
        *(
            lambda x: x * leaves[1],
            lambda x: x + leaves[1][0],
            lambda x: x.T.T,
            lambda x: x.to("f8"),
        ),
        lambda x: x + x.cos(),
        lambda x: (x.register_hook(lambda g: g * 2), x)[1],
    ]
    result = leaves[0] * 1
    for index in random.integers(len(steps), size=10):
        result = steps[index](result)
    seeds = [(result.grad_fn, random.normal(size=result.shape).astype(result.dtype))]
    fused, unfused = (engine.leaf_gradients(seeds, True, fuses) for fuses in (True, False))
    assert fused.keys() == unfused.keys() and all(
        np.array_equal(fused[k], unfused[k]) for k in fused
    )


def test_a_chain_makes_no_full_size_temporary():
    x = Tensor(np.ones(2**21, "f4"), requires_grad=True)
    result = (x.tanh() * 2).sigmoid().exp().sum()
    tracemalloc.start()
    engine.leaf_gradients([(result.grad_fn, np.ones((), "f4"))], retain_graph=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * x.numpy().nbytes


def test_a_small_transformer_learns_to_repeat_the_previous_token():
    random, (tokens, length, width) = np.random.default_rng(0), (6, 5, 16)
    shapes = [(tokens, width), (length, width), *[(width, width)] * 5, (width, tokens)]
    weights = [Tensor(random.normal(0, 0.3, shape), requires_grad=True) for shape in shapes]
    embedding, position, query, key, value, up, down, head = weights
    is_later = np.triu(np.ones((length, length), bool), 1)
    for _ in range(400):
        batch = random.integers(tokens, size=(32, length))
        x = embedding[batch] + position
        scores = (x @ query) @ (x @ key).transpose(1, 2) / width**0.5
        x = layer_norm(x + scores.masked_fill(is_later, -np.inf).softmax(-1) @ (x @ value), width)
        x = x + (x @ up).relu() @ down
        loss = cross_entropy((x @ head)[:, 1:].reshape(-1, tokens), batch[:, :-1].reshape(-1))
        loss.backward()
        with no_grad():
            for weight in weights:
                weight -= 0.2 * weight.grad
                weight.grad = None
    assert loss.item() < 0.1


def test_collectives_work_on_tensors_in_place():
    def body(rank, size):
        x = leaf(1, 2)
        (x * (rank + 1)).sum().backward()
        pyc10d.all_reduce(x.grad)
        return x.grad.tolist()

    assert run(body, 2) == [[3, 3]] * 2


@pytest.mark.parametrize("index", [(0, 0, 1), [0, 0, 1], array.array("q", [0, 0, 1])])
def test_repeated_indices_add_up_whatever_holds_them(index):
    x = leaf(1, 2, 3)
    x[index,].sum().backward()
    assert x.grad.tolist() == [2, 1, 0]


def test_no_argument_loses_its_gradient_in_silence():
    x, fill = leaf(1, 2), Tensor(5.0, requires_grad=True)
    x.masked_fill(~(x > 1) & (x > 0), fill).sum().backward()
    assert (x.grad.tolist(), f"{fill.grad:.1f}") == ([0, 1], "1.0")
    for drop in (lambda: x * [fill, fill], lambda: np.concatenate([x]), lambda: x.clamp(max=fill)):
        with pytest.raises(TypeError, match="gradient"):
            drop()
    assert np.allclose(x.clamp(max=Tensor(1.0)), np.ones_like(x))
    assert Tensor(np.zeros((2, 3, 4, 5))).flatten(1, 2).shape == (2, 12, 5)


def test_a_factor_may_change_if_only_its_own_gradient_is_wanted():
    weight = leaf(1, 2)
    loss = np.array([3.0, 4.0]) @ weight
    with no_grad():
        weight += 1
    loss.backward()
    assert weight.grad.tolist() == [3, 4]
