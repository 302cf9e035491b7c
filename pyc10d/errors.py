"""What can go wrong in a job. A bad argument is a plain TypeError or ValueError instead."""

from collections.abc import Iterable


class _Base(RuntimeError):
    """Holds the place of torch's DistError. Python lets nothing replace a built-in base."""


class DistError(_Base):
    """The base of all errors of a job.

    A call on a group raises `MismatchError` if the ranks' calls disagree, `PeerLostError` if a rank
    has died or left, `DistTimeoutError` if one is frozen or late, and `DistBackendError` if one has
    run short of memory, threads or descriptors. The call's outputs are then undefined.

    Attributes:
        ranks: The ranks at fault, numbered as in the default group. Empty if none is known.
        group_survived: False if the group of the call is broken, destroyed or was never made, so
            that only `shrink_group` or a new group can go on. True if its next call can succeed,
            and for the errors of stores and of RPC, which concern no group.
    """

    def __init__(
        self, message: str = "", ranks: Iterable[int] = (), *, group_survived: bool = True
    ) -> None:
        super().__init__(message)
        self.ranks, self.group_survived = list(ranks), group_survived


class MismatchError(DistError):
    """Two ranks made different calls, or were started with settings that disagree."""


class TruncationError(MismatchError):
    """A message was longer than the array of `recv_into`. It is lost, but the group goes on."""


class PeerLostError(DistError):
    """A rank that the call needs has died, exited or given up."""


class DistTimeoutError(DistError, TimeoutError):
    """A rank was frozen, late or cut off for longer than the timeout."""


class AuthenticationError(DistError):
    """The other end does not hold this job's key."""


class DistBackendError(DistError):
    """A process ran short of something, such as memory or descriptors."""


class DistNetworkError(DistError):
    """An address cannot be resolved, reached or listened on."""


class DistStoreError(DistError):
    """A store failed, or a wait for one of its keys timed out."""


class StoreTimeoutError(DistStoreError, DistTimeoutError):
    """A store's key did not come in time, or the store did not answer."""


class QueueEmptyError(DistStoreError):
    """A store's queue had nothing to pop, and the caller chose not to wait."""


def _derive_from(distributed: object) -> None:
    """Makes our errors subclasses of those in `torch.distributed` that have the same names."""
    for ours in (DistError, DistBackendError, DistNetworkError, DistStoreError, QueueEmptyError):
        if (theirs := getattr(distributed, ours.__name__, None)) and not issubclass(ours, theirs):
            ours.__bases__ = (*(base for base in ours.__bases__ if base is not _Base), theirs)
