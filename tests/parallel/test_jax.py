"""JAX's pytrees, arrays and transformations. Importing it is slow, so the jobs are few."""

import dataclasses
import importlib.util
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import pyc10d
from pyc10d.parallel import average, broadcast
from support.jobs import PATIENCE_S, pyc10d_run, require, run

pytestmark = pytest.mark.jax


@pytest.fixture(autouse=True)
def needs_jax(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    require(importlib.util.find_spec("jax"), "JAX is not installed")


def check_registered_nodes(jax, rank):
    @jax.tree_util.register_pytree_node_class
    class Named(dict):
        """Only its static part says which child is which."""

        def tree_flatten(self):
            return list(self.values()), tuple(self)

        @classmethod
        def tree_unflatten(cls, names, values):
            return cls(zip(names, values, strict=True))

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        weight: object
        rest: object
        width: int = dataclasses.field(default=3, metadata={"static": True})

    x = jax.numpy.full(3, 2.0 * rank)
    tree = [Layer(x, Named(half=x.astype("bfloat16"), act=jax.nn.relu, none=None))]
    for call, expected in [(average, 1), (lambda tree: broadcast(tree, src=1), 2)]:
        for (got,) in (call(tree), call(tree)):
            assert type(got.rest) is Named and got.rest["act"] is jax.nn.relu
            assert isinstance(got.weight, jax.Array) and repr(got.width) == "3"
            assert got.weight.tolist() == got.rest["half"].tolist() == [expected] * 3
            assert got.rest["half"].dtype == "bfloat16"
    assert tree[0].weight is x and x.tolist() == [2 * rank] * 3
    assert jax.jit(average)(Layer(x, Named(a=x))).rest["a"].tolist() == [1] * 3
    for call in (broadcast, jax.jit(broadcast)):
        assert call(jax.random.key(rank + 5)) == jax.random.key(5)
    for call in (average, jax.jit(average)):
        with pytest.raises(TypeError, match=r"tree\.rest is of int32"):
            call(Layer(x, x.astype(int)))
    with pytest.raises(pyc10d.MismatchError):
        average(Named.fromkeys(["ab", "ba"][rank], x), pyc10d.new_group())


def check_transformations(jax, rank):
    x = jax.numpy.full(3, 2.0 * rank)

    def several(x):
        broadcast(x[:1], src=1)  # unused, but the other rank waits for it
        wide = jax.numpy.tile(x, 50_000)
        first, second = average([wide, np.float32(rank), x.astype("bfloat16")]), broadcast(x + 7)
        return first[0][-1], first[1], first[2][0], second[0], average(x, compression="float16")[0]

    for call in ([several, jax.jit(several)][rank], jax.jit(several)):
        assert list(map(float, call(x))) == [1, 0.5, 1, 7, 1]
    assert jax.jit(lambda x: average([x, rank]))(x)[1] == 0.5
    assert jax.lax.scan(lambda total, y: (average(total + y), None), 0.0, x)[0] == 3

    def loss(x):
        return average(x).sum()

    for call in (jax.grad(loss), jax.grad(jax.jit(loss)), jax.jit(jax.grad(loss))):
        with pytest.raises(TypeError, match=r"average\(jax.grad"):
            call(x)
    assert jax.grad(lambda x: x.sum() * loss(jax.lax.stop_gradient(x)))(x).tolist() == [3] * 3
    with pytest.raises(ValueError, match="vmap"):
        jax.vmap(average)(x)


def check_order_and_errors(jax, rank):
    """A compiled function whose input is not ready returns before it has run."""
    jnp = jax.numpy
    slow = jax.jit(lambda m: jax.lax.fori_loop(0, 30, lambda _, m: jnp.tanh(m @ m), m)[0, :3])
    mean, matrix, ready = jax.jit(average), jnp.ones((300, 300)), jnp.zeros(3, "f4")
    for _ in range(3):
        late = mean(slow(matrix) if rank else ready)
        assert average(rank) == 0.5 and late.tolist() == [0.5] * 3

    group = pyc10d.new_group()
    differing = jax.jit(lambda x: average(x[: rank + 1], group)).lower(ready).compile()
    with pytest.raises(jax.errors.JaxRuntimeError, match="MismatchError"):
        differing(slow(matrix)).block_until_ready()
    assert average(rank) == 0.5 and mean(ready + rank).tolist() == [0.5] * 3

    pyc10d.destroy_process_group()
    pyc10d.init_process_group()
    assert mean(ready + rank).tolist() == [0.5] * 3


def check_plain_collectives(jax, rank):
    for dtype in map(jax.numpy.dtype, ("bfloat16", "float32", "float8_e4m3fn")):
        x, gathered = jax.numpy.full(2, rank + 1, dtype), np.zeros(4, dtype)
        pyc10d.all_gather_into_tensor(gathered, x)
        assert gathered.tolist() == [1, 1, 2, 2]
        with pytest.raises(ValueError, match="read-only"):
            pyc10d.all_gather_into_tensor(jax.numpy.zeros(4, dtype), x)
    total = np.zeros(1, "bfloat16")
    pyc10d.reduce_scatter_tensor(total, jax.numpy.full(2, rank + 1, "bfloat16"))
    assert total.tolist() == [3]
    with pytest.raises(TypeError, match=r"pyc10d\.parallel"):
        jax.jit(lambda x: pyc10d.all_reduce(x))(x)


def test_two_ranks():
    def job(rank, size):
        import jax

        check_registered_nodes(jax, rank)
        check_transformations(jax, rank)
        check_plain_collectives(jax, rank)
        check_order_and_errors(jax, rank)

    run(job, 2)


def test_models_and_states_of_flax_equinox_and_optax():
    for name in ("flax", "equinox", "optax"):
        require(importlib.util.find_spec(name), f"{name} is not installed")

    def job(rank, size):
        import equinox
        import jax
        import optax
        from flax import linen, nnx
        from flax.training.train_state import TrainState

        def trees(seed):
            key, dense = jax.random.key(seed), linen.Dense(2)
            weights = dense.init(key, np.ones(2, "f4"))
            state = TrainState.create(apply_fn=dense.apply, params=weights, tx=optax.adam(0.1))
            layer = nnx.Linear(2, 2, rngs=nnx.Rngs(seed))
            return [weights, equinox.nn.MLP(2, 2, 2, 1, key=key), layer, nnx.state(layer)], state

        def arrays(tree):
            return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree) if not callable(x)])

        both = trees(0), trees(1)
        models, mean = both[rank][0], (arrays(both[0][0]) + arrays(both[1][0])) / 2
        for call in (average, equinox.filter_jit(average)):
            result = call(models)
            assert jax.tree.structure(result) == jax.tree.structure(models)
            np.testing.assert_allclose(arrays(result), mean, atol=1e-6)
        np.testing.assert_array_equal(arrays(broadcast(both[rank], src=1)), arrays(both[1]))

    run(job, 2)


def test_the_example_learns():
    example = Path(__file__).parents[2] / "examples/jax_digits.py"
    command = [*pyc10d_run(2), example]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, done.stderr
    first, second = re.findall(r"test accuracy (\S+)%", done.stdout)
    assert first == second and float(first) >= 95
