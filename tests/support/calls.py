"""One call of each kind on the default group, for tests that disturb it.

Each function takes a step's number. It returns the call, which allocates nothing before it enters
the library, and the array that then holds the step's number times the number of ranks.
"""

import contextlib
import os
import select

import numpy as np

import pyc10d
from pyc10d import parallel
from pyc10d.tensor import Tensor
from support.jobs import PATIENCE_S

CALLS = {}
ADD = pyc10d.ReduceOp.custom(np.add, data_parallel=True)


def _listed(make):
    def prepare(step, count=4):
        x = np.full(count, float(step))
        return make(x, pyc10d.get_rank(), pyc10d.get_world_size()), x

    CALLS[make.__name__] = prepare


@_listed
def blocking(x, rank, size):
    return lambda: pyc10d.all_reduce(x)


@_listed
def background(x, rank, size):
    return lambda: pyc10d.all_reduce(x, async_op=True).wait()


@_listed
def future(x, rank, size):
    return lambda: pyc10d.all_reduce(x, async_op=True).get_future().wait()


@_listed
def strided(x, rank, size):
    backwards = x[::-1]
    return lambda: pyc10d.all_reduce(backwards)


@_listed
def tensor(x, rank, size):
    wrapped = Tensor(x[::-1])
    return lambda: pyc10d.all_reduce(wrapped, async_op=True).wait()


@_listed
def planned(x, rank, size):
    plan = pyc10d.plan_all_reduce(x)
    return lambda: plan()


@_listed
def custom_op(x, rank, size):
    return lambda: pyc10d.all_reduce(x, ADD)


@_listed
def background_custom_op(x, rank, size):
    return lambda: pyc10d.all_reduce(x, ADD, async_op=True).wait()


@_listed
def coalesced(x, rank, size):
    halves = np.split(x, 2)
    return lambda: pyc10d.all_reduce_coalesced(halves, async_op=True).wait()


@_listed
def gather_coalesced(x, rank, size):
    rows, own = np.zeros((size, x.size)), [x.copy()]
    outputs = [[row] for row in rows]

    def call():
        pyc10d.all_gather_coalesced(outputs, own, async_op=True).wait()
        x[:] = rows.sum(0)

    return call


@_listed
def objects(x, rank, size):
    everyone = [None] * size

    def call():
        pyc10d.all_gather_object(everyone, x)
        x[:] = sum(everyone)

    return call


@_listed
def transfers(x, rank, size):
    own = x * size

    def call():
        sending = pyc10d.isend(own, (rank + 1) % size)
        pyc10d.recv(x, (rank - 1) % size)
        sending.wait()

    return call


@_listed
def batch(x, rank, size):
    both = [
        pyc10d.P2POp(pyc10d.irecv, x, (rank - 1) % size, tag=1),
        pyc10d.P2POp(pyc10d.isend, x * size, (rank + 1) % size, tag=1),
    ]

    def call():
        receiving, sending = pyc10d.batch_isend_irecv(both)
        receiving.wait()
        sending.wait()

    return call


@_listed
def object_transfer(x, rank, size):
    sent, received = [x * size], [x * size]

    def call():
        if rank:
            pyc10d.send_object_list(sent, 0)
        elif size > 1:
            pyc10d.recv_object_list(received, 1)
        x[:] = received[0]

    return call


@_listed
def new_group(x, rank, size):
    return lambda: pyc10d.all_reduce(x, group=pyc10d.new_group())


@_listed
def split_group(x, rank, size):
    everyone = [list(range(size))]
    return lambda: pyc10d.all_reduce(x, group=pyc10d.split_group(None, everyone))


@_listed
def shared_empty(x, rank, size):
    def call():
        pyc10d.shared_empty(8)
        pyc10d.all_reduce(x)

    return call


@_listed
def average(x, rank, size):
    x *= size
    tree = {"x": x}
    return lambda: parallel.average(tree)


@_listed
def data_parallel(x, rank, size):
    weight = Tensor(np.zeros(x.size), requires_grad=True)
    model = parallel.DataParallel([weight])
    loss = (weight * (x * size)).sum()

    def call():
        loss.backward()
        x[:] = weight.grad.numpy()
        model.close()

    return call


class Wire:
    """Lets two ranks wait for each other whatever has become of their groups."""

    def __init__(self, folder, rank):
        paths = [folder / f"to-{each}" for each in (rank, 1 - rank)]
        for path in paths:
            with contextlib.suppress(FileExistsError):
                os.mkfifo(path)
        self._own, self._other = (os.open(path, os.O_RDWR) for path in paths)

    def tell(self, flag=False):
        os.write(self._other, bytes([flag]))

    def hear(self):
        assert select.select([self._own], [], [], PATIENCE_S / 4)[0], "the other rank is stuck"
        return bool(os.read(self._own, 1)[0])

    def any(self, flag=False):
        """A barrier, which says whether either rank's flag is set."""
        self.tell(flag)
        return self.hear() or flag


@contextlib.contextmanager
def short_lived_job(timeout):
    """For a job that may end broken."""
    pyc10d.init_process_group(timeout=timeout)
    try:
        yield
    finally:
        if pyc10d.is_initialized():
            with contextlib.suppress(pyc10d.DistError):
                pyc10d.destroy_process_group()


def is_right_or_loud(call, x, step, allowed=()):
    """True if the call gave the right result. It must not give a wrong one, or time out."""
    expected = step * pyc10d.get_world_size()
    try:
        call()
    except TimeoutError:
        raise
    except (pyc10d.DistError, *allowed):
        return False
    assert (x == expected).all(), f"step {step} gave {x}"
    return True
