"""Reading scored answers: this library's records, or a table with a column for each score."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from bayes_uq.errors import InputError
from bayes_uq.records.results import MAX_RECORD_CHARS, recorded_settings
from bayes_uq.records.rows import COLUMNS, Row, locate, some
from bayes_uq.records.strict_json import check_unicode, checked, parse
from bayes_uq.records.tables import Lines, open_text

Source = str | Path | Iterable[Mapping[str, Any]]
Names = str | Sequence[str]

_FIELDS = (*COLUMNS["choices"], "text", "scores", "truncated", "abstain", "errors")
_TABLES = (".csv", ".tsv", ".txt", ".json")
_COUNTERS = re.compile(r"|index|idx|row|unnamed: \d+|.*[_ ]id")
_MISSING = frozenset(["", "-", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"])
# A number with a decimal point, and one with a decimal comma; each may group its thousands.
_NUMBER = {
    mark: re.compile(
        rf"[-+]?([1-9]\d?\d?([{group} '’\xa0\u202f]\d{{3}})+|\d*)([{mark}]\d*)?(e[-+]?\d+)?"
        r"|[-+]?inf(inity)?"
    )
    for mark, group in (".,", ",.")
}


class Scored(NamedTuple):
    """Rows, the name of each for messages, and each score's column, with NaN where missing.

    Attributes:
        settings: The model and settings that `score --out` recorded beside the file, if it did.
    """

    records: list[Row]
    places: list[str]
    scores: dict[str, Float[np.ndarray, " rows"]]
    settings: dict[str, Any] | None


def read_scored(source: Source, scores: Names | None = None, fields: Iterable[str] = ()) -> Scored:
    """The rows of a file or list, with the named scores or all of them.

    Scores are those under `scores`, or the columns `scores.NAME`, or else every numeric column but
    the known fields, the caller's `fields` and row numbers.
    """
    source = Path(source) if isinstance(source, str) else source
    settings = recorded_settings(source) if isinstance(source, Path) else None
    known = {*_FIELDS, *(name.strip().lower() for name in fields)}
    located = some(_locate(source, known, ours=settings is not None), source)
    places, records = [where for where, _ in located], _records(located, [*_FIELDS, *fields])
    cells, declared = _score_cells(records, places, known)
    names = [name for name in cells if declared or _is_numeric(cells[name])]
    if scores is not None:
        names = choose(scores, cells)
    elif ours := getattr(source, "attrs", {}).get("scores"):  # from `Records.to_frame`
        names = [name for name in ours if name in cells] or names
    check_unicode(" ".join(names), f"{places[0]}, or a later row's score")
    if not names:
        raise InputError(
            f"{places[0]} has no scores; its fields are {list(records[0])!r:.200}. Give the output "
            "of `bayes-uq score`, or a table with a column of numbers for each score."
        )
    commas = any(isinstance(c, str) and "," in c for name in names for c in cells[name][:100])
    columns = {name: numbers(name, cells[name], places, commas=commas) for name in names}
    return Scored(records, places, columns, settings)


def listed(names: Names) -> list[str]:
    """The names in a list or between commas."""
    return [*filter(None, map(str.strip, names.split(",") if isinstance(names, str) else names))]


def choose(names: Names, present: Collection[str]) -> list[str]:
    """The names, each of which must be present."""
    for name in (chosen := listed(names)):
        if name not in present:
            close = get_close_matches(name, present, n=1)
            hint = f"Did you mean {close[0]!r}? " if close else ""
            raise InputError(f"There is no score {name!r}. {hint}Found: {list(present)!r:.1000}.")
    return chosen


def _locate(source: Any, known: Collection[str], *, ours: bool) -> Iterator[tuple[str, Any]]:
    if not isinstance(source, Path) or (source.suffix.lower() in _TABLES and not ours):
        yield from locate(source, sorted(known))
        return
    fix = "Give JSON Lines with an object on each line, or a .json, .csv or .tsv file."
    with open_text(source) as file:  # `score --out` writes JSON Lines under any name
        lines = Lines(file, source, MAX_RECORD_CHARS)
        for line in lines.rows():
            try:  # several times faster than `parse`, and it takes the NaN that other tools write
                row = json.loads(line)
            except ValueError, RecursionError:
                row = parse(line.rstrip(), lines.where, fix)  # which says what is wrong
            yield lines.where, row


def _records(located: list[tuple[str, Any]], known: list[str]) -> list[Row]:
    """The rows, with the known fields spelled as they are known, whatever their letter case."""
    for where, row in located:
        if not isinstance(row, Mapping):
            raise InputError(f"{where} is {row!r:.60}, not a scored row. Run `bayes-uq score`.")
    spelling = {name.strip().lower(): name for name in known}
    keys = {key for _, row in located for key in row}
    names = {key: spelling.get(str(key).strip().lower(), str(key)) for key in keys}
    names = {key: str(key) if name in keys else name for key, name in names.items()}
    return [dict(zip(map(names.__getitem__, row), row.values(), strict=True)) for _, row in located]


def _score_cells(
    records: list[Row], places: list[str], known: Collection[str]
) -> tuple[dict[str, list[Any]], bool]:
    """The cells of each column that may be a score, and whether the file says that they are."""
    nested = [_nested(row.get("scores"), where) for row, where in zip(records, places, strict=True)]
    rows = nested if any(nested) else records
    keys = list({key: None for row in rows for key in row})
    prefixed = [key for key in keys if str(key).startswith("scores.")]
    declared = rows is nested or bool(prefixed)
    if not declared:
        plain = ((key, key.strip().lower()) for key in keys)
        keys = [key for key, name in plain if name not in known and not _COUNTERS.fullmatch(name)]
    return {
        str(key).strip().removeprefix("scores."): [row.get(key) for row in rows]
        for key in prefixed or keys
    }, declared


def _nested(scores: Any, where: str) -> Mapping[str, Any]:
    if scores is None or isinstance(scores, dict):
        return scores or {}
    fix = 'Make it a JSON object such as {"entropy": 0.4}.'
    if isinstance(scores, str):
        scores = checked(parse(scores, f"{where}: 'scores'", fix), where)
    if not isinstance(scores, Mapping):
        raise InputError(f"{where}: 'scores' is {scores!r:.60}. {fix}")
    return scores


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _MISSING)


def _is_numeric(cells: list[Any]) -> bool:
    """Whether most of a column's first cells are numbers. The rest must then be so too."""
    first = list(islice(filterfalse(_is_blank, cells), 100))
    read = (any(_number(c, m) is not None for m in _NUMBER) for c in first if type(c) is not bool)
    return sum(read) > len(first) / 2


def numbers(
    name: str, cells: list[Any], places: list[str], *, commas: bool = False
) -> Float[np.ndarray, " rows"]:
    """A column's cells as numbers, with NaN for the blank ones. Decimal commas are understood.

    Where the file has numbers with `commas`, a point may group thousands.
    """
    with suppress(ValueError, TypeError, OverflowError):
        if not commas and (column := np.array(cells, float)).ndim == 1:
            return column
    if not commas and any(isinstance(cell, str) and _is_blank(cell) for cell in cells):
        return numbers(name, [None if _is_blank(cell) else cell for cell in cells], places)
    readings = [[_number(cell, mark) for cell in cells] for mark in _NUMBER]
    best, other = sorted(readings, key=lambda reading: reading.count(None))
    if None in best:
        row = best.index(None)
        raise InputError(
            f"{places[row]}: {name!r:.60} is {cells[row]!r:.60}. Make it a number, written like "
            "the others, or leave it empty."
        )
    if None not in other:
        for where, cell, one, two in zip(places, cells, best, other, strict=True):
            if one != two and one == one:
                raise InputError(
                    f"{where}: {name!r:.60} is {cell!r}, which could be {one:g} or {two:g}. "
                    "Write decimal points, and do not group thousands."
                )
    return np.array(best, float)


def _number(cell: Any, mark: str) -> float | None:
    """A cell's value if `mark` is the decimal mark: NaN if it is blank, None if no number."""
    if _is_blank(cell):
        return np.nan
    with suppress(ValueError, TypeError, OverflowError):
        if not isinstance(cell, str):
            return float(cell)
        text = cell.strip().lower().replace("−", "-")
        digits = text.removesuffix("%").strip()
        if _NUMBER[mark].fullmatch(digits):
            plain = re.sub(rf"[^-+\w{mark}]", "", digits).replace(",", ".")
            return float(plain) / (100 if text.endswith("%") else 1)
    return None
