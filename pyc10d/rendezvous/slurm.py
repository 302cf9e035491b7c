"""What srun's variables say about a step."""

import re
import zlib

from pyc10d._net import settings

# From here up, ids mark a batch script or salloc's shell, which srun did not start.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# Below the ports that the kernel hands to outgoing connections.
_FIRST_PORT, _LAST_PORT = 20000, 29399


def is_step() -> bool:
    step = settings.text("SLURM_STEP_ID") or ""
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP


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
