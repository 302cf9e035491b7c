"""The process that the user started: forks the supervisor and passes signals on to it."""

import os
import signal
import sys
import traceback
from typing import NoReturn

from pyc10d._launcher import descendants
from pyc10d._launcher.job import Job, describe_overruled
from pyc10d._launcher.outcome import describe_exit, shell_status
from pyc10d._launcher.output import OWN_LABEL
from pyc10d._launcher.supervisor import STOP_SIGNALS, Supervisor


def launch(job: Job) -> int:
    """Run the job to its end and return its exit status. Takes over this process's signals."""
    _open_missing_streams()
    if (warning := describe_overruled(job.world_size)) and sys.stderr is not None:
        print(OWN_LABEL + warning, file=sys.stderr, flush=True)
    # Such as the tee of `pyc10d run ... > >(tee log)`.
    not_ours = descendants.children()
    descendants.adopt_orphans()

    # Python writes each signal's number to this pipe, and the kernel closes it if we are killed.
    from_front, to_supervisor = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(to_supervisor, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for number in STOP_SIGNALS:
        if not (number == signal.SIGHUP and under_nohup):
            signal.signal(number, lambda *_: None)

    supervisor = os.fork()
    if supervisor == 0:
        _supervise(job, from_front, to_supervisor)
    _pass_on_suspension(to_supervisor)
    code = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
    # While it shuts down, Python would let a late signal replace the job's status.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if code < 0:
        descendants.kill_all(spare=not_ours)
        print(f"{OWN_LABEL}the job's supervisor {describe_exit(code)}", file=sys.stderr)
    return shell_status(code)


def _open_missing_streams() -> None:
    # Otherwise one of our pipes would take the number of a closed standard stream.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _supervise(job: Job, from_front: int, to_supervisor: int) -> NoReturn:
    status = 1
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        os.close(to_supervisor)
        status = Supervisor(job, from_front).run()
    except BaseException:
        traceback.print_exc()
    finally:
        # This is a fork, and must not return into the caller's code.
        os._exit(status)


def _pass_on_suspension(to_supervisor: int) -> None:
    def suspend(*_: object) -> None:
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, suspend)
        os.write(to_supervisor, bytes([signal.SIGCONT]))

    signal.signal(signal.SIGTSTP, suspend)
