"""A JSON Lines file of results that an interrupted run can take up again.

The sidecar `<name>.run.json` says which input and settings made the file, and holds a checksum of
each line. So a file that was only cut short resumes, while one that was replaced, sorted or had a
row taken out is refused: counting its lines would skip some rows and repeat others.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from io import FileIO
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import lock_descriptor

from bayes_uq.errors import InputError
from bayes_uq.records.atomic import (
    busy,
    explain_write_errors,
    refuse_special_file,
    write_atomically,
)
from bayes_uq.records.rows import Row, Survey
from bayes_uq.records.tables import Lines, json_lines, open_text

FORMAT = 1
MAX_RECORD_CHARS = 64_000_000

_CHECKSUM_SIZE = 4
_START_AGAIN = "choose another output file, or delete this one to start again"


def _checksum(line: bytes) -> bytes:
    return zlib.crc32(line.rstrip(b"\r\n")).to_bytes(_CHECKSUM_SIZE)


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError, RecursionError:
        return False
    return True


def _sidecar_of(path: Path) -> Path:
    return path.parent / f"{path.name}.run.json"


class Results:
    """An open results file. `done` counts its rows; the next record is for input row `done`."""

    def __init__(
        self, path: Path, file: FileIO, survey: Survey, settings: Mapping[str, Any]
    ) -> None:
        self.done = 0
        self._path, self._file, self._survey = path, file, survey
        self._sidecar = _sidecar_of(path)
        self._settings = json.loads(json.dumps(dict(settings)))  # as they will be read back
        self._checksums = bytearray()
        self._max_rows = 0  # the most rows that the sidecar vouches for

    def complete(self, compute: Callable[[int], Iterable[Row]]) -> Iterator[Row]:
        """All records: those in the file, and then any of `compute(done)`, which are added."""
        yield from islice(read_results(self._path), self.done)
        for record in compute(self.done) if self.done < self._survey.rows else ():
            self.write(record)
            yield record

    def write(self, record: Mapping[str, Any]) -> None:
        """Append the next row's record and hand it to the operating system."""
        if self.done >= self._survey.rows:
            raise InputError(
                f"The input had {self._survey.rows} rows when the run began and now has more. "
                "Leave it unchanged during a run."
            )
        text = json.dumps(dict(record), ensure_ascii=False, allow_nan=False)
        line = f"{text}\n".encode(errors="replace")  # a server may send half of a character
        self._checksums += _checksum(line)
        if self.done >= self._max_rows:
            # Saving at growing intervals keeps the total cost linear in the number of rows.
            self._save(self.done + 1 + self.done // 16)
        with explain_write_errors(self._path):
            while line:
                line = line[self._file.write(line) :]
        self.done += 1

    def _save(self, max_rows: int) -> None:
        run = {
            "format": FORMAT,
            "input": self._survey._asdict(),
            "settings": self._settings,
            "max_rows": max_rows,
            "checksums": self._checksums.hex(),
        }
        write_atomically(self._sidecar, f"{json.dumps(run, indent=1)}\n".encode())
        self._max_rows = max_rows

    def _seal(self) -> None:
        """Record every line so far, and vouch for no others."""
        self._save(len(self._checksums) // _CHECKSUM_SIZE)

    def _load(self) -> tuple[bytes, int]:
        """The sidecar's checksums and row bound, once it is known to describe this run."""
        try:
            run = json.loads(self._sidecar.read_bytes())
            if run["format"] > FORMAT:
                raise InputError(
                    f"{self._path} was written by a newer bayes_uq (format {run['format']}). "
                    f"Upgrade, {_START_AGAIN}."
                )
            source, settings = Survey(**run["input"]), dict(run["settings"])
            checksums, max_rows = bytes.fromhex(run["checksums"]), int(run["max_rows"])
        except InputError:
            raise
        except OSError, ValueError, LookupError, TypeError, RecursionError:
            raise InputError(
                f"{self._path} is not empty, and there is no readable {self._sidecar.name} to "
                "show that bayes_uq wrote it. Choose another output file."
            ) from None
        if source != self._survey:
            raise InputError(
                f"{self._path} holds results for other input ({source.rows} rows, which differ "
                f"from these {self._survey.rows}). Use that input, {_START_AGAIN}."
            )
        changes = [
            f"{name} was {settings.get(name)!r:.200} and is now {self._settings.get(name)!r:.200}"
            for name in settings | self._settings
            if settings.get(name) != self._settings.get(name)
        ]
        if changes:
            raise InputError(
                f"{self._path} was made with other settings: {'; '.join(changes)}. "
                f"Use the earlier settings, {_START_AGAIN}."
            )
        return checksums, min(max_rows, source.rows)

    def _resume(self) -> None:
        """Count the finished rows and drop a torn last line. Nothing changes if a check fails."""
        checksums, max_rows = self._load()
        end = 0
        # Through the locked descriptor, since Windows lets no other read the file.
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            for line in reader:
                at = len(self._checksums)
                expected = checksums[at : at + _CHECKSUM_SIZE]  # none for rows just before a kill
                whole = line.endswith(b"\n")
                if not whole and not _is_json(line):
                    ours = True  # torn, so there is nothing to compare
                else:
                    ours = _checksum(line) == expected if expected else _is_json(line)
                if not (ours and line.startswith(b"{") and self.done < max_rows):
                    raise InputError(
                        f"{self._path}, line {self.done + 1} is not what bayes_uq wrote there: the "
                        f"file was edited or replaced. Restore it, {_START_AGAIN}."
                    )
                if whole:
                    self._checksums += _checksum(line)
                    self.done += 1
                    end += len(line)
        self._file.truncate(end)


@contextmanager
def open_results(
    path: str | Path, *, survey: Survey, settings: Mapping[str, Any]
) -> Iterator[Results]:
    """Start or resume the results file for the surveyed input. Skip `results.done` input rows.

    `settings` holds, as JSON values, everything besides the input that decides the results. A file
    that is not empty is touched only if it was made from the same input and settings.
    """
    path = Path(path)
    with explain_write_errors(path):
        refuse_special_file(path)
        file = FileIO(path, "a+")
    with file:
        results = Results(path, file, survey, settings)
        with explain_write_errors(path):
            # A lock on the file itself needs no lock file, and ends with the process.
            if not lock_descriptor(file.fileno(), blocking=False):
                raise busy(path)
            if path.stat().st_size:
                results._resume()
        results._seal()
        try:
            yield results
        finally:
            with suppress(InputError):  # on a full disk, the last sidecar still serves
                results._seal()


def recorded_settings(path: Path) -> dict[str, Any] | None:
    """The settings that made a results file, if its sidecar is there."""
    if not (sidecar := _sidecar_of(path)).is_file():
        return None
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        run = json.loads(sidecar.read_bytes())
        if run["format"] <= FORMAT:
            return dict(run["settings"])
    raise InputError(f"{sidecar} is damaged, or from a newer bayes_uq. Upgrade, or remove it.")


def read_results(path: str | Path) -> Iterator[Row]:
    """The records of a results file, one at a time. It is JSON Lines whatever its extension."""
    path = Path(path)
    fix = "Give the JSON Lines file that scoring wrote; if that run was cut short, run it again."
    with open_text(path) as file:
        for where, record in json_lines(Lines(file, path, MAX_RECORD_CHARS), fix):
            if not isinstance(record, dict):
                raise InputError(f"{where}: a result must be a JSON object. {fix}")
            yield record
