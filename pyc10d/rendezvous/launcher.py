"""What the launcher says about this process: its rank, the job's size, and a name for the job."""

import contextlib
import operator
import os
import re
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pyc10d._native import abort_job_on_failure
from pyc10d._net import settings, wire
from pyc10d._net.stall_log import warn
from pyc10d.rendezvous import mpi

SRUN = "srun"

# From here up, ids mark a batch script or salloc's shell, which srun did not start.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# Below the ports that the kernel hands to outgoing connections.
_FIRST_PORT, _LAST_PORT = 20000, 29399

# These give a rank, under launchers that give no size or that we do not know how to meet under.
_FOREIGN_RANKS = (
    *("PMIX_RANK", "PMI_ID", "PMI_RANK", "PALS_RANKID", "ALPS_APP_PE", "OMPI_COMM_WORLD_RANK"),
    *("MV2_COMM_WORLD_RANK", "FLUX_TASK_RANK", "JSM_NAMESPACE_RANK", "MP_CHILD"),
)
_MAY_BE_A_RANK = re.compile(
    r"(^|_)((WORLD|GLOBAL|LOCAL|NODE|GROUP|TASK|PROC|PROCESS|MPI|MPIRUN|HOROVOD)_?RANK|RANK_?ID|PROCID)$"
)


_TORCH_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class Launch:
    launcher: str
    rank: int
    size: int
    local_rank: int | None = None
    local_size: int | None = None
    job: str | None = None  # equal within the job, and unlike any other on this host
    is_mpi: bool = False

    @property
    def is_on_one_host(self) -> bool:
        return self.local_size is not None and self.local_size >= self.size


def _read(launcher: str, job: str | None, *variables: str, is_mpi: bool = False) -> Launch | None:
    rank, size, *local = map(settings.number, variables)
    if rank is None or size is None:
        return None
    if rank >= size:
        raise ValueError(f"{variables[0]}={rank} must be less than {variables[1]}={size}")
    local_rank, local_size, *_ = *local, None
    return Launch(launcher, rank, size, local_rank, local_size, job, is_mpi)


def _joined(*variables: str) -> str:
    return "/".join(settings.text(variable) or "" for variable in variables)


def _pid_namespace() -> str:
    """Containers that share a network, and so its Unix sockets, may each have the same pids."""
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _hydra_proxy() -> int:
    """The process that started this host's ranks: the nearest ancestor that is not this rank."""
    own = {f"{name}={os.environ[name]}".encode() for name in ("PMI_RANK", "PMI_SIZE")}
    pid = os.getppid()
    with contextlib.suppress(OSError):  # another user's process is no wrapper of this rank
        while own <= set(Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")):
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return pid


def _hydra_job() -> str | None:
    """A name for a job of Hydra, the mpirun of MPICH and Intel MPI.

    PMI could give one, but whoever initialises PMI spoils it for a later MPI_Init. None if the
    proxy is out of sight, as it is for a rank in a container of its own.
    """
    with contextlib.suppress(OSError, ValueError, KeyError):
        if wire.peer_of(int(os.environ["PMI_FD"])) == (0, os.geteuid()):
            return None
    pid = _hydra_proxy()
    return f"pmi/{_pid_namespace()}/{pid}" if pid else None


def end_hydra_job_if_this_rank_fails() -> None:
    """Left alone, Hydra ignores the failure of a rank that has not called MPI_Init."""
    if not {"PMI_FD", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"} <= os.environ.keys():
        return
    with contextlib.suppress(OSError, ValueError):
        descriptor = int(os.environ["PMI_FD"])
        # A child inherits the variable without the descriptor, so the number may mean anything.
        if wire.peer_of(descriptor)[0] == _hydra_proxy():
            abort_job_on_failure(descriptor)


def _slurm_task_command() -> list[bytes] | None:
    """The command that Slurm started, which is this process or an ancestor. None if unknown."""
    pid = settings.text("SLURM_TASK_PID")
    with contextlib.suppress(OSError):
        # In a container, the number may be some other process's.
        if f"SLURM_TASK_PID={pid}".encode() in Path(f"/proc/{pid}/environ").read_bytes().split(
            b"\0"
        ):
            return Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[:-1]
    return None


def _is_batch_script() -> bool:
    """One that was submitted from inside a step inherits the variables of that step."""
    if settings.text("ENVIRONMENT") != "BATCH":  # which the script's own steps inherit too
        return False
    if (command := _slurm_task_command()) is not None:
        return any(word.endswith(b"/slurm_script") for word in command[:3])
    return settings.number("SLURM_NTASKS") not in (None, settings.number("SLURM_STEP_NUM_TASKS"))


def _is_srun_shell() -> bool:
    """`srun --pty bash` gives task 0 a terminal, and the other tasks' shells exit at once."""
    if not settings.text("SLURM_PTY_PORT") or settings.number("SLURM_PROCID"):
        return False
    if (command := _slurm_task_command()) is None:
        return True
    # A step that is started from that shell inherits the port, but its tasks have no terminal.
    with contextlib.suppress(OSError):
        stdin = os.readlink(f"/proc/{settings.text('SLURM_TASK_PID')}/fd/0")
        return stdin.startswith("/dev/pts/") and all(word[:1] == b"-" for word in command[1:])
    return True


def _is_slurm_step() -> bool:
    """Whether srun started this process beside the other tasks that its variables speak of."""
    step = settings.text("SLURM_STEP_ID") or ""
    if not (step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP):
        return False
    return bool(settings.number("SLURM_PROCID")) or not (_is_batch_script() or _is_srun_shell())


def first_slurm_node(node_list: str) -> str:
    """Of a list such as `n[01-03,7],m1` or `rack[1-2]-n[3,5]`."""
    name = re.sub(r"\[([0-9]+)[-,0-9]*\]", r"\1", node_list).split(",")[0].strip()
    if not name or re.search(r"[][\s]", name):
        raise ValueError(
            f"cannot read SLURM_STEP_NODELIST={node_list!r}; set MASTER_ADDR to rank 0's host"
        )
    return name


def _tasks_on_this_host() -> int | None:
    node = settings.number("SLURM_NODEID") or 0
    counts = settings.text("SLURM_STEP_TASKS_PER_NODE") or ""
    for tasks, repeats in re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", counts):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return None


def slurm_master_host() -> str | None:
    nodes = settings.text("SLURM_STEP_NODELIST")
    return nodes and first_slurm_node(nodes)


def derived_port(number: int) -> int:
    """A port on which all that know the number agree."""
    first, last = settings.port_range()
    if not first:
        first, last = _FIRST_PORT, _LAST_PORT
    return first + number % (last - first + 1)


def slurm_master_port() -> int:
    """The steps of one job, which may share a node, get ports in a row."""
    job = zlib.crc32((settings.text("SLURM_JOB_ID") or "").encode())
    return derived_port(job + (settings.number("SLURM_STEP_ID") or 0))


def of_pyc10d_run() -> Launch | None:
    job = settings.text("PYC10D_JOB_ID")
    if job is None or settings.text("TORCHELASTIC_RUN_ID"):  # then that started torchrun
        return None
    return _read("pyc10d run", job, *_TORCH_VARIABLES)


def _torchrun() -> Launch | None:
    if settings.text("TORCHELASTIC_RUN_ID") is None:
        return None
    job = _joined("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT")
    return _read("torchrun", job, *_TORCH_VARIABLES)


def _open_mpi() -> Launch | None:
    # The first two come from mpirun's process id, which repeats in containers that share a
    # network. The address of its server has a TCP port, which cannot.
    servers = sorted(name for name in os.environ if name.startswith("PMIX_SERVER_URI"))
    server = _joined(*servers)
    job = _joined("PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR") + (
        server if "tcp" in server else _pid_namespace()
    )
    names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    return _read("Open MPI", job, *names, is_mpi=True)


def _pmi() -> Launch | None:
    names = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    launch = _read("MPICH or Intel MPI", None, *names, is_mpi=True)
    if launch is None or launch.local_size is None:
        return launch
    return replace(launch, job=_hydra_job())


def of_mpirun() -> Launch | None:
    return _open_mpi() or _pmi()


def _srun() -> Launch | None:
    if not _is_slurm_step():
        return None
    job = _joined("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    launch = _read(SRUN, job, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    return launch and replace(launch, local_size=_tasks_on_this_host())


def _mpirun_or_srun() -> Launch | None:
    launch = of_mpirun()
    if launch is not None and launch.local_size is not None:
        return launch
    # `srun --mpi=pmi2` sets PMI's rank and size as well, and then needs no MPI.
    step = _srun()
    if launch is None or (step and (step.rank, step.size) == (launch.rank, launch.size)):
        return step
    return launch


def _bare_variables() -> Launch | None:
    return _read("environment variables", None, *_TORCH_VARIABLES)


def detect() -> Launch | None:
    """None for a process that nothing has given a rank."""
    launch = of_pyc10d_run() or _torchrun() or _mpirun_or_srun()
    if launch is None or launch.size == 1:
        return _bare_variables() or launch
    for variable, value in (("RANK", launch.rank), ("WORLD_SIZE", launch.size)):
        if settings.number(variable) not in (None, value):
            raise ValueError(
                f"{variable}={settings.text(variable)} contradicts {launch.launcher}, which made "
                f"this process rank {launch.rank} of {launch.size}. Unset {variable}."
            )
    return launch


def argument(name: str, value: Any) -> int | None:
    if value is not None and (isinstance(value, bool) or not hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return None if value is None or value == -1 else operator.index(value)


def _without_launcher(rank: int | None, size: int | None) -> Launch:
    """As in torch, each of the two may come from its own variable."""
    rank = settings.number("RANK") if rank is None else rank
    size = settings.number("WORLD_SIZE") if size is None else size
    if size is None and rank is not None:
        raise ValueError(f"the rank is {rank}, but of how many? Set WORLD_SIZE or pass world_size.")
    if rank is None and size is not None and size > 1:
        raise ValueError(
            f"the world size is {size}, but the rank is unknown. Set RANK or pass rank."
        )
    return Launch("none", rank or 0, 1 if size is None else size)


def _foreign_rank() -> tuple[str, int] | None:
    for variable in _FOREIGN_RANKS:
        is_slurms = variable == "PMIX_RANK" and _joined("PMIX_NAMESPACE").startswith("slurm.")
        if not is_slurms and (value := _joined(variable)).isdecimal():
            return variable, int(value)
    return None


def _of_unknown_launcher(variable: str, rank: int) -> Launch | None:
    """Asks MPI for the size where it can know. Returns None for a rank 0 that may be alone."""
    has_channel = any(name.startswith(("PMIX_SERVER_URI", "PMI_PORT")) for name in os.environ)
    if has_channel and mpi.is_installed():
        name = f"the launcher that set {variable}"
        comm = mpi.world(name, None)
        if comm.Get_rank() == rank and comm.Get_size() > 1:
            return Launch(name, rank, comm.Get_size(), is_mpi=True)
    cause = f"{variable}={rank} comes from a launcher that does not tell pyc10d the world size"
    remedy = (
        f"Set RANK to ${variable}, and WORLD_SIZE, MASTER_ADDR and MASTER_PORT. To run alone, "
        "set RANK=0 and WORLD_SIZE=1."
    )
    if rank > 0:
        raise ValueError(f"{cause}. {remedy}")
    warn(f"{cause}, so this process is rank 0 of 1. {remedy}")
    return None


def _warn_if_not_alone() -> None:
    signs = [
        f"{name}={value}"
        for name, value in os.environ.items()
        if _MAY_BE_A_RANK.search(name) and re.fullmatch(r"\s*0*[1-9][0-9]*\s*", value)
    ]
    if _is_srun_shell() and (tasks := settings.number("SLURM_STEP_NUM_TASKS") or 0) > 1:
        signs.append(f"SLURM_STEP_NUM_TASKS={tasks} in the shell of `srun --pty`")
    if signs:
        warn(
            f"this process is rank 0 of 1, despite {', '.join(signs)}. To join others, start them "
            "with `pyc10d run`, mpirun, torchrun or srun, or set RANK, WORLD_SIZE, MASTER_ADDR "
            "and MASTER_PORT."
        )


def _detect_or_ask() -> Launch | None:
    """For a process whose rank and size the user has not given."""
    launch, foreign = detect(), _foreign_rank()
    # Another launcher may run inside a step, or start its daemons as the tasks of one.
    is_doubtful = launch is None or (
        launch.launcher == SRUN and foreign and (launch.size == 1 or launch.rank != foreign[1])
    )
    if foreign and is_doubtful:
        return _of_unknown_launcher(*foreign)
    if launch is None:
        _warn_if_not_alone()
    return launch


def resolve(rank_argument: object, size_argument: object) -> Launch:
    """Arguments win over the launcher, which still says where the ranks meet."""
    rank, size = argument("rank", rank_argument), argument("world_size", size_argument)
    is_given = (rank, size, settings.text("RANK"), settings.text("WORLD_SIZE")) != (None,) * 4
    launch = (detect() if is_given else _detect_or_ask()) or _without_launcher(rank, size)
    rank = launch.rank if rank is None else rank
    size = launch.size if size is None else size
    if size > settings.MAX_WORLD_SIZE:
        raise ValueError(
            f"the world size {size} is past the limit of {settings.MAX_WORLD_SIZE} ranks; check "
            "WORLD_SIZE, or the argument world_size"
        )
    if not 0 <= rank < size:
        raise ValueError(
            f"the rank must be 0 or more and less than the world size {size}, not {rank}"
        )
    if size > launch.size or (size < launch.size and not launch.is_on_one_host):
        return Launch("none", rank, size)  # these are not the launcher's ranks
    return replace(launch, rank=rank, size=size)
