"""Write a file so that a reader sees the old contents or the new, never a part."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from bayes_uq.errors import InputError, RunError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def refuse_special_file(path: Path) -> None:
    """Refuse what cannot be read twice, replaced or resumed."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a folder, pipe or device. Give the path of a file.")


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write `path` into a message with the fix."""
    try:
        yield
    except FileNotFoundError:
        raise InputError(
            f"Cannot write {path}: the folder {path.parent} does not exist. Create it first."
        ) from None
    except OSError as error:
        problem = f"Cannot write {path}: {error.strerror}."
        if error.errno in _NO_ROOM:
            raise RunError(f"{problem} Free some disk space, then run the same again.") from None
        raise InputError(f"{problem} Check the path and its permissions.") from None


def busy(path: Path) -> InputError:
    """The refusal of an output that another run holds."""
    return InputError(f"Another run is writing {path}. Wait for it, or choose another output.")


@contextmanager
def reserved(folder: Path) -> Iterator[None]:
    """Keep other runs from a folder that may not exist yet. The lock ends with the process."""
    lock = FileLock(folder.with_name(f".{folder.name}.bayes-uq.lock"), blocking=False)
    with explain_write_errors(folder):
        try:
            lock.acquire()
        except Timeout:
            raise busy(folder) from None
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def write_atomically(path: str | Path, data: bytes) -> None:
    """Replace the file at `path` with `data`. On failure, what was there stays."""
    path = Path(path)
    # Not `tempfile`, whose files only their owner may read.
    temporary = path.parent / f".{secrets.token_hex(8)}.tmp"
    with explain_write_errors(path):
        refuse_special_file(path)
        try:
            with temporary.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
