"""Starts the ranks, watches them, and stops the job when one fails or a signal says so."""

import contextlib
import errno
import functools
import math
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable

from pyc10d._launcher import descendants
from pyc10d._launcher.job import Job, rank_environments
from pyc10d._launcher.outcome import Failure, blame, describe_exit, shell_status
from pyc10d._launcher.output import Output
from pyc10d._net import respawn

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# Survivors learn of a death within a second, and their own error says where they were.
_SURVIVOR_SECONDS = 1.0
# Helpers such as multiprocessing's resource tracker tidy up only once their rank has gone.
_HELPER_SECONDS = 1.0
_LAST_OUTPUT_SECONDS = 1.0
# Profilers and CPU limiters stop a process for a moment.
_FROZEN_SECONDS = 1.0
_REPLACEMENT_POLL_SECONDS = 0.25
# Wrappers such as timeout(1) signal both their child and its process group.
_SAME_SIGNAL_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 3600.0
_CANNOT_START_STATUS = 126
_STOPPED = "it is stopped"
_START_REMEDIES = {
    errno.ENOEXEC: "; give it a #! line, or name its interpreter first",
    errno.ENOENT: "; check the interpreter that its #! line names",
    errno.EMFILE: "; start fewer ranks, or raise ulimit -n",
    errno.EAGAIN: "; start fewer ranks, or raise ulimit -u",
}


class _FrontGoneError(Exception):
    """The process that the user started was killed."""


class Supervisor:
    def __init__(
        self, job: Job, from_front: int, report: Callable[[int, int], None] | None = None
    ) -> None:
        """`report` is told each rank's exit code, for a front that explains failures itself."""
        self._job, self._report = job, report
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._has_children = False
        self._failures: list[Failure] = []
        self._finishers: set[int] = set()
        self._environments: list[dict[str, str]] = []
        self._pipes: dict[int, tuple[int, int]] = {}  # by rank; kept open for its replacements
        self._replaced: list[int] = []
        self._poll_time = math.inf
        self._survivor_failed = False
        self._abandoned: set[int] = set()
        self._abandon_time = math.inf
        self._start_error: OSError | None = None
        self._stop_signal: signal.Signals | None = None
        self._stop_signal_time = math.inf
        self._ranks_told_to_stop = False
        self._terminate_time = math.inf
        self._kill_time = math.inf

        wake_reader, self._wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wake_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._selector = selectors.DefaultSelector()
        self._selector.register(from_front, selectors.EVENT_READ)
        self._selector.register(wake_reader, selectors.EVENT_READ)
        self._output = Output(self._wake)

    def run(self) -> int:
        descendants.adopt_orphans()
        with contextlib.suppress(_FrontGoneError):
            try:
                self._start_ranks()
                self._output.start()
                self._serve(lambda: not self._running)
                self._serve(lambda: not self._has_children, _HELPER_SECONDS)
            finally:
                descendants.kill_all()
            is_explained = self._report is not None and self._start_error is None
            self._output.finish(lambda: "" if is_explained else self._verdict()[1])
            # A pager may take as long as it likes, unless the user wants the job gone.
            self._serve(lambda: self._output.finished or self._stop_signal is not None)
            self._serve(lambda: self._output.finished, _LAST_OUTPUT_SECONDS)
        return self._verdict()[0]

    def _start_ranks(self) -> None:
        width = len(str(self._job.world_size - 1))
        try:
            self._environments = rank_environments(self._job.world_size)
            for rank, environment in enumerate(self._environments):
                self._pipes[rank] = self._output.add_rank(f"[{rank:{width}}] ")
                try:
                    self._start_rank(rank, environment)
                finally:
                    for descriptor in () if self._job.respawns else self._pipes.pop(rank):
                        os.close(descriptor)
        except OSError as error:
            self._start_error = error
            self._signal_ranks(signal.SIGKILL)
            self._ranks_told_to_stop = True

    def _start_rank(self, rank: int, environment: dict[str, str]) -> None:
        stdout, stderr = self._pipes[rank]
        self._running[rank] = subprocess.Popen(
            self._job.command,
            env=environment,
            stdin=None if rank == self._job.stdin_rank else subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            process_group=0,
            # For when the front and the supervisor are killed together.
            preexec_fn=functools.partial(descendants.die_with, os.getpid()),
        )

    def _replace(self, rank: int) -> None:
        """Once a rank has finished, or none is left, there is no job for a replacement to join."""
        if not self._job.respawns or self._finishers or not self._running:
            return
        if len(self._replaced) == self._job.respawns:
            self._output.say(f"not replacing rank {rank}: --respawn allows no more")
            return
        self._replaced.append(rank)
        self._output.say(f"replacing rank {rank} ({len(self._replaced)} of {self._job.respawns})")
        environment = self._environments[rank]
        try:
            self._start_rank(rank, environment | {respawn.VARIABLE: environment["PYC10D_JOB_ID"]})
        except OSError as error:
            self._output.say(f"cannot replace rank {rank}: {error.strerror}")

    def _wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_writer, b"\0")

    def _serve(self, done: Callable[[], bool], seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while not done() and (now := time.monotonic()) < deadline:
            next_time = min(
                deadline, self._terminate_time, self._kill_time, self._abandon_time, self._poll_time
            )
            for key, _ in self._selector.select(min(next_time - now, _LONGEST_WAIT_SECONDS)):
                try:
                    numbers = os.read(key.fd, 256)
                except ConnectionResetError:  # it left reports unread
                    numbers = b""
                if not numbers:
                    raise _FrontGoneError
                for number in numbers:
                    self._on_signal(number)
            self._reap()
            self._escalate()
            if self._job.keeps_going:
                self._abandon_stuck_ranks()

    def _on_signal(self, number: int) -> None:
        now = time.monotonic()
        if number in (signal.SIGTSTP, signal.SIGCONT):
            self._signal_ranks(number)
        elif number in STOP_SIGNALS and self._stop_signal is None:
            self._stop_signal, self._stop_signal_time = signal.Signals(number), now
            self._tell_ranks_to_stop(number)
        elif number in STOP_SIGNALS and now > self._stop_signal_time + _SAME_SIGNAL_SECONDS:
            self._kill_time = now

    def _reap(self) -> None:
        rank_of = {process.pid: rank for rank, process in self._running.items()}
        try:
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                rank = rank_of.pop(ended.si_pid, None)
                if rank is None:
                    os.waitpid(ended.si_pid, 0)
                else:
                    self._on_exit(rank, self._running.pop(rank).wait())
            self._has_children = True
        except ChildProcessError:
            self._has_children = False

    def _on_exit(self, rank: int, code: int) -> None:
        if self._report is not None:
            self._report(rank, code)
        if code:
            self._on_failure(Failure(rank, code))
        else:
            self._finishers.add(rank)

    def _on_failure(self, failure: Failure) -> None:
        if self._ranks_told_to_stop:
            self._survivor_failed = True
            return
        self._failures.append(failure)
        if not self._job.keeps_going:
            self._terminate_time = min(self._terminate_time, time.monotonic() + _SURVIVOR_SECONDS)
        elif failure.rank not in self._abandoned:
            self._survivor_failed |= bool(self._finishers)
            left = f"{len(self._running)} of {self._job.world_size} ranks still running"
            self._output.say(f"rank {failure.rank} {describe_exit(failure.code)}; {left}")
            self._replace(failure.rank)

    def _awaits_admission(self, rank: int) -> bool:
        job = self._environments[rank]["PYC10D_JOB_ID"]
        return respawn.waiting_endpoint(job, rank).is_listening()

    def _abandon_stuck_ranks(self) -> None:
        """Those that are stopped, or that wait to be admitted, once nobody else is left."""
        now, left = time.monotonic(), self._running
        reasons: dict[int, str] = {}
        self._poll_time = math.inf
        for rank in sorted(left, key=self._replaced.__contains__):
            if descendants.is_frozen(left[rank].pid):
                reasons[rank] = _STOPPED
            elif rank not in self._replaced:
                break
            else:
                self._poll_time = now + _REPLACEMENT_POLL_SECONDS  # no signal tells of its wait
                if self._awaits_admission(rank):
                    reasons[rank] = "it waits to be admitted"
        # A whole job may be suspended, and go on later.
        has_lost = len(left) < self._job.world_size or set(reasons.values()) != {_STOPPED}
        if not (has_lost and 0 < len(left) == len(reasons)):
            self._abandon_time = math.inf
        elif now < self._abandon_time:
            self._abandon_time = min(self._abandon_time, now + _FROZEN_SECONDS)
        else:
            self._abandon_time = math.inf
            for rank in sorted(left.keys() - self._abandoned):
                self._output.say(f"killing rank {rank}: {reasons[rank]}, and the others have ended")
            self._abandoned.update(left)
            self._signal_ranks(signal.SIGKILL)

    def _escalate(self) -> None:
        now = time.monotonic()
        if not self._ranks_told_to_stop and (now >= self._terminate_time or self._output.error):
            self._tell_ranks_to_stop(signal.SIGTERM)
        if now >= self._kill_time:
            self._kill_time = math.inf
            if self._running:
                ranks = ", ".join(f"rank {rank}" for rank in self._running)
                if self._report is None:
                    self._output.say(f"killing what has not stopped: {ranks}")
                self._signal_ranks(signal.SIGKILL)

    def _tell_ranks_to_stop(self, number: int) -> None:
        self._ranks_told_to_stop = True
        self._terminate_time = math.inf
        self._kill_time = min(self._kill_time, time.monotonic() + self._job.grace_seconds)
        self._signal_ranks(number)
        # A suspended process acts on no signal until it continues.
        self._signal_ranks(signal.SIGCONT)

    def _signal_ranks(self, number: int) -> None:
        # The whole group, as a terminal would: the rank may be a shell around the real program.
        for process in self._running.values():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)

    def _verdict(self) -> tuple[int, str]:
        """The job's exit status, and what to say about it."""
        if error := self._start_error:
            remedy = _START_REMEDIES.get(error.errno or 0, "")
            program = self._job.command[0]
            return _CANNOT_START_STATUS, f"cannot start {program}: {error.strerror}{remedy}"
        has_survived = self._job.keeps_going and self._finishers and not self._survivor_failed
        if self._failures and not has_survived:
            return blame(self._failures, self._output.stderr_tails())
        if self._stop_signal and self._survivor_failed:
            return shell_status(-self._stop_signal), f"stopped by {self._stop_signal.name}"
        if isinstance(self._output.error, BrokenPipeError):
            return shell_status(-signal.SIGPIPE), ""
        if self._output.error:
            return 1, f"cannot write the job's output: {self._output.error.strerror}"
        failed = dict.fromkeys(failure.rank for failure in self._failures)
        lost = ", ".join(f"rank {rank}" for rank in failed if rank not in self._finishers)
        return 0, lost and f"the job finished without {lost}"
