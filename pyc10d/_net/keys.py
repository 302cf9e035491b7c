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


def _objection(path: Path, descriptor: int, is_chosen: bool) -> str | None:
    """Why others might know or have chosen this key, and the remedy."""
    status = os.fstat(descriptor)
    mode, is_ours = stat.S_IMODE(status.st_mode), status.st_uid == os.geteuid()
    # A container's secret has an owner and a mode that its user cannot change. What keeps it
    # private is that only the container has the mount.
    is_mounted = is_chosen and os.fstatvfs(descriptor).f_flag & os.ST_RDONLY
    if is_mounted and mode & stat.S_IWOTH:
        return f"can be written by anybody (mode {mode:04o}). Mount it with mode 0440."
    is_from_root = is_chosen and status.st_uid == 0 and not is_ours and not mode & 0o027
    if is_mounted or is_from_root or (is_ours and not mode & 0o077):
        return None
    mounting = "In a container, mount it read-only and name it in PYC10D_KEY_FILE."
    if not is_ours:
        return (
            f"belongs to another user (uid {status.st_uid}, mode {mode:04o}). Set PYC10D_KEY_FILE "
            f"to a file of your own, or set PYC10D_JOB_KEY. {mounting}"
        )
    return (
        f"is open to other users (mode {mode:04o}). Run `chmod 600 {path}`, and put a new secret "
        f"in it if somebody may have read it. {mounting}"
    )


def _read(path: Path, is_chosen: bool) -> bytes:
    with path.open("rb") as file:
        objection = _objection(path, file.fileno(), is_chosen)
        secret = file.read().strip()
    if objection is None and not secret:
        objection = "is empty. Put the same long, random secret in it on every host."
    if objection is not None:
        raise AuthenticationError(f"the key file {path} {objection}")
    return hashlib.sha256(secret).digest()


def _read_or_create(path: Path, is_chosen: bool) -> bytes:
    if not path.exists():
        _create(path)
    return _read(path, is_chosen)


def _from_chosen_file(path: Path) -> bytes:
    try:
        return _read_or_create(path, is_chosen=True)
    except OSError as problem:
        if os.path.isdir(path):
            cause = "is a folder. Add the name of the file in it that holds the key."
        elif os.path.exists(path):
            cause = (
                f"cannot be read by this user ({problem.strerror}). Give the user or its group "
                "the right to; in Kubernetes, set the pod's fsGroup."
            )
        else:
            cause = f"cannot be found or made ({problem.strerror}). Check the path."
    raise AuthenticationError(f"PYC10D_KEY_FILE={path} {cause}")


def from_user_file() -> bytes:
    """Made on first use. Without a writable home, it serves the ranks of one host."""
    import tempfile

    if chosen := settings.text("PYC10D_KEY_FILE"):
        return _from_chosen_file(Path(chosen).expanduser())
    in_home = Path(os.path.expanduser("~/.pyc10d/key"))
    in_temporary = Path(tempfile.gettempdir()) / f"pyc10d-{os.geteuid()}.key"
    problems = []
    for path in filter(Path.is_absolute, (in_home, in_temporary)):
        try:
            return _read_or_create(path, is_chosen=False)
        except OSError as problem:
            problems.append(str(problem))
    raise AuthenticationError(f"cannot make a key file ({'; '.join(problems)}). {REMEDY}")
