"""The secret that lets a process into a job."""

import contextlib
import hashlib
import os
import stat
from pathlib import Path

from pyc10d._net import settings
from pyc10d.errors import AuthenticationError

REMEDY = "Set PYC10D_JOB_KEY to the same secret for every rank, or give all hosts one home folder."


def describe_failures(count: int) -> str:
    return f"{count} attempt(s) to join did not have the job's key. {REMEDY}"


def from_variable() -> bytes | None:
    value = settings.text("PYC10D_JOB_KEY")
    return None if value is None else hashlib.sha256(os.fsencode(value)).digest()


def _create(path: Path) -> None:
    import tempfile  # slow to load, and most jobs need no key file

    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(os.urandom(32).hex(), file=draft, flush=True)
        os.fsync(draft.fileno())
        # A link never replaces and is never seen half written, so ranks that race get one key.
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        secret = file.read().strip()
    if status.st_uid != os.geteuid() or stat.S_IMODE(status.st_mode) & 0o077 or not secret:
        raise AuthenticationError(
            f"the key file {path} is empty, or open to other users. Delete it to get a new one, "
            "or set PYC10D_JOB_KEY."
        )
    return hashlib.sha256(secret).digest()


def from_user_file() -> bytes:
    """Made on first use. Without a writable home, it serves the ranks of one host."""
    import tempfile

    in_home = Path(os.path.expanduser("~/.pyc10d/key"))
    in_temporary = Path(tempfile.gettempdir()) / f"pyc10d-{os.geteuid()}.key"
    chosen = settings.text("PYC10D_KEY_FILE")
    usual = filter(Path.is_absolute, (in_home, in_temporary))
    problems = []
    for path in [Path(chosen).expanduser()] if chosen else usual:
        try:
            if not path.exists():
                _create(path)
            return _read(path)
        except OSError as problem:
            problems.append(str(problem))
    raise AuthenticationError(f"cannot make a key file ({'; '.join(problems)}). {REMEDY}")
