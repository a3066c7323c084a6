"""What is known about one row's answer. Stages add to it, and scores only read it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from bayes_uq.errors import InputError
from bayes_uq.records.rows import Row

Need = Literal[
    "prompt",  # a Prompt
    "answer",  # the centre's Completion of the answer
    "samples",  # the centre's Completions of the samples
    "texts",  # the samples' texts, known without a model if the row brought them
    "entailment",  # [samples, samples]: the probability that the row's text entails the column's
    "meanings",  # a cluster number for each sample
    "member_answer",  # the members' Completion of the answer, with its decomposition
    "member_samples",  # the members' Completions of the samples that they drew
    "member_meanings",  # a cluster number for each of those
]
FROM_SAMPLES: frozenset[Need] = frozenset({"samples", "texts", "entailment", "meanings"})
FROM_MEMBERS: frozenset[Need] = frozenset({"member_answer", "member_samples", "member_meanings"})
FROM_NLI: frozenset[Need] = frozenset({"entailment", "meanings", "member_meanings"})


@dataclass
class Evidence:
    """A row, what was found for it, and why the rest could not be."""

    row: Row
    found: dict[Need, Any] = field(default_factory=dict)
    missing: dict[Need, str] = field(default_factory=dict)

    def __getitem__(self, need: Need) -> Any:
        """The evidence, or an `InputError` with the reason that it is missing."""
        if need in self.missing:
            raise InputError(self.missing[need])
        return self.found[need]

    @contextmanager
    def gathering(self, *needs: Need) -> Iterator[None]:
        """Turn an `InputError` into the reason that `needs` are missing for this row alone."""
        try:
            yield
        except InputError as error:
            self.missing |= {need: str(error) for need in needs if need not in self.found}

    @property
    def question(self) -> str:
        """What the answers answer, where the row says so."""
        asked = [m["content"] for m in self.row.get("messages", ()) if m["role"] == "user"]
        return (asked[-1] if asked else self.row.get("question", "")).strip()
