"""From scored rows to rows that are known to be right or wrong."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bayes_uq.errors import InputError
from bayes_uq.evaluation.options import Marking
from bayes_uq.evaluation.scored import Scored, numbers
from bayes_uq.records.rows import COLUMNS, Row

MIN_GROUPS = 20

_READ = COLUMNS["answers"]
_NO_LABEL = "they have no {} to mark them by"


class Case(NamedTuple):
    """An answer to mark. With no `accepted` answers, the question has none."""

    question: str
    answer: str
    accepted: list[str]


class Marker(NamedTuple):
    """A way of marking. For each case, `run` gives right, wrong, or why it cannot tell."""

    description: str
    run: Callable[[list[Case]], list[bool | str]]


@dataclass(frozen=True)
class Marked:
    """Scored answers that are known to be right or wrong.

    Attributes:
        groups: Numbers from 0. Rows that share one are resampled, and held out, together.
        method: How the answers were marked, in words.
        notes: Which rows were left out, and why.
    """

    records: list[Row]
    scores: Mapping[str, Float[np.ndarray, " rows"]]
    correct: Bool[np.ndarray, " rows"]
    groups: Int[np.ndarray, " rows"]
    method: str
    notes: tuple[str, ...] = ()


def mark(scored: Scored, marking: Marking, marker: Marker | None) -> Marked:
    """Mark each row by its column or else by `marker`, and leave out those that neither can."""
    marks, notes = _from_column(scored, marking), []
    given = sum(isinstance(found, bool) for found in marks)
    cases: dict[int, Case] = {}
    for number, (record, where) in enumerate(zip(scored.records, scored.places, strict=True)):
        if marker is None or isinstance(marks[number], bool):
            continue
        if is_absent(record.get("answers")):
            marks[number] = _NO_LABEL.format("'answers'")
        elif is_absent(record.get("answer")):
            marks[number] = "they have no 'answer'"
        else:
            accepted = _READ["answers"](record["answers"], f"{where}: 'answers'")
            accepted = [text for text in accepted if text.strip()]
            cases[number] = Case(question_of(record), str(record["answer"]), accepted)
    methods = [f"the {marking.column!r} column"] if given else []
    if marker is not None and cases:
        methods.append(marker.description)
        for number, found in zip(cases, marker.run(list(cases.values())), strict=True):
            marks[number] = found
    reasons = Counter(found for found in marks if isinstance(found, str))
    if not (kept := [n for n, found in enumerate(marks) if isinstance(found, bool)]):
        raise InputError(
            f"No row can be marked right or wrong: {' or '.join(reasons)}. Give each a 'correct' "
            "(or name your own with --column), or an 'answer' and its accepted 'answers'. "
            f"{scored.places[0]} has {list(scored.records[0])!r:.200}."
        )
    notes += [f"{n:,} of {len(marks):,} rows are left out: {why}." for why, n in reasons.items()]
    if unanswerable := sum(not case.accepted for case in cases.values()):
        notes.append(
            f"{unanswerable:,} of {len(marks):,} questions have an empty list of answers. There, "
            "only declining to answer is right."
        )
    records = [scored.records[n] for n in kept]
    groups, grouped = _groups(records, marking.group)
    return Marked(
        records,
        {name: values[kept] for name, values in scored.scores.items()},
        np.array([marks[n] for n in kept]),
        groups,
        ", or else ".join(methods),
        (*notes, *grouped),
    )


def is_absent(value: Any) -> bool:
    """Whether a field is null, or the NaN that a data frame has in its place."""
    return value is None or (isinstance(value, float) and value != value)


def question_of(record: Mapping[str, Any]) -> str:
    """What was asked: the question, the prompt, the text to label or the last message."""
    for name in ("question", "prompt", "text", "messages"):
        if not is_absent(asked := record.get(name)):
            last = asked[-1] if isinstance(asked, list) and asked else asked
            return str(last.get("content") if isinstance(last, Mapping) else last)
    return ""


def _from_column(scored: Scored, marking: Marking) -> list[bool | str]:
    name, lacking = marking.column, _NO_LABEL.format(repr(marking.column))
    if marking.correctness not in ("auto", "column"):
        return [lacking] * len(scored.records)
    cells = [record.get(name) for record in scored.records]
    if (name != Marking.column or marking.threshold is not None) and all(map(is_absent, cells)):
        raise InputError(
            f"No row has {name!r}; {scored.places[0]} has {list(scored.records[0])!r:.200}."
        )
    if marking.threshold is not None:
        grades = numbers(name, cells, scored.places).tolist()
        return [lacking if is_absent(grade) else grade >= marking.threshold for grade in grades]
    try:
        return [
            lacking if is_absent(cell) or cell == "" else _READ["correct"](cell, f"{at}: {name!r}")
            for cell, at in zip(cells, scored.places, strict=True)
        ]
    except InputError as error:
        raise InputError(f"{error} If it is a grade, give a --threshold.") from None


def _groups(records: list[Row], field: str | None) -> tuple[np.ndarray, list[str]]:
    """Each row's group, and a note if any rows share one."""
    alone = np.arange(len(records))
    if field == "none":
        return alone, []
    values = [record.get(field or "context") for record in records]
    keys = ["" if is_absent(value) else str(value) for value in values]
    if field is None:
        keys = [key or question_of(record) for key, record in zip(keys, records, strict=True)]
    elif not any(keys):
        raise InputError(f"No row has {field!r} to group by; they have {list(records[0])!r:.200}.")
    seen: dict[str | int, int] = {}
    groups = np.array([seen.setdefault(key or n, len(seen)) for n, key in enumerate(keys)])
    shared = "a context or a question" if field is None else f"their {field!r}"
    if len(seen) == len(records):
        return groups, []
    if field is None and len(seen) < MIN_GROUPS:  # a few fixed documents are the setting itself
        return alone, [
            f"The rows have few contexts or questions ({len(seen)}) and count as independent, so "
            "the results hold for these and may not for others."
        ]
    return groups, [
        f"Rows that share {shared} are not independent, and stay together in {len(seen):,} groups."
    ]
