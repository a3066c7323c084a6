"""From a row's evidence to the record that users get."""

import math
from collections.abc import Sequence

from bayes_uq.errors import InputError
from bayes_uq.records.rows import Row
from bayes_uq.scoring.evidence import Evidence
from bayes_uq.scoring.table import Score


def make_record(evidence: Evidence, scores: Sequence[Score]) -> Row:
    """The input row with `answer`, `samples` and `scores`, and `truncated` and `errors` if any."""
    record = {name: value for name, value in evidence.row.items() if name != "errors"}
    errors: dict[str, str] = {}
    if "answer" not in record:
        answer = evidence.found.get("answer")
        record["answer"] = None if answer is None else answer.text
        record.pop("truncated", None)
        if answer is None:
            errors["answer"] = evidence.missing["answer"]
        elif answer.truncated:
            record["truncated"] = True
    record["samples"] = record.get("samples") or evidence.found.get("texts", [])
    record["scores"] = {}
    for score in scores:
        try:
            record["scores"][score.name] = _value(score, evidence)
        except InputError as error:
            record["scores"][score.name], errors[score.name] = None, str(error)
    return record | ({"errors": errors} if errors else {})


def _value(score: Score, evidence: Evidence) -> float:
    value = float(score.compute(*(evidence[need] for need in score.needs)))
    if not math.isfinite(value):
        raise InputError(f"The result is {value}: the model's output is not finite, or too large.")
    return value
