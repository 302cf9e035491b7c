"""Runs the ranks of a job on this host.

    front              the process that the user started; passes signals on
      supervisor       in a session of its own; starts, watches and stops the ranks
        rank 0, 1 ...  each in a process group of its own

The terminal's signals reach only the front, so each rank gets them once. There are two processes
because one that is killed cannot clean up: whichever survives ends the job. Under `spawn`, its
caller is the front, and starts the supervisor through `embedded`.
"""

from pyc10d._launcher.front import launch
from pyc10d._launcher.job import Job

__all__ = ["Job", "launch"]
