"""Every op against finite differences and against torch, and every flag against its meaning."""

import dataclasses
import importlib.util
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyc10d import tensor
from pyc10d.tensor import Tensor
from pyc10d.tensor.graph import Node
from pyc10d.tensor.table import OPS
from support.jobs import require

M, ROW = (3, 4), (4,)
MASK = np.arange(12).reshape(M) % 3 == 0
INDEX = np.array([[0, 0], [3, 1]])
ACTIVATIONS = ["leaky_relu", "softplus", "silu", "gelu"]

# A function of a library and its tensors, and the shapes of those.
CASES = {
    **{
        name: (lambda m, x, name=name: getattr(x, name)(), M)
        for name in ["neg", "abs", "exp", "sin", "cos", "tanh", "sigmoid", "relu", "clone"]
    },
    **{name: (lambda m, x, name=name: getattr(m, name)(x), M) for name in ACTIVATIONS},
    **{
        name: (lambda m, x, y, name=name: getattr(x, name)(y), (3, 1), ROW)
        for name in ["add", "sub", "mul", "div", "maximum", "minimum"]
    },
    "operators": (lambda m, x, y: 2 / (3 - x * x * 0.01) + 2**y - abs(-x) ** 2 / 7, M, ()),
    "pow": (lambda m, x, y: x.abs() ** y, M, ROW),
    "log and sqrt": (lambda m, x: x.abs().log() + x.abs().sqrt(), M),
    "clamp": (lambda m, x: x.clamp(-0.5, 0.5) + x.clamp(max=0.1), M),
    "where": (lambda m, x, y: m.where(m.wrap(MASK), x, y).masked_fill(x > 1, 9.0), M, ROW),
    "to": (lambda m, x: x.to(x.dtype) * 2, M),
    **{
        f"{name} {dim} {keep}": (
            lambda m, x, name=name, dim=dim, keep=keep: getattr(x, name)(dim, keepdim=keep),
            (2, 3, 4),
        )
        for name in ["sum", "mean", "amax", "amin", "logsumexp", "var", "std"]
        for dim, keep in [(1, False), (-1, True), ([0, -1], False)]
    },
    "all axes": (lambda m, x: x.sum() * x.mean() + x.amax() + x.sum().sum(), M),
    **{
        name: (lambda m, x, name=name: getattr(x, name)(0) + getattr(x, name)(dim=-1), M)
        for name in ["cumsum", "softmax", "log_softmax"]
    },
    **{
        f"matmul {left} {right}": (lambda m, x, y: x @ y, left, right)
        for left, right in [
            (M, (4, 2)),
            (ROW, ROW),
            (M, ROW),
            (ROW, (2, 4, 3)),
            ((2, 3, 4), ROW),
            ((2, 3, 4), (4, 5)),
            ((2, 1, 3, 4), (5, 4, 2)),
        ]
    },
    "shapes": (
        lambda m, x: (
            x.permute(2, 0, -2).transpose(0, 1).flatten(1).T.unsqueeze(0).squeeze(0).reshape(-1, 6)
        ),
        (2, 3, 4),
    ),
    "broadcast_to": (lambda m, x: x.broadcast_to((2, 3, 4)), (3, 1)),
    "index": (
        lambda m, x: x[1:, None, ::2].sum() * x[m.wrap(INDEX % 3)] + x[m.wrap(MASK)] * x[-1, 0],
        M,
    ),
    "gather": (lambda m, x: x.gather(1, m.wrap(INDEX)), M),
    "cat": (lambda m, x, y: m.cat([x, m.stack([y, y * 2], 1), x], dim=-1), M, (3,)),
    "layer_norm": (lambda m, x, w, b: m.layer_norm(x, (4,), w, b), (2, 3, 4), ROW, ROW),
    "mse_loss": (lambda m, x, y: m.mse_loss(x, y), M, M),
    "cross_entropy": (lambda m, x: m.cross_entropy(x, m.wrap(np.array([3, -100, 0]))), M),
    "cross_entropy 3d": (
        lambda m, x: m.cross_entropy(x, m.wrap(INDEX), reduction="none"),
        (2, 4, 2),
    ),
    "std and var": (
        lambda m, x: (
            (x.std() * x.std(False) + x.std(0, unbiased=False) * x.var(1, False, True))
            * x.std(0, correction=2)
        ),
        M,
    ),
    "max and min": (
        lambda m, x, y: (
            x.max() * x.min(0).values + x.max(-1, keepdim=True)[0] * x.min() + x.max(y) * y.min(x)
        ),
        M,
        ROW,
    ),
    **{
        f"norm {p}": (lambda m, x, p=p: x.norm(p) * x.norm(p, 1, True) + x.norm(p, dim=[0]), M)
        for p in ["fro", 1, 2, 3, 0.5, -1, np.inf, -np.inf]
    },
    "split": (
        lambda m, x: m.cat([*x.split(3, -1)[::-1], x.split([1, 0, 3], 1)[2], x.chunk(3, 1)[1]], 1),
        M,
    ),
    **{
        f"einsum {text}": (lambda m, *xs, text=text: m.einsum(text, *xs), *shapes)
        for text, *shapes in [
            ("bhqd, bhkd -> bhqk", (2, 2, 3, 2), (2, 2, 4, 2)),
            ("...ij,...jk", (2, 1, 2, 3), (4, 3, 2)),
            ("i...,...->i", (2, 3, 4), ROW),
            ("bA", M),
            ("ii", (3, 3)),
            ("iji,k->jk", (2, 3, 2), ROW),
            ("ij,jk,kl->l", (3, 1), (4, 2), (2, 3)),
            (",i->", (), ROW),
        ]
    },
    "einsum of a list": (lambda m, x: m.einsum("ij,kj", [x, x]), M),
    **{
        f"pad {mode} {widths}": (lambda m, x, a=(widths, mode): m.pad(x, *a), (2, 3, 4))
        for mode in ["constant", "reflect", "replicate", "circular"]
        for widths in [(3, 1), (2, -1, -1, 2), (0, 0)]
    },
    "pad with a value": (lambda m, x: m.pad(x, [1, 0, 0, 2], value=-2.5), M),
    **{
        f"conv2d {options}": (
            lambda m, x, w, b, options=options: m.conv2d(x, w, b, **options),
            shape,
            (4, shape[-3] // options.get("groups", 1), 2, 3),
            ROW,
        )
        for shape, options in [
            ((2, 2, 4, 5), {}),
            ((2, 4, 5), {"padding": "same", "dilation": (3, 1)}),
            ((1, 4, 5, 6), {"stride": (2, 3), "padding": (1, 2), "dilation": 2, "groups": 2}),
        ]
    },
    **{
        f"{name} {given}": (lambda m, x, f=name, a=given: getattr(m, f)(x, *a), (2, 1, 5, 7))
        for name, *given in [
            ("max_pool2d", 2),
            ("max_pool2d", (3, 2), (1, 2), 1, (1, 2), True),
            ("avg_pool2d", 2),
            ("avg_pool2d", (2, 4), (3, 2), 1, True),
            ("avg_pool2d", 3, 2, 1, True, False),
            ("avg_pool2d", 3, 1, 0, False, True, 5),
            ("adaptive_avg_pool2d", 1),
            ("adaptive_avg_pool2d", (3, None)),
            ("adaptive_avg_pool2d", (7, 4)),
        ]
    },
}
OURS = SimpleNamespace(
    **{name: getattr(tensor, name) for name in tensor.__all__},
    **{name: getattr(Tensor, name) for name in ACTIVATIONS},
    wrap=Tensor,
)


def inputs_of(case):
    random = np.random.default_rng(1)
    return [np.asarray(random.normal(size=shape)) for shape in CASES[case][1:]]


def weights_for(shape):
    return np.asarray(np.random.default_rng(2).normal(size=tuple(shape)))


def result_and_gradients(case, library=OURS, dtype="f8"):
    leaves = [library.wrap(array.astype(dtype)).requires_grad_() for array in inputs_of(case)]
    result = CASES[case][0](library, *leaves)
    result.backward(library.wrap(weights_for(result.shape).astype(dtype)))
    return [each.detach().numpy() for each in (result, *(leaf.grad for leaf in leaves))]


@pytest.mark.parametrize("case", CASES)
def test_against_finite_differences(case):
    arrays, (result, *gradients) = inputs_of(case), result_and_gradients(case)

    def loss_with(array, place, step):
        array[place] += step
        value = (
            CASES[case][0](OURS, *map(Tensor, arrays)).numpy() * weights_for(result.shape)
        ).sum()
        array[place] -= step
        return value

    for array, gradient in zip(arrays, gradients, strict=True):
        assert gradient.shape == array.shape
        for place in np.ndindex(array.shape):
            slope = (loss_with(array, place, 1e-6) - loss_with(array, place, -1e-6)) / 2e-6
            assert gradient[place] == pytest.approx(slope, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_against_torch(case):
    require(importlib.util.find_spec("torch"), "torch is not installed")
    import torch

    functions = vars(torch.nn.functional) | {
        name: getattr(torch, name) for name in ("cat", "stack", "where", "einsum")
    }
    theirs = SimpleNamespace(**functions, wrap=torch.as_tensor)
    for dtype, tolerance in (("f8", 1e-10), ("f4", 1e-4)):
        both = (result_and_gradients(case, library, dtype) for library in (OURS, theirs))
        for own, other in zip(*both, strict=True):
            assert own.shape == other.shape and (own.dtype == other.dtype or np.__version__ < "2")
            np.testing.assert_allclose(own, other, rtol=tolerance, atol=tolerance)


def test_the_cases_reach_every_op():
    reached = set()
    for case, (function, *_) in CASES.items():
        unvisited = [function(OURS, *(Tensor(x, True) for x in inputs_of(case))).grad_fn]
        while unvisited:
            if isinstance(node := unvisited.pop(), Node):
                reached.add(node.op.name)
                unvisited += [vertex for _, vertex in node.edges]
    assert reached == OPS.keys()


OPTIONS = {"dim": 0, "keepdim": False, "dtype": "f4", "min": 0.5, "max": 1.0, "negative_slope": 0.1}


def works_on_slices(op, seed, count, cut):
    """Whether the op, and each of its rules, on slices gives the slices of what it gives whole."""
    random = np.random.default_rng(seed)
    arity = 3 if op.name == "where" else getattr(op.forward, "nin", 1)
    arrays = list(
        random.uniform(0.1 if op.name in ("log", "sqrt", "pow") else -2, 2, (arity, count))
    )
    arrays[0] = arrays[0] > 0 if op.name == "where" else arrays[0]
    names = op.forward.__code__.co_varnames if hasattr(op.forward, "__code__") else ()
    options, g = (
        {name: OPTIONS[name] for name in OPTIONS if name in names},
        random.normal(size=count),
    )

    def outputs(part):
        inputs = [array[part] for array in arrays]
        out = op.forward(*inputs, **options)
        state = SimpleNamespace(**options, out=out, **dict(zip("xy", inputs, strict=False)))
        return np.stack([out, *(rule(g[part], state) for rule in op.rules if rule)])

    return np.allclose(
        outputs(slice(None)), np.hstack([outputs(slice(cut)), outputs(slice(cut, None))])
    )


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.is_data_parallel])
@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(1, 40), st.integers(1, 40))
def test_each_flag_is_true(name, seed, left, right):
    assert works_on_slices(OPS[name], seed, left + right, left)


@pytest.mark.parametrize("name", ["cumsum", "softmax", "log_softmax"])
def test_a_wrong_flag_would_be_caught(name):
    assert not works_on_slices(dataclasses.replace(OPS[name], is_data_parallel=True), 0, 9, 4)


def test_node_classes_are_generated_and_the_gradient_node_inherits_the_flag():
    x = Tensor(np.ones(3), requires_grad=True)
    node = x.exp().grad_fn
    assert [kind.__name__ for kind in type(node).__mro__[:3]] == ["ExpBackward", "Exp", "Node"]
    assert node.is_data_parallel and "is_data_parallel" not in vars(type(node))
    assert not x.cumsum(0).grad_fn.is_data_parallel


def test_the_manual_lists_the_table():
    manual = (Path(__file__).parents[2] / "docs/tensor.md").read_text()
    for flag in (True, False):
        names = ", ".join(f"`{name}`" for name, op in OPS.items() if op.is_data_parallel == flag)
        assert f"| {flag} | {names} |" in manual
