"""Stream the rows of a JSON Lines, JSON, CSV, TSV or plain text file."""

import codecs
import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from bayes_uq.errors import InputError
from bayes_uq.records.atomic import refuse_special_file
from bayes_uq.records.strict_json import SURROGATE, checked, parse

MAX_ROW_CHARS = 4_000_000
MAX_JSON_BYTES = 32_000_000  # a JSON list is parsed whole
MAX_TITLE_LINES = 20

_JSON, _DELIMITED = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
SUFFIXES = (*_JSON, *_DELIMITED, ".txt")
_NO_DELIMITER = "\0"  # `Lines` lets none through

Located = tuple[str, str | dict[str, Any]]


def read_table(path: str | Path, *, columns: Collection[str]) -> Iterator[Located]:
    """Yield `(where, row)` for each row of a file, in the format that its extension names.

    `where` is the file and line, for messages. A row is a dict, or a string if the file has bare
    strings or lines of text. Blank rows are skipped.

    `columns` are the lower-case names that the caller knows. They locate a table's header, are
    matched in any letter case, and have None for an empty cell. Other columns are left as they
    are. Every cell of a CSV or TSV file is a string.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    with open_text(path) as file:
        if suffix not in SUFFIXES:
            raise InputError(
                f"Cannot tell the format of {path} from its extension. Use one of "
                f"{', '.join(SUFFIXES)}; save a spreadsheet as 'CSV UTF-8'."
            )
        start = file.read(4096).lstrip()
        file.seek(0)
        lines = Lines(file, path, MAX_ROW_CHARS)
        # Windows adds .txt to JSON files, and Excel's "Unicode Text" is a table named .txt.
        is_json = suffix in _JSON or (suffix == ".txt" and re.match(r'(\[\s*)?\{\s*"', start))
        if is_json:
            fix = "Write one object on each line, or one list that holds them all."
            for where, row in _json_list(lines) if start[:1] == "[" else json_lines(lines, fix):
                yield where, respelled(row, columns) if isinstance(row, dict) else row
        elif suffix in _DELIMITED or _known(start.partition("\n")[0].split("\t"), columns):
            yield from _delimited(lines, columns)
        else:
            yield from ((lines.where, line.strip()) for line in lines.rows())


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file as UTF-8, or as UTF-16 if its byte-order mark says so."""
    try:
        refuse_special_file(path)
        with path.open("rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        encoding = "utf-16" if wide else "utf-8-sig"
        # Bad bytes become surrogates, so that `Lines` can say which line they are on.
        with path.open(encoding=encoding, errors="surrogateescape") as text:
            yield text
    except UnicodeDecodeError:
        raise InputError(f"{path} is damaged UTF-16. Save it again as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


class Lines:
    """A file's lines, counted and checked. At most `limit` characters are read for one row."""

    def __init__(self, file: TextIO, path: Path, limit: int) -> None:
        self.file, self.path, self.limit = file, path, limit
        self._count = 0
        self.start_row()

    def start_row(self) -> None:
        """Note that the next line begins a row, which in a CSV file may span several."""
        self.where = f"{self.path}, line {self._count + 1}"
        self._room = self.limit

    def __iter__(self) -> Iterator[str]:
        while line := self.file.readline(self._room + 1):
            self._count += 1
            self._room -= len(line)
            if "\0" in line:
                raise InputError(
                    f"{self.path}, line {self._count} holds a NUL character, so it is damaged or "
                    "not UTF-8. Remove the character, or save the file as UTF-8."
                )
            if not line.isascii() and SURROGATE.search(line):
                raise InputError(
                    f"{self.path}, line {self._count}: the text is not UTF-8, and its encoding "
                    "cannot be known. Save the file as UTF-8 (in Excel, 'CSV UTF-8')."
                )
            if self._room < 0:
                raise InputError(
                    f"{self.where}: the row is longer than the limit of {self.limit:,} "
                    "characters. Shorten it, or look for a quote that is never closed."
                )
            yield line

    def rows(self) -> Iterator[str]:
        """The lines that are not blank, each as a row of its own."""
        for line in self:
            if line.strip():
                yield line
            self.start_row()


def json_lines(lines: Lines, fix: str) -> Iterator[Located]:
    """The object or string on each line. `fix` ends the message about a malformed one."""
    for line in lines.rows():
        yield _json_row(parse(line.rstrip(), lines.where, fix), lines.where)


def _json_list(lines: Lines) -> Iterator[Located]:
    path = lines.path
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(
            f"{path} is a JSON list larger than the limit of {MAX_JSON_BYTES // 10**6} MB. "
            "Convert it to JSON Lines, one object on each line, which may be of any size."
        )
    text = "".join(Lines(lines.file, path, MAX_JSON_BYTES))
    items = parse(text, str(path), "Write one list of objects or strings.")
    for number, item in enumerate(items, 1):
        where, row = _json_row(item, f"{path}, item {number}")
        if len(text) > lines.limit and len(str(row)) > lines.limit:
            raise InputError(
                f"{where}: the row is longer than the limit of {lines.limit:,} characters. "
                "Shorten it."
            )
        yield where, row


def _json_row(value: Any, where: str) -> Located:
    row = checked(value, where)
    if not isinstance(row, str | dict):
        raise InputError(f"{where}: a row must be a JSON object or a string, not {row!r:.60}.")
    return where, row


def _known(cells: list[str], columns: Collection[str]) -> int:
    return sum(cell.strip().lower() in columns for cell in cells)


def respelled(row: Mapping[str, Any], columns: Collection[str]) -> dict[str, Any]:
    """A row whose known names are in lower case."""
    return dict(zip(_names(row, columns), row.values(), strict=True))


def _names(given: Collection[str], columns: Collection[str]) -> list[str]:
    """Respell "Question " as the known "question", unless another name has a claim to it."""
    plain = [str(name).strip().lower() for name in given]
    return [
        new if new != old and new in columns and plain.count(new) == 1 else old
        for old, new in zip(given, plain, strict=True)
    ]


def _find_header(lines: Lines, columns: Collection[str]) -> tuple[str, str] | None:
    """The first line that names a known column, and its delimiter. None for a blank file."""
    delimiters, blank = ",;\t|", True
    for line in itertools.islice(lines.rows(), MAX_TITLE_LINES + 1):
        blank = False
        if hint := re.match(r'"?sep=([^"\n])', line, re.IGNORECASE):
            delimiters = hint[1]
            continue
        splits = {mark: next(csv.reader([line], delimiter=mark)) for mark in delimiters}
        best = max(splits, key=lambda mark: (_known(splits[mark], columns), len(splits[mark])))
        if _known(splits[best], columns):
            # With one column nothing is a delimiter, so an unquoted comma cuts nothing off.
            return line, best if len(splits[best]) > 1 else _NO_DELIMITER
    if blank:
        return None
    raise InputError(
        f"{lines.path} has no header: line 1 (or a line under a title) must name the columns. "
        f"The known names are {', '.join(columns)}."
    )


def _cells(lines: Lines, first: str, delimiter: str) -> Iterator[list[str]]:
    spaced = first.count(f"{delimiter} ") == first.count(delimiter) > 0  # typed as "id, question"
    text = itertools.chain([first], lines)
    try:
        for cells in csv.reader(text, delimiter=delimiter, skipinitialspace=spaced, strict=True):
            if any(cell.strip() for cell in cells):
                yield cells
            lines.start_row()
    except csv.Error:
        raise InputError(
            f"{lines.where}: a cell's opening quote is not closed at the cell's end. Put the whole "
            'cell in quotes and double those inside it: """Hamlet"" is by whom?"'
        ) from None


def _delimited(lines: Lines, columns: Collection[str]) -> Iterator[Located]:
    csv.field_size_limit(max(csv.field_size_limit(), lines.limit))  # `lines` enforces ours
    if (found := _find_header(lines, columns)) is None:
        return
    rows = _cells(lines, *found)
    header = next(rows)
    names = _names([name if name.strip() else "" for name in header], columns)
    plain = (n.strip().lower() if n.strip().lower() in columns else n for n in names if n)
    for name, count in Counter(plain).items():
        if count > 1:
            raise InputError(f"{lines.where}: the column {name!r:.60} appears twice. Rename one.")
    needed = max(number for number, name in enumerate(names, 1) if name)
    for cells in rows:
        if cells == header and needed > 1:  # tables joined end to end
            continue
        if not needed <= len(cells) <= len(names):
            raise InputError(
                f"{lines.where}: the row has {len(cells)} cells and the header {len(names)}. Give "
                f"every column a cell, and put quotes round any cell that holds {found[1]!r}."
            )
        row: dict[str, Any] = {}
        for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
            filled = bool(cell.strip())
            if name or (filled and number == 1):  # pandas and R leave the index unnamed
                row[name] = cell if filled or name not in columns else None
            elif filled:
                raise InputError(
                    f"{lines.where}: column {number} holds {cell!r:.60} but has no name. Name it "
                    f"in the header, or put quotes round any cell that holds {found[1]!r}."
                )
        yield lines.where, row
