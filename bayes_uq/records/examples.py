"""Rows to train on: each must say what is right."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from bayes_uq.errors import InputError
from bayes_uq.records.rows import COLUMNS, Kind, Row, Rows, check_row, locate, some


class Examples(NamedTuple):
    """Checked rows of one kind, with the name of each for messages."""

    kind: Kind
    rows: list[Row]
    places: list[str]

    @property
    def digest(self) -> str:
        """SHA-256 of the fields that training reads."""
        known = [{n: row[n] for n in COLUMNS[self.kind] if n in row} for row in self.rows]
        return hashlib.sha256(json.dumps(known, default=str).encode()).hexdigest()


def read_examples(rows: Rows, kind: Kind | None = None) -> Examples:
    """The examples in a file, or in a list. By default the first row decides their kind.

    Examples:
        >>> read_examples([{"question": "2 + 2?", "choices": ["3", "4"], "answers": "4"}]).rows
        [{'question': '2 + 2?', 'choices': ['3', '4'], 'answers': ['4'], 'label': 1}]
    """
    rows = Path(rows) if isinstance(rows, str) else rows
    located = some(locate(rows, {**COLUMNS["choices"], **COLUMNS["labels"]}), rows)
    kind = kind or _kind(located[0][1])
    checked = [_with_target(check_row(row, where, kind), where, kind) for where, row in located]
    return Examples(kind, checked, [where for where, _ in located])


def right_choice(row: Row) -> int | None:
    """A row's `label`, or else the place of its first accepted answer among its `choices`."""
    places = (row["choices"].index(a) for a in row.get("answers", ()) if a in row["choices"])
    return row.get("label", next(places, None))


def _kind(row: Any) -> Kind:
    given = [n for n, value in row.items() if value is not None] if isinstance(row, Mapping) else []
    if "choices" in given:
        return "choices"
    asks = {"question", "prompt", "messages", "answers"}.intersection(given)
    return "labels" if not asks and {"text", "label"}.intersection(given) else "answers"


def _with_target(row: Row, where: str, kind: Kind) -> Row:
    if kind == "choices":
        if (label := right_choice(row)) is None:
            raise InputError(
                f"{where} does not say which choice is right. Give its place, counted from 0, as "
                "'label', or its text in 'answers'."
            )
        return row | {"label": label}
    if kind == "labels" and "label" not in row:
        raise InputError(f"{where} has no 'label'. Give its class, or remove the row.")
    if kind == "answers" and not "".join(row.get("answers", [])[:1]).strip():
        raise InputError(
            f"{where} has nothing to learn. Give 'answers', of which the first is learned; or "
            "'choices' and a 'label'; or, for a classifier, only 'text' and 'label'."
        )
    return row
