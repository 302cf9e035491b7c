"""What to run, and the environment that each rank runs it in."""

import os
import re
import socket
from dataclasses import dataclass

_LOOPBACK = "127.0.0.1"
# What other launchers and cluster operators tell each of several processes or hosts.
_RANKS = (
    "RANK",
    "LOCAL_RANK",
    "NODE_RANK",
    "GROUP_RANK",
    "PET_NODE_RANK",
    "PMIX_RANK",
    "PMI_ID",
    "PALS_RANKID",
)
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "PET_NNODES")


@dataclass(frozen=True)
class Job:
    command: list[str]
    world_size: int
    grace_seconds: float
    keeps_going: bool = False
    stdin_rank: int | None = 0
    respawns: int = 0  # how many replacements may be started, in a job that keeps going


def rank_environments(world_size: int) -> list[dict[str, str]]:
    """The environment of every rank of one new job."""
    # With torchrun's variables, torch would look for an agent that this job does not have.
    common = {
        name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")
    }
    defaults = {
        "PYC10D_JOB_KEY": os.urandom(32).hex(),
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(_free_port()),
        "PYTHONUNBUFFERED": "1",
        **_thread_counts(world_size),
    }
    common |= {name: value for name, value in defaults.items() if not _is_set(name)}
    common["PYC10D_JOB_ID"] = os.urandom(8).hex()
    common["WORLD_SIZE"] = common["LOCAL_WORLD_SIZE"] = str(world_size)
    return [common | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world_size)]


def describe_overruled(world_size: int) -> str | None:
    """A warning, if the environment has given this process a place in some larger job."""
    values = {name: os.environ.get(name, "").strip() for name in (*_RANKS, *_SIZES, "WORLD_SIZE")}
    numbers = {
        name: int(value) for name, value in values.items() if re.fullmatch("[0-9]{1,30}", value)
    }
    if _is_set("SLURM_PTY_PORT"):  # the other tasks of `srun --pty bash` have gone
        numbers.pop("SLURM_STEP_NUM_TASKS", None)
    expected = (
        dict.fromkeys(_RANKS, (0,)) | dict.fromkeys(_SIZES, (0, 1)) | {"WORLD_SIZE": (world_size,)}
    )
    found = [f"{name}={number}" for name, number in numbers.items() if number not in expected[name]]
    if not found:
        return None
    return (
        f"warning: despite {', '.join(found)}, this starts a separate job with "
        f"WORLD_SIZE={world_size}, on this host alone. For one job on several hosts, start the "
        "program itself with mpirun, torchrun or srun."
    )


def _is_set(name: str) -> bool:
    return bool(os.environ.get(name, "").strip())


def _thread_counts(world_size: int) -> dict[str, str]:
    # The libraries' own variables would override the user's OMP_NUM_THREADS.
    if _is_set("OMP_NUM_THREADS"):
        return {}
    share = max(1, len(os.sched_getaffinity(0)) // world_size)
    names = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    return dict.fromkeys(names, str(share))


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        port: int = probe.getsockname()[1]
    return port
