"""Write a file so that a reader sees the old contents or the new, never a part."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bayes_uq.errors import InputError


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
        raise InputError(
            f"Cannot write {path}: {error.strerror}. "
            "Check the path, its permissions and the free disk space, then run again."
        ) from None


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
