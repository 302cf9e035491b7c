"""NumPy never cuts a graph in silence, and its writes to a tensor count as changes."""

import contextlib
import copy
import io

import numpy as np
import pytest

from pyc10d.optim import SGD, Adam
from pyc10d.tensor import Tensor, no_grad

VALUES = np.array([[3.0, 1.0], [2.0, 5.0]])
EVERYWHERE = np.ones((2, 2), bool)


def weight():
    return Tensor(VALUES.copy(), requires_grad=True)


def assigned(key, value):
    array = np.zeros((2, 2))
    array[key] = value
    return array


COMPUTING = {
    "scalar": np.sum,
    "norm": np.linalg.norm,
    "array": lambda w: np.cumsum(w, 0),
    "view": np.ravel,
    "tuple": lambda w: np.average(w, returned=True),
    "named tuple": np.linalg.slogdet,
    "list": lambda w: np.split(w, 2),
    "floats among integers": lambda w: np.unique(w, return_counts=True)[0],
    "complex": np.fft.fft,
    "objects": lambda w: np.sum(w, 0, dtype=object),
    "by keyword": lambda w: np.mean(a=w),
    "as an option": lambda w: np.average(VALUES, weights=w),
    "nested": lambda w: np.block([[w, VALUES]]),
    "fill value": lambda w: np.full_like(w, w[0, 0]),
    "fill value of an array": lambda w: np.full_like(VALUES, w[0, 0]),
    "ufunc of a list": lambda w: np.exp([w, w]),
    "ufunc's method": lambda w: np.add.reduce([w, w]),
    "product of a list": lambda w: np.dot([w[0], w[1]], np.asarray(VALUES)),
    "stack": lambda w: np.stack([w, w]),
    "reduction of a list": lambda w: np.mean([w, w]),
    "method of an array": lambda w: np.asarray(VALUES).dot(w),
    "vectorize": np.vectorize(abs),
    "tensor of a list": lambda w: Tensor([w, w]).numpy(),
}


@pytest.mark.parametrize("compute", COMPUTING.values(), ids=COMPUTING)
def test_a_result_that_would_lose_its_gradient_is_refused(compute):
    for tensor in (weight(), weight() * 1):
        with pytest.raises(TypeError, match=r"drop a tensor's gradient.*detach\(\)"):
            compute(tensor)
        assert np.array_equal(compute(tensor.detach()), compute(VALUES))
        with no_grad():
            assert np.array_equal(compute(tensor), compute(VALUES))


def test_the_program_may_ask_for_the_array():
    for w in (weight(), weight() * 1):
        assert np.asarray(w) is w.numpy() and np.shares_memory(np.from_dlpack(w), w.numpy())
        for values in (
            np.array(w),
            np.array([w[0], w[1]]),
            np.asarray(w, np.float32),
            np.dot(np.asarray(w), np.eye(2)),
            np.asarray(w).dot(np.eye(2)),
            assigned(slice(None), w),
            assigned(EVERYWHERE, w.flatten()),
        ):
            assert values.tolist() == VALUES.tolist()
        np.testing.assert_allclose(w, VALUES)


def test_results_without_a_gradient_are_allowed():
    for function in (
        *(np.shape, np.ndim, np.argmax, np.argsort, np.nonzero, np.count_nonzero, np.result_type),
        *(np.array2string, np.zeros_like, np.ones_like, lambda w: np.full_like(w, 7)),
        lambda w: np.allclose(w, VALUES),
        lambda w: np.empty_like(w).shape,
        lambda w: np.ones_like(a=w),
        lambda w: np.argmax(w, 0, out=np.zeros(2, np.intp)),
        lambda w: np.save(io.BytesIO(), w),
    ):
        assert np.array_equal(function(weight()), function(VALUES))


def test_ufuncs_refuse_a_tensor_on_either_side():
    tensor, array = Tensor(VALUES.copy()), VALUES.copy()
    for call in (
        lambda: np.exp(weight()),
        lambda: np.add.reduce(weight()),
        lambda: array.__iadd__(weight()),
        lambda: np.add(array, 1, out=tensor),
        lambda: np.add.at(tensor, 0, 1),
        lambda: array.sum(0, out=tensor[0]),
    ):
        with pytest.raises(TypeError, match="ufunc"):
            call()
    assert tensor.tolist() == array.tolist() == VALUES.tolist()


WRITING = {
    "copyto": np.copyto,
    "put": lambda to, source: np.put(to, range(4), source),
    "put by keyword": lambda to, source: np.put(v=source, ind=range(4), a=to),
    "putmask": lambda to, source: np.putmask(to, EVERYWHERE, source),
    "place": lambda to, source: np.place(to, EVERYWHERE, source),
    "put_along_axis": lambda to, source: np.put_along_axis(to, np.eye(2, dtype=int), source, 0),
    "out": lambda to, source: np.dot(source, source, out=to),
    "out by position": lambda to, source: np.cumsum(source, 0, None, to),
    "out of a list": lambda to, source: np.concatenate([source[:1], source[1:]], out=to),
    "out through a ufunc": lambda to, source: np.clip(source, 2, 3, out=to),
}
IN_PLACE = {
    "fill_diagonal": lambda to, source: np.fill_diagonal(to, source),
    "nan_to_num": lambda to, source: np.nan_to_num(to, copy=False),
    "median": lambda to, source: np.median(to, overwrite_input=True),
}


@pytest.mark.parametrize("write", WRITING.values(), ids=WRITING)
def test_a_write_that_would_lose_a_gradient_is_refused_before_it_happens(write):
    for to in (np.zeros((2, 2)), Tensor(np.zeros((2, 2)))):
        with pytest.raises(TypeError, match="gradient"):
            write(to, weight())
        assert not np.any(to)


@pytest.mark.parametrize("write", (WRITING | IN_PLACE).values(), ids=WRITING | IN_PLACE)
def test_a_write_counts_as_a_change_of_its_destination_only(write):
    expected = np.array([[7, np.inf], [-1, 0]])
    to, source = Tensor(expected.copy()), Tensor(VALUES.copy())
    with np.errstate(invalid="ignore"):
        written, read = (weight() * to).sum(), (weight() * source).sum()
    write(expected, VALUES)
    write(to, source)
    assert to.tolist() == expected.tolist()
    read.backward()
    with pytest.raises(RuntimeError, match="changed in place"):
        written.backward()
    with pytest.raises(RuntimeError, match="no_grad"):
        write(weight(), source)


def test_no_write_gets_past_the_count_through_a_view_or_a_result():
    tensor = Tensor(VALUES.copy())
    assert np.cumsum(VALUES, 0, out=tensor) is tensor
    with pytest.raises(ValueError, match="read-only"):
        np.ravel(tensor)[0] = 1
    loss = (weight() * tensor).sum()
    # Where NumPy does not tell the name of this argument, the write is refused.
    with contextlib.suppress(ValueError), pytest.raises(RuntimeError, match="changed in place"):
        np.dot(VALUES, VALUES, tensor)
        loss.backward()


def step(kind):
    def change(x):
        x.requires_grad_().grad = VALUES
        kind([x]).step()

    return change


def accumulate_into(x):
    other = weight()
    other.grad = x
    other.sum().backward()


@pytest.mark.parametrize(
    "change", [step(SGD), step(Adam), accumulate_into, lambda x: copy.copy(x).zero_()]
)
def test_our_own_writes_count_through_any_alias(change):
    x = Tensor(VALUES.copy())
    loss = (weight() * x).sum()
    change(x)
    assert x.tolist() != VALUES.tolist()
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


def test_a_masked_array_is_refused():
    masked = np.ma.array(VALUES, mask=np.eye(2))
    for call in (
        lambda: Tensor(masked),
        lambda: weight() * masked,
        lambda: masked * weight(),
        lambda: Tensor(VALUES.copy()).copy_(masked),
        lambda: (weight() * 2).backward(masked),
    ):
        with pytest.raises(TypeError, match="mask"):
            call()
