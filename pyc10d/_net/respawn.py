"""How the replacements of `pyc10d run --respawn`, the job and the launcher find each other.

The launcher knows no join address, so the Unix sockets are named by its job id and its ranks.
"""

from pyc10d._net.endpoints import UnixEndpoint

# Tells a process that it is a replacement. Its value is the job's id, so no other job heeds it.
VARIABLE = "PYC10D_REPLACEMENT_IN"


def member_endpoint(job: str, rank: int) -> UnixEndpoint:
    """A second name of the member's listener for newcomers."""
    return UnixEndpoint(f"{job}/join/{rank}")


def waiting_endpoint(job: str, rank: int) -> UnixEndpoint:
    """A replacement listens here while it waits for an invitation."""
    return UnixEndpoint(f"{job}/waiting/{rank}")
