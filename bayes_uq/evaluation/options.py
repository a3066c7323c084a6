"""How answers are marked. It imports no array library, so that `--help` can show defaults."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

from bayes_uq.checks import check_choice, check_share
from bayes_uq.errors import InputError

CORRECTNESS = ("auto", "column", "match", "exact", "f1", "nli", "judge")
DEFAULT_F1 = 0.5
DEFAULT_CONFIDENCE = 0.95


@dataclass(frozen=True, kw_only=True)
class Marking:
    """What makes an answer right, and which rows belong together.

    Attributes:
        correctness: "auto" takes a row's `column` if it has one, and otherwise "match". The others
            are "column", "exact", "f1", "nli" and "judge".
        column: The field that says whether the answer is right.
        threshold: The least token F1 that is right, or the least grade in a numeric `column`.
        nli: The hub id or folder of the model for "nli".
        judge: The model for "judge": a hub id, a folder, or anything that `score` takes.
        group: The field whose equal values mark rows that are not independent, or "none". By
            default these are the rows that share a context, or else a question.
    """

    correctness: str = "auto"
    column: str = "correct"
    threshold: float | None = None
    nli: str | None = None
    judge: Any = None
    group: str | None = None

    def __post_init__(self) -> None:
        check_choice("correctness", self.correctness, CORRECTNESS)
        if self.threshold is not None and not isinstance(self.threshold, Real):
            raise InputError(f"threshold must be a number, not {self.threshold!r}.")
        if self.correctness == "f1" and self.threshold is not None:
            check_share("The F1 threshold", self.threshold, whole=True)
        if self.correctness == "judge" and self.judge is None:
            raise InputError("Name the model that judges, with --judge.")
        uses = {
            "column": ("column", "auto"),
            "threshold": ("f1", "column", "auto"),
            "nli": ("nli",),
            "judge": ("judge",),
        }
        for name, methods in uses.items():
            if getattr(self, name) != getattr(Marking, name) and self.correctness not in methods:
                raise InputError(f"--{name} goes with --correctness {methods[0]}.")
