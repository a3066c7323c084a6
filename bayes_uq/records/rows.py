"""The rows that get scored: what they may hold, and reading them from a file."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from bayes_uq.errors import InputError
from bayes_uq.records.strict_json import check_unicode, checked, parse
from bayes_uq.records.tables import SUFFIXES, read_table, respelled

Row = dict[str, Any]
Rows = Iterable[str | Mapping[str, Any]] | str | Mapping[str, Any] | Path
# What a row asks for: an answer in words, one of its `choices`, or the `label` of its `text`.
Kind = Literal["answers", "choices", "labels"]

_TRUTH = dict.fromkeys(("true", "yes", "1", "1.0"), True)
_TRUTH |= dict.fromkeys(("false", "no", "0", "0.0"), False)
_MESSAGES = '[{"role": "user", "content": "Who wrote Hamlet?"}]'


class Survey(NamedTuple):
    """How many rows a file has, and the SHA-256 of them once normalised."""

    rows: int
    digest: str


def _wrong(value: Any, where: str, expected: str) -> InputError:
    return InputError(f"{where} is {value!r:.60}. Make it {expected}.")


def _text(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise _wrong(value, where, "text, in quotes")
    check_unicode(value, where)
    return value


def _id(value: Any, where: str) -> str | int:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise _wrong(value, where, "text or a whole number")
    return value


def _correct(value: Any, where: str) -> bool:
    truth = _TRUTH.get(str(value).strip().lower())
    if truth is None:
        raise _wrong(value, where, "true or false (or 1 or 0)")
    return truth


def list_value(value: Any, where: str, example: str) -> list[Any]:
    """A list, given as one or as the JSON text that a CSV cell holds."""
    expected = f"a JSON list such as {example}"
    if isinstance(value, str):
        value = checked(parse(value, where, f"Make it {expected}."), where)
    elif getattr(value, "ndim", 0) == 1:  # as a data frame holds the lists of a Parquet file
        value = value.tolist()
    if not isinstance(value, list | tuple):
        raise _wrong(value, where, expected)
    return list(value)


def _samples(value: Any, where: str) -> list[str]:
    items = list_value(value, where, '["Paris", "Lyon"]')
    return [_text(item, f"{where}, entry {n}") for n, item in enumerate(items, 1)]


def _answers(value: Any, where: str) -> list[str]:
    bare = isinstance(value, str) and not value.lstrip().startswith("[")
    if bare and not value.strip():
        return []
    items = [value] if bare or type(value) in (int, float) else list_value(value, where, '["Au"]')
    return _samples([str(x) if type(x) in (int, float) and x == x else x for x in items], where)


def _answer(value: Any, where: str) -> str:
    return _text(str(value) if type(value) is int else value, where)


def _messages(value: Any, where: str) -> list[dict[str, Any]]:
    messages = list_value(value, where, _MESSAGES)
    if not messages:
        raise _wrong(messages, where, f"a list of at least one message, such as {_MESSAGES}")
    for number, message in enumerate(messages, 1):
        here = f"{where}, entry {number}"
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise _wrong(message, here, "an object with a 'role' and a 'content'")
        for key in ("role", "content"):
            _text(message[key], f"{here}, {key!r}")
    return [dict(message) for message in messages]


def _choices(value: Any, where: str) -> list[str]:
    choices = _answers(list_value(value, where, '["Paris", "Lyon"]'), where)
    if len(choices) < 2 or not all(map(str.strip, choices)):
        raise _wrong(choices, where, "a list of two or more texts, none of them empty")
    return choices


def _whole(value: Any) -> Any:
    """1 for 1.0, which is how a data frame saves a column of whole numbers that had a gap."""
    number = re.fullmatch(r"(-?[0-9]+)\.0+", str(value).strip())
    return value if number is None else number[1] if isinstance(value, str) else int(number[1])


def _index(value: Any, where: str) -> int:
    value = _whole(value)
    if not re.fullmatch("[0-9]{1,9}", str(value).strip()):
        raise _wrong(value, where, "the right choice's place in 'choices', counted from 0")
    return int(value)


def _label(value: Any, where: str) -> str | int:
    value = _whole(value)
    if not isinstance(value, str | int) or not str(value).strip():
        raise _wrong(value, where, "the class's name or whole number")
    return _text(value, where).strip() if isinstance(value, str) else value


_FIELDS: dict[str, Callable[[Any, str], Any]] = {
    "question": _text,
    "context": _text,
    "messages": _messages,
    "prompt": _text,
    "id": _id,
    "answers": _answers,
    "correct": _correct,
    "answer": _answer,
    "samples": _samples,
}
_ASKS = ("question", "messages", "prompt")
COLUMNS: dict[Kind, Mapping[str, Callable[[Any, str], Any]]] = {
    "answers": _FIELDS,
    "choices": _FIELDS | {"choices": _choices, "label": _index},
    "labels": {"text": _text, "label": _label, "id": _id},
}


def check_row(row: str | Mapping[str, Any], where: str, kind: Kind = "answers") -> Row:
    """A validated, normalised copy of `row`; `where` names it in messages.

    A string is a question, or a text to label. Known fields match in any letter case, and are
    dropped if null or NaN (a data frame's empty cell). Other fields are kept as they are. A row
    with only a null question, prompt or messages gets the question "": that is one row's failure
    to report, not a fault of the whole file.

    Examples:
        >>> check_row({"question": "Symbol of gold?", "answers": "Au", "correct": "TRUE"}, "row 1")
        {'question': 'Symbol of gold?', 'answers': ['Au'], 'correct': True}
    """
    fields, main = COLUMNS[kind], "text" if kind == "labels" else "question"
    if isinstance(row, str):
        row = {main: row}
    if not isinstance(row, Mapping):
        raise _wrong(row, where, f"a {main}, or a mapping with a {main!r}")
    row = respelled(row, fields)
    if not any(name in row for name in (["text"] if kind == "labels" else _ASKS)):
        names = "'text'" if kind == "labels" else "'question', 'messages' or 'prompt'"
        raise InputError(
            f"{where} has no {names}; its fields are {list(row)!r:.200}. "
            f"Rename the one that holds the {main}."
        )
    clean = {
        name: fields[name](value, f"{where}: {name!r}") if name in fields else value
        for name, value in row.items()
        if name not in fields
        or not (value is None or (isinstance(value, float) and value != value))
    }
    if kind == "labels":
        return clean | {"text": clean.get("text", "")}
    if kind == "choices":
        if "choices" not in clean:
            raise InputError(f"{where} has no 'choices'. Give every row a list of them.")
        if clean.get("label", 0) >= len(clean["choices"]):
            last = len(clean["choices"]) - 1
            raise _wrong(clean["label"], f"{where}: 'label'", f"a place from 0 to {last}")
    asks = [name for name in _ASKS if name in clean]
    if not asks:
        clean["question"] = ""
    elif "messages" in asks and len(asks) > 1:
        raise InputError(f"{where} has {' and '.join(map(repr, asks))}. Remove or rename one.")
    elif "question" not in asks and clean.get("context"):
        raise InputError(
            f"{where}: the model would not see 'context', which goes with 'question' only. "
            f"Put it into {asks[0]!r}, or rename it."
        )
    return clean


def details_of(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """A record's `score_details`. Another tool's file may hold anything under that name."""
    return details if isinstance(details := record.get("score_details"), Mapping) else {}


def locate(rows: Rows, columns: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Unchecked rows from a file's `Path` or from memory, each with its name for messages."""
    if isinstance(rows, Path):
        return read_table(rows, columns=list(columns))
    if isinstance(rows, str) and rows.lower().endswith(SUFFIXES) and Path(rows).is_file():
        raise InputError(f"A string is a question. To read the file, pass Path({rows!r}).")
    if hasattr(rows, "itertuples"):  # pandas
        rows = _frame_rows(rows)
    elif hasattr(rows, "columns"):  # iterating it would ask its column names
        raise InputError("Pass a pandas data frame, or this one's rows as a list of dictionaries.")
    listed = rows if isinstance(rows, Iterable) and not isinstance(rows, str | Mapping) else [rows]
    return ((f"Row {number}", row) for number, row in enumerate(listed, 1))


def _frame_rows(frame: Any) -> list[Row]:
    """With None for an empty cell. A gap makes pandas hold whole numbers as floats: undo that."""
    gapped = [name for name, column in frame.items() if column.dtype == float and column.hasnans]
    whole = [name for name in gapped if frame[name].dropna().abs().lt(2**53).all()]
    whole = [name for name in whole if frame[name].dropna().mod(1).eq(0).all()]
    cells = frame.astype(dict.fromkeys(whole, "Int64")).astype(object)
    return cells.where(frame.notna(), None).to_dict("records")


def some[T](located: Iterable[T], source: Any) -> list[T]:
    """All that was read from a source, which may not be empty."""
    if not (listed := list(located)):
        raise InputError(f"{source if isinstance(source, Path) else 'The data'} has no rows.")
    return listed


def check_rows(rows: Rows, kind: Kind = "answers") -> list[Row]:
    """All rows, checked before any work is done that a bad one would lose."""
    return [check_row(row, where, kind) for where, row in locate(rows, COLUMNS[kind])]


def read_rows(path: str | Path, kind: Kind = "answers") -> Iterator[Row]:
    """The checked rows of a JSON Lines, JSON, CSV, TSV or plain text file, one at a time."""
    for where, row in read_table(path, columns=COLUMNS[kind]):
        yield check_row(row, where, kind)


def survey(path: str | Path, kind: Kind = "answers") -> Survey:
    """Check a whole file in one pass, so that a fault shows before any model is loaded."""
    count, digest = 0, hashlib.sha256()
    for row in read_rows(path, kind):
        count += 1
        digest.update(json.dumps(row, sort_keys=True).encode())
    if count == 0:
        raise InputError(f"{path} has no rows. Add at least one question.")
    return Survey(count, digest.hexdigest())
