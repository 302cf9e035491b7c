"""The ways into a job."""

from typing import Any

from pyc10d._net import settings
from pyc10d.rendezvous import launcher
from pyc10d.rendezvous.choice import open_meeting
from pyc10d.rendezvous.join import Job, join


def connect(
    init_method: object, store: Any, rank: object, size: object, timeout_s: float, transport: object
) -> Job:
    """Checks init_process_group's arguments, and meets the other ranks."""
    if not isinstance(init_method, str | None):
        raise TypeError(f"init_method must be a URL such as 'env://', not {init_method!r}")
    chosen, launch = settings.transport(transport), launcher.resolve(rank, size)
    return join(
        launch.rank, launch.size, chosen, lambda: open_meeting(launch, init_method, timeout_s)
    )
