"""What a record shows at no cost, beside its scores. A calibration weighs these too."""

from collections.abc import Mapping
from typing import Any

from bayes_uq.evaluation.marking import question_of
from bayes_uq.scoring.text import words

PREFIX = "trait:"


def traits(record: Mapping[str, Any]) -> dict[str, float]:
    """The traits that the record has, by name. None of them reads its label or accepted answers."""
    found: dict[str, float] = {}
    probabilities = record.get("probabilities")
    shares = list(probabilities.values()) if isinstance(probabilities, Mapping) else probabilities
    if isinstance(shares, list) and shares and all(isinstance(p, int | float) for p in shares):
        found["top_probability"] = max(shares)
    elif record.get("answer") is not None:
        said = words(str(record["answer"]))

        def share_in(text: str) -> float:
            others = set(words(text))
            return sum(word in others for word in said) / max(len(said), 1)

        found["truncated"] = record.get("truncated") is True
        found["words"] = len(said)
        found["from_question"] = share_in(question_of(record))
        found["from_context"] = share_in(str(record.get("context") or ""))
    return {PREFIX + name: float(value) for name, value in found.items()}
