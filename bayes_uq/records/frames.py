"""The list that a job returns. A notebook shows it as a table, and it converts to a data frame."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from bayes_uq.records.display import cell, html_table
from bayes_uq.records.rows import Row

if TYPE_CHECKING:
    from pandas import DataFrame

_SHOWN_ROWS, _SHOWN_CHARACTERS = 20, 160
_SHOWN_FIELDS = (
    *("row", "question", "prompt", "messages", "text", "label", "answer", "truncated", "correct"),
    *("abstain", "prediction_set", "out_of_distribution", "nearest_label", "suggested_label"),
    *("verdict", "ask", "entities"),
)


class Records(list[Row]):
    """A list of dictionaries, one for each row, that a notebook shows as a table.

    Examples:
        >>> records = Records([{"question": "Who?", "answer": "Ann", "scores": {"degree": 0.5}}])
        >>> records.to_frame().columns.tolist()
        ['question', 'answer', 'degree']
    """

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Records(found) if isinstance(index, slice) else found

    def to_frame(self) -> DataFrame:
        """A pandas data frame, with a column for each score. A null score is NaN.

        If a field has a score's name, all the scores' columns are named `scores.NAME`.
        """
        scores = _names(record.get("scores") or {} for record in self)
        frame = data_frame(self).drop(columns="scores", errors="ignore")
        prefix = "scores." * (not set(frame.columns).isdisjoint(scores))
        values = data_frame(record.get("scores") or {} for record in self)
        values = values.astype({name: float for name in values if values[name].isna().all()})
        frame = frame.join(values.add_prefix(prefix))
        frame.attrs["scores"] = scores  # so that `evaluate` takes no other column for one
        return frame

    def _repr_html_(self) -> str:
        shown, present = self[:_SHOWN_ROWS], _names(self)
        fields = [name for name in _SHOWN_FIELDS if name in present] or present
        scores = _names(record.get("scores") or {} for record in shown)
        rows = (
            [_short(record.get(name)) for name in fields]
            + [cell((record.get("scores") or {}).get(name)) for name in scores]
            for record in shown
        )
        notes = [] if len(shown) == len(self) else [f"{len(shown)} of {len(self):,} rows."]
        if faults := [(n, r["errors"]) for n, r in enumerate(self, 1) if r.get("errors")]:
            number, errors = faults[0]
            notes.append(f"{len(faults):,} of the rows have errors. Row {number}: {errors}")
        return html_table([*fields, *scores], rows, notes if self else ["No rows."])


def data_frame(rows: Iterable[Mapping[str, Any]]) -> DataFrame:
    """Rows as a pandas data frame."""
    import pandas  # here, since it takes half a second

    return pandas.DataFrame(list(rows))


def _names(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    return list({name: None for row in rows for name in row})


def _short(value: Any) -> str:
    """The end of a long text, which is where a prompt has its question."""
    text = cell(value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"…{text[-_SHOWN_CHARACTERS:]}"
