"""What all the methods of a communicator build on."""

import functools
import operator
from typing import Any

from pyc10d.group.communicator import Communicator
from pyc10d.group.process_group import ProcessGroup, communicator_of
from pyc10d.MPI import runtime
from pyc10d.MPI.constants import ERR_COMM, ERR_ROOT
from pyc10d.MPI.exceptions import MPIError
from pyc10d.MPI.handles import Handle


def integer(value: Any) -> int:
    """mpi4py takes a float for a rank or a tag, and programs compute them with `/`."""
    return int(value) if isinstance(value, float) else operator.index(value)


class CommBase(Handle):
    """`_target` is a ProcessGroup, or the name of a predefined one that may not exist yet."""

    def _constant_name(self) -> str | None:
        return self._target if isinstance(self._target, str) else super()._constant_name()

    @functools.cached_property
    def _group(self) -> ProcessGroup:
        if self._target is None:
            raise MPIError(ERR_COMM, "the communicator is COMM_NULL, or has been freed")
        if isinstance(self._target, ProcessGroup):
            return self._target
        return runtime.predefined_group(self._target)

    @functools.cached_property
    def _core(self) -> Communicator:
        return communicator_of(self._group)

    @functools.cached_property
    def rank(self) -> int:
        return self._core.rank

    @functools.cached_property
    def size(self) -> int:
        return self._core.size

    def Get_rank(self) -> int:
        return self.rank

    def Get_size(self) -> int:
        return self.size

    def _checked_rank(self, name: str, value: Any, error_class: int) -> int:
        if not 0 <= (rank := integer(value)) < self.size:
            raise MPIError(
                error_class, f"{name} must be a rank from 0 to {self.size - 1}, not {rank}"
            )
        return rank

    def _root(self, root: Any) -> int:
        return self._checked_rank("root", root, ERR_ROOT)
