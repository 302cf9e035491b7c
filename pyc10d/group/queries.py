"""What a program can ask about the job."""

from datetime import timedelta

from pyc10d._net import settings
from pyc10d._timeouts import DEFAULT_TIMEOUT_S
from pyc10d.group import world
from pyc10d.group.process_group import ProcessGroup
from pyc10d.reduce_op import ReduceOp
from pyc10d.rendezvous import launcher

default_pg_timeout = timedelta(seconds=DEFAULT_TIMEOUT_S)


class Backend(str):
    """torch's names for backends. Those for CPUs all mean pyc10d."""

    PYC10D, GLOO, MPI, NCCL = "pyc10d", "gloo", "mpi", "nccl"
    UCC, XCCL, FAKE, UNDEFINED = "ucc", "xccl", "fake", "undefined"

    def __new__(cls, name: str) -> "Backend":
        return super().__new__(cls, name.lower())


def is_available() -> bool:
    """Always true; torch's programs ask."""
    return True


def is_backend_available(backend: str) -> bool:
    """Whether `init_process_group` accepts that name."""
    return backend.lower() in world.BACKENDS


def is_gloo_available() -> bool:
    """True, since that name is accepted."""
    return True


def is_mpi_available() -> bool:
    """True, since that name is accepted."""
    return True


def is_nccl_available() -> bool:
    """False: pyc10d is for CPUs."""
    return False


def is_ucc_available() -> bool:
    """False, since that name is not accepted."""
    return False


def is_xccl_available() -> bool:
    """False: pyc10d is for CPUs."""
    return False


def supports_complex(reduceOp: ReduceOp) -> bool:
    """Whether the op reduces complex numbers."""
    return ReduceOp(reduceOp).name not in ("MIN", "MAX", "BAND", "BOR", "BXOR")


def is_torchelastic_launched() -> bool:
    """Whether torchrun started this process."""
    launch = launcher.detect()
    return launch is not None and launch.launcher == "torchrun"


def is_initialized() -> bool:
    """Whether the default group exists."""
    return world.default is not None


def get_rank(group: ProcessGroup | None = None) -> int:
    """This process's rank in the group, or -1 if it is not a member."""
    return -1 if world.is_outside(group) else world.resolve(group).rank()


def get_world_size(group: ProcessGroup | None = None) -> int:
    """The number of ranks in the group, or -1 if this process is not a member."""
    return -1 if world.is_outside(group) else world.resolve(group).size()


def get_backend(group: ProcessGroup | None = None) -> Backend:
    """The name given to `init_process_group`, or "pyc10d"."""
    return Backend(world.world_of(world.resolve(group)).backend)


def get_backend_config(group: ProcessGroup | None = None) -> str:
    """The backend with its device, as in "cpu:pyc10d"."""
    return f"cpu:{get_backend(group)}"


def get_default_backend_for_device(device: object) -> str:
    """The backend for "cpu", which is the only device."""
    if str(device).partition(":")[0] != "cpu":
        raise ValueError(f"pyc10d runs on CPUs and has no backend for the device {device!r}")
    return Backend.PYC10D


def get_pg_count() -> int:
    """The number of live groups that this process is in."""
    return world.group_count()


def get_node_local_rank(fallback_rank: int | None = None) -> int:
    """This process's rank among those of its host: the launcher's word, or else the job's."""
    if (local_rank := settings.number("LOCAL_RANK")) is not None:
        return local_rank
    if (launch := launcher.detect()) and launch.local_rank is not None:
        return launch.local_rank
    if fallback_rank is not None:
        return fallback_rank
    home, rank = world.world_of(world.resolve(None)), get_rank()
    return [home.host_of(other) for other in range(rank)].count(home.host_of(rank))
