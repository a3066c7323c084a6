"""Paid replies, kept in files that are only appended to, so that processes can share them."""

import hashlib
import json
import warnings
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

FORMAT = 1


def digest(*parts: Any) -> str:
    """A name for JSON values that gives none of them away."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def _signed(entry: bytes) -> bytes:
    """With a checksum before it, since a damaged entry may still be JSON."""
    return b"%08x %s" % (zlib.crc32(entry), entry)


class ReplyStore:
    """Tables of JSON values, each named by a digest. Without a folder it keeps nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._root = folder and folder / f"v{FORMAT}"

    def read(self, name: str) -> dict[Any, Any]:
        """A table's entries, less any that are damaged."""
        entries: dict[Any, Any] = {}
        if self._root is not None:
            with suppress(OSError):
                for line in (self._root / name[:2] / f"{name}.log").read_bytes().splitlines():
                    if line == _signed(entry := line.partition(b" ")[2]):
                        entries.update([json.loads(entry)])
        return entries

    def add(self, name: str, entries: Mapping[Any, Any]) -> None:
        """Keep entries. Trouble with the disk costs a warning, not the run."""
        if self._root is None:
            return
        # The line break comes first, so that a line that a crash cut short spoils no other.
        texts = (json.dumps(pair, separators=(",", ":")).encode() for pair in entries.items())
        lines = b"".join(b"\n" + _signed(text) for text in texts)
        path = self._root / name[:2] / f"{name}.log"
        try:
            self._root.mkdir(0o700, parents=True, exist_ok=True)  # answers may be private
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                file.write(lines)
        except OSError as error:
            problem = f"Replies are not being kept in {self._root.parent}: {error.strerror}."
            warnings.warn(problem, stacklevel=1)
