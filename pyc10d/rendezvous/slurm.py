"""What srun's variables say about a step."""

import contextlib
import os
import re
import zlib
from pathlib import Path

from pyc10d._net import settings

# From here up, ids mark a batch script or salloc's shell, which srun did not start.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# Below the ports that the kernel hands to outgoing connections.
_FIRST_PORT, _LAST_PORT = 20000, 29399


def _task_command() -> list[bytes] | None:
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
    if (command := _task_command()) is not None:
        return any(word.endswith(b"/slurm_script") for word in command[:3])
    return settings.number("SLURM_NTASKS") not in (None, settings.number("SLURM_STEP_NUM_TASKS"))


def is_terminal_shell() -> bool:
    """`srun --pty bash` gives task 0 a terminal, and the other tasks' shells exit at once."""
    if not settings.text("SLURM_PTY_PORT") or settings.number("SLURM_PROCID"):
        return False
    if (command := _task_command()) is None:
        return True
    # A step that is started from that shell inherits the port, but its tasks have no terminal.
    with contextlib.suppress(OSError):
        stdin = os.readlink(f"/proc/{settings.text('SLURM_TASK_PID')}/fd/0")
        return stdin.startswith("/dev/pts/") and all(word[:1] == b"-" for word in command[1:])
    return True


def is_step() -> bool:
    """Whether srun started this process beside the other tasks that its variables speak of."""
    step = settings.text("SLURM_STEP_ID") or ""
    if not (step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP):
        return False
    return bool(settings.number("SLURM_PROCID")) or not (_is_batch_script() or is_terminal_shell())


def first_node(node_list: str) -> str:
    """Of a list such as `n[01-03,7],m1` or `rack[1-2]-n[3,5]`."""
    name = re.sub(r"\[([0-9]+)[-,0-9]*\]", r"\1", node_list).split(",")[0].strip()
    if not name or re.search(r"[][\s]", name):
        raise ValueError(
            f"cannot read SLURM_STEP_NODELIST={node_list!r}; set MASTER_ADDR to rank 0's host"
        )
    return name


def tasks_on_this_node() -> int | None:
    node = settings.number("SLURM_NODEID") or 0
    counts = settings.text("SLURM_STEP_TASKS_PER_NODE") or ""
    for tasks, repeats in re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", counts):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return None


def master_host() -> str | None:
    nodes = settings.text("SLURM_STEP_NODELIST")
    return nodes and first_node(nodes)


def master_port() -> int:
    """The steps of one job, which may share a node, get ports in a row."""
    first, last = settings.port_range()
    if not first:
        first, last = _FIRST_PORT, _LAST_PORT
    job = zlib.crc32((settings.text("SLURM_JOB_ID") or "").encode())
    return first + (job + (settings.number("SLURM_STEP_ID") or 0)) % (last - first + 1)
