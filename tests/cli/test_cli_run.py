"""`pyc10d run`, driven as a user would: real ranks, pipes, signals and terminals."""

import contextlib
import fcntl
import json
import os
import re
import select
import signal
import subprocess
import sys
import termios
import textwrap
import time
from pathlib import Path

import pytest

PYC10D = [sys.executable, "-m", "pyc10d"]
# Only ends a test that has hung.
PATIENCE_SECONDS = 60
ENDLESS_GRACE = ["--grace", "3600"]
THREAD_VARIABLES = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"]
PRELUDE = """\
import json, os, signal, subprocess, sys, time
rank = int(os.environ["RANK"])

def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)

def idle():
    while True:
        time.sleep(0.05)

"""


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "gone"


def has_ended(pid):
    return state_of(pid) in ("gone", "Z", "X")


def read_until(descriptor, pattern, count=1):
    data = b""
    while len(re.findall(pattern, data)) < count:
        assert select.select([descriptor], [], [], PATIENCE_SECONDS)[0], data
        chunk = os.read(descriptor, 4096)
        assert chunk, data
        data += chunk
    return data


def read_pids(descriptor, lines):
    """From the lines that ranks print as `pids 1 2`."""
    pattern = rb"pids ([\d ]+)\r?\n"
    found = re.findall(pattern, read_until(descriptor, pattern, lines))
    return [[int(pid) for pid in line.split()] for line in found]


def finish(process, stdin=None):
    stdout, stderr = process.communicate(stdin, timeout=PATIENCE_SECONDS)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ours = ["MASTER_ADDR", "MASTER_PORT", "PYC10D_JOB_KEY", "PYTHONUNBUFFERED"]
    for name in ours + THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def pyc10d():
    """Starts the command, and kills it if the test leaves it running."""
    with contextlib.ExitStack() as cleanup:

        def start(*words, wrapper=(), **options):
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            process = subprocess.Popen([*wrapper, *PYC10D, *words], **pipes | options)
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            return process

        yield start


@pytest.fixture
def job(pyc10d):
    """Starts a job whose ranks run `code`."""

    def start(code, *flags, ranks=2, **options):
        Path("job.py").write_text(PRELUDE + textwrap.dedent(code))
        return pyc10d("run", "-n", str(ranks), *flags, "job.py", **options)

    return start


@pytest.fixture
def terminal():
    """A terminal's far end, and the options that make it a process's controlling terminal."""
    far_end, near_end = os.openpty()
    options = dict.fromkeys(["stdin", "stdout", "stderr"], near_end)
    options["start_new_session"] = True
    options["preexec_fn"] = lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    yield far_end, options
    os.close(near_end)
    os.close(far_end)


class TestCommandLine:
    def test_version(self, pyc10d):
        assert re.fullmatch(rb"pyc10d \d+\.\d+\S*\n", finish(pyc10d("--version")).stdout)

    @pytest.mark.parametrize(
        "target", [["show.py"], ["-m", "show"], ["--", "show.py"], [sys.executable, "show.py"]]
    )
    def test_arguments_reach_the_program_unchanged(self, pyc10d, target):
        Path("show.py").write_text("import sys; print(sys.argv[1:])")
        arguments = ["-n", "7", "--", "--help", "--version", "-m", "two words", ""]
        done = finish(pyc10d("run", "-n", "1", *target, *arguments))
        assert (done.returncode, done.stdout.decode()) == (0, f"[0] {arguments}\n")

    @pytest.mark.parametrize("target", [["sh", "-c", "echo $RANK"], ["./tool"], ["tool"]])
    def test_other_programs(self, pyc10d, target):
        Path("tool").write_text("#!/bin/sh\necho $RANK\n")
        Path("tool").chmod(0o755)
        done = finish(pyc10d("run", "-n", "2", *target))
        assert sorted(done.stdout.splitlines()) == [b"[0] 0", b"[1] 1"]

    @pytest.mark.parametrize(
        ("words", "message"),
        [
            ("", "COMMAND"),
            ("run true", "-n"),
            ("run -n 0 true", "at least 1"),
            ("run -n two true", "at least 1"),
            ("run -n 2 --grace nan true", "number of seconds"),
            ("run -n 2", "nothing to run"),
            ("run -n 2 -m", "nothing to run"),
            ("run -n 2 missing.py", "no script 'missing.py'"),
            ("run -n 2 missing", "no program 'missing'"),
            ("run -n 2 .", "is a directory"),
            ("run -n 2 plain", "chmod +x"),
        ],
    )
    def test_mistakes_are_explained(self, pyc10d, words, message):
        Path("plain").touch()
        done = finish(pyc10d(*words.split()))
        assert done.returncode == 2
        assert message in done.stderr.decode().splitlines()[-1]

    def test_a_program_that_cannot_start(self, pyc10d):
        Path("tool").write_text("echo no first line\n")
        Path("tool").chmod(0o755)
        done = finish(pyc10d("run", "-n", "2", "./tool"))
        assert done.returncode == 126
        assert re.fullmatch(rb"pyc10d run: cannot start ./tool: .*#! line.*\n", done.stderr)

    def test_more_ranks_than_descriptors(self, pyc10d):
        limited = ["sh", "-c", 'ulimit -n 32; exec "$@"', "sh"]
        done = finish(pyc10d("run", "-n", "32", "sleep", "3600", wrapper=limited))
        assert done.returncode == 126
        assert b"ulimit -n" in done.stderr


class TestEnvironment:
    @pytest.fixture
    def environments(self, job):
        def of(ranks, **variables):
            code = "print(json.dumps(dict(os.environ)))"
            done = finish(job(code, ranks=ranks, env=os.environ | variables))
            return [json.loads(line[4:]) for line in sorted(done.stdout.splitlines())]

        return of

    def test_ranks_share_one_fresh_job(self, environments):
        ranks = environments(3, RANK="9", PYC10D_JOB_ID="old", TORCHELASTIC_RUN_ID="old")
        assert [(env.pop("RANK"), env.pop("LOCAL_RANK")) for env in ranks] == [
            (rank, rank) for rank in "012"
        ]
        env = ranks[0]
        assert ranks == [env] * 3
        assert env["WORLD_SIZE"] == env["LOCAL_WORLD_SIZE"] == "3"
        assert env["MASTER_ADDR"] == "127.0.0.1"
        assert 0 < int(env["MASTER_PORT"]) < 65536
        assert len(bytes.fromhex(env["PYC10D_JOB_KEY"])) == 32
        assert "TORCHELASTIC_RUN_ID" not in env
        (other,) = environments(1)
        assert env["PYC10D_JOB_ID"] not in ("old", other["PYC10D_JOB_ID"])
        assert env["PYC10D_JOB_KEY"] != other["PYC10D_JOB_KEY"]

    def test_the_users_settings_stay(self, environments):
        settings = {"PYC10D_JOB_KEY": "k", "MASTER_ADDR": "localhost", "MASTER_PORT": "29501"}
        settings["MKL_NUM_THREADS"] = "7"
        (env,) = environments(1, **settings)
        assert settings.items() <= env.items()

    @pytest.mark.parametrize("ranks", [1, 3])
    def test_ranks_share_the_cpus(self, environments, ranks):
        share = str(max(1, len(os.sched_getaffinity(0)) // ranks))
        for env in environments(ranks, OMP_NUM_THREADS=""):
            assert [env[name] for name in THREAD_VARIABLES] == [share] * 3

    def test_the_cpu_mask_counts(self, job):
        one_cpu = {min(os.sched_getaffinity(0))}
        code = "print(os.environ['OMP_NUM_THREADS'])"
        process = job(code, ranks=1, preexec_fn=lambda: os.sched_setaffinity(0, one_cpu))
        assert finish(process).stdout == b"[0] 1\n"

    def test_nothing_overrides_the_users_omp_num_threads(self, environments):
        (env,) = environments(1, OMP_NUM_THREADS="5")
        assert [env.get(name) for name in THREAD_VARIABLES] == ["5", None, None]


class TestStreams:
    def test_lines_stay_whole_in_order_and_on_their_stream(self, job):
        code = """
            for stream in ("stdout", "stderr"):
                lines = (f"{stream} {rank} {i} {'x' * 50}\\n" for i in range(5000))
                getattr(sys, stream).writelines(lines)
        """
        done = finish(job(code, ranks=3))
        for stream in ("stdout", "stderr"):
            lines = getattr(done, stream).decode().splitlines()
            assert sorted(lines, key=lambda line: line[:3]) == [
                f"[{rank}] {stream} {rank} {i} {'x' * 50}" for rank in range(3) for i in range(5000)
            ]

    @pytest.mark.parametrize(
        ("written", "shown"),
        [
            (b"", b""),
            (b"no newline", b"[0] no newline\n"),
            (b"a\n\nb\r\n", b"[0] a\n[0] \n[0] b\r\n"),
            (b"\xff\xfe\x00\x0c\x85\n", b"[0] \xff\xfe\x00\x0c\x85\n"),
            (b"\r10%\r20%\r30%\n", b"[0] 10%\r[0] 20%\r[0] 30%\n"),
            (b"10%\r20%\r", b"[0] 10%\r[0] 20%\r\n"),
        ],
    )
    @pytest.mark.parametrize("step", [1, 100])
    def test_awkward_output(self, job, written, shown, step):
        code = f"""
            for start in range(0, {len(written)}, {step}):
                os.write(1, {written!r}[start : start + {step}])
                time.sleep(0.002)
        """
        assert finish(job(code, ranks=1)).stdout == shown

    def test_a_very_long_line(self, job):
        done = finish(job("print('x' * 5_000_000)", ranks=1))
        assert done.stdout == b"[0] " + b"x" * 5_000_000 + b"\n"

    def test_an_unfinished_line_shows_and_no_other_rank_joins_it(self, job):
        process = job("""
            if rank == 0:
                print("working...", end="")
                wait_for_file("second")
                print("done")
            else:
                wait_for_file("first")
                print("hello")
        """)
        assert read_until(process.stdout.fileno(), rb"\.\.\.") == b"[0] working..."
        Path("first").touch()
        assert read_until(process.stdout.fileno(), b"hello\n") == b"\n[1] hello\n"
        Path("second").touch()
        assert finish(process).stdout == b"[0] done\n"

    def test_only_rank_0_gets_stdin(self, job):
        done = finish(job("print(repr(sys.stdin.read()))"), b"typed")
        assert sorted(done.stdout.splitlines()) == [b"[0] 'typed'", b"[1] ''"]

    @pytest.mark.parametrize(("choice", "read"), [("1", b"'typed'"), ("None", b"''")])
    def test_stdin_goes_to_the_chosen_rank(self, job, choice, read):
        done = finish(job("print(repr(sys.stdin.read()))", "--stdin", choice), b"typed")
        assert sorted(done.stdout.splitlines()) == [b"[0] ''", b"[1] " + read]

    @pytest.mark.parametrize(("choice", "words"), [("2", b"the last is 1"), ("all", b"or none")])
    def test_stdin_must_name_a_rank(self, job, choice, words):
        done = finish(job("pass", "--stdin", choice))
        assert done.returncode == 2 and words in done.stderr

    def test_pdb_works_on_the_chosen_rank(self, job, terminal):
        far_end, options = terminal
        process = job("rank == 1 and breakpoint()\npass", "--stdin", "1", **options)
        read_until(far_end, rb"\[1\] \(Pdb\) ")
        os.write(far_end, b"p rank + 41\n")
        read_until(far_end, rb"(?s)42.*\(Pdb\) ")
        os.write(far_end, b"continue\n")
        assert finish(process).returncode == 0

    def test_rank_0_can_prompt_on_a_terminal(self, job, terminal):
        far_end, options = terminal
        process = job("rank or print('hello', input('name? '))", **options)
        read_until(far_end, rb"\[0\] name\? ")
        os.write(far_end, b"Ada\n")
        read_until(far_end, b"hello Ada")
        assert finish(process).returncode == 0

    def test_a_closed_pipe_ends_the_job_quietly(self, job):
        process = job("while True: print('pids', os.getpid())")
        [pid], *_ = read_pids(process.stdout.fileno(), 1)
        process.stdout.close()
        assert process.wait(PATIENCE_SECONDS) == 128 + signal.SIGPIPE
        assert process.stderr.read() == b""
        assert has_ended(pid)

    def test_a_full_disk_is_reported(self, job):
        with open("/dev/full", "wb") as full:
            done = finish(job("print('lost'); idle()", stdout=full))
        assert done.returncode == 1
        assert b"cannot write the job's output" in done.stderr

    def test_closed_standard_streams(self, job):
        closed = ["sh", "-c", 'exec "$@" <&- >&-', "sh"]
        done = finish(job("print(sys.stdin.read(), 'unseen')", wrapper=closed))
        assert (done.returncode, done.stderr) == (0, b"")

    def test_a_reader_that_stalls_does_not_hold_up_a_signal(self, job):
        process = job("while True: print('x' * 1000)")
        assert select.select([process.stdout], [], [], PATIENCE_SECONDS)[0]
        process.terminate()
        assert process.wait(PATIENCE_SECONDS) == 128 + signal.SIGTERM


class TestFailure:
    @pytest.mark.parametrize(
        ("action", "status", "words"),
        [
            ("sys.exit(7)", 7, "exited with status 7"),
            ("1 / 0", 1, "exited with status 1"),
            ("signal.raise_signal(signal.SIGKILL)", 137, "was killed by SIGKILL"),
        ],
    )
    def test_a_failing_rank_ends_the_job_with_its_status(self, job, action, status, words):
        done = finish(job(f"{action} if rank == 1 else idle()", *ENDLESS_GRACE, ranks=3))
        assert done.returncode == status
        assert done.stderr.decode().endswith(f"pyc10d run: rank 1 failed first: it {words}\n")

    def test_a_rank_that_finishes_early_is_no_failure(self, job):
        process = job("print('pids', os.getpid()) if rank else wait_for_file('go')")
        [[pid]] = read_pids(process.stdout.fileno(), 1)
        wait_until(lambda: state_of(pid) == "gone")
        Path("go").touch()
        assert finish(process).returncode == 0

    def test_a_rank_that_ignores_sigterm_is_killed(self, job):
        code = """
            if rank == 0:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                open("ready", "w").close()
                idle()
            wait_for_file("ready")
            sys.exit(3)
        """
        done = finish(job(code, "--grace", "0.1"))
        assert done.returncode == 3
        assert b"killing what has not stopped: rank 0\n" in done.stderr

    def test_survivors_report_the_loss(self, job):
        code = """
            import pyc10d
            pyc10d.init_process_group()
            pyc10d.barrier()
            if rank == 1:
                signal.raise_signal(signal.SIGKILL)
            # So that the report does not depend on how busy the machine is.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            pyc10d.barrier()
        """
        done = finish(job(code, *ENDLESS_GRACE))
        assert done.returncode == 137
        assert re.search(rb"\[0\] .*PeerLostError: .*rank 1", done.stderr)

    def test_a_peer_that_exits_sooner_is_not_blamed(self, job):
        code = """
            import numpy, pyc10d
            pyc10d.init_process_group()
            peer = numpy.array([os.getpid()])
            pyc10d.broadcast(peer, 0)
            if rank == 0:
                pyc10d.barrier()
            pyc10d.destroy_process_group()
            while os.path.exists(f"/proc/{peer[0]}"):
                time.sleep(0.001)
            os._exit(7)
        """
        done = finish(job(code))
        assert re.search(rb"\[0\] .*PeerLostError: ", done.stderr)
        assert done.returncode == 7
        assert b"rank 1 failed first" in done.stderr


class TestSignals:
    # The wake-up descriptor gets a byte for each delivery, even those that Python would merge.
    COUNTER = """
        reader, writer = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(writer)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: print("signalled"))
        print("pids", os.getpid())
        wait_for_file("go")
        print("received", list(os.read(reader, 100)))
    """
    IDLER = "print('pids', os.getpid()); idle()"

    @staticmethod
    def check_delivered_once(process, output, number):
        read_until(output, b"signalled", 2)
        Path("go").touch()
        pattern = rb"received \[(.*)\]"
        assert re.findall(pattern, read_until(output, pattern, 2)) == [b"%d" % number] * 2
        assert finish(process).returncode == 0

    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
    def test_each_rank_gets_a_signal_once(self, job, number):
        process = job(
            self.COUNTER,
            *ENDLESS_GRACE,
            process_group=0,
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        )
        read_pids(process.stdout.fileno(), 2)
        os.killpg(process.pid, number)
        self.check_delivered_once(process, process.stdout.fileno(), number)

    def test_each_rank_gets_a_terminals_ctrl_c_once(self, job, terminal):
        far_end, options = terminal
        process = job(self.COUNTER, *ENDLESS_GRACE, **options)
        read_pids(far_end, 2)
        os.write(far_end, b"\x03")
        self.check_delivered_once(process, far_end, signal.SIGINT)

    def test_nohup_is_respected(self, job):
        process = job(self.COUNTER, *ENDLESS_GRACE, wrapper=["nohup"])
        read_pids(process.stdout.fileno(), 2)
        process.send_signal(signal.SIGHUP)
        process.terminate()
        self.check_delivered_once(process, process.stdout.fileno(), signal.SIGTERM)

    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
    def test_the_status_names_the_signal(self, job, number):
        process = job(self.IDLER, *ENDLESS_GRACE)
        read_pids(process.stdout.fileno(), 2)
        process.send_signal(number)
        done = finish(process)
        assert done.returncode == 128 + number
        assert done.stderr.decode().endswith(f"pyc10d run: stopped by {number.name}\n")

    def test_another_ctrl_c_kills(self, job):
        process = job(self.COUNTER, *ENDLESS_GRACE)
        read_pids(process.stdout.fileno(), 2)
        wait_until(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
        done = finish(process)
        assert done.returncode == 128 + signal.SIGINT
        assert b"killing what has not stopped: rank 0, rank 1" in done.stderr

    def test_ctrl_z_suspends_the_ranks_too(self, job):
        process = job(self.IDLER, process_group=0)
        pids = [process.pid, *(pid for [pid] in read_pids(process.stdout.fileno(), 2))]
        process.send_signal(signal.SIGTSTP)
        wait_until(lambda: all(state_of(pid) == "T" for pid in pids))
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: all(state_of(pid) in ("R", "S") for pid in pids))


class TestNothingIsLeft:
    FAMILY = """
        child = subprocess.Popen(["sleep", "600"])
        daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
        print("pids", os.getppid(), os.getpid(), child.pid, daemon.pid)
        wait_for_file("go")
    """

    @pytest.mark.parametrize("ending", ["exit", "launcher", "launcher's group", "supervisor"])
    def test_not_even_a_ranks_daemon(self, job, ending):
        process = job(self.FAMILY, process_group=0)
        first, second = read_pids(process.stdout.fileno(), 2)
        if ending == "exit":
            Path("go").touch()
        else:
            victims = {"launcher": process.pid, "launcher's group": -process.pid}
            os.kill(victims.get(ending, first[0]), signal.SIGKILL)
        assert (finish(process).returncode == 0) == (ending == "exit")
        wait_until(lambda: all(map(has_ended, first + second)))

    def test_ranks_die_when_both_launcher_processes_do(self, job):
        process = job("print('pids', os.getppid(), os.getpid()); idle()")
        (supervisor, first), (_, second) = read_pids(process.stdout.fileno(), 2)
        process.send_signal(signal.SIGSTOP)
        wait_until(lambda: state_of(process.pid) == "T")
        os.kill(supervisor, signal.SIGKILL)
        process.kill()
        wait_until(lambda: has_ended(first) and has_ended(second))
