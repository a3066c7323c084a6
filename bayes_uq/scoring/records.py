"""From a row's evidence to the record that users get."""

import math
from collections.abc import Sequence
from typing import Any

from bayes_uq.records.rows import Row
from bayes_uq.scoring.evidence import Evidence
from bayes_uq.scoring.settings import STATE


def make_record(evidence: Evidence, scores: Sequence[str]) -> Row:
    """The input row with `answer`, `samples` and `scores`, and what else docs/files.md lists."""
    stale = ["errors", "score_details", *["abstain"] * ("scores" in evidence.row)]
    record = {name: value for name, value in evidence.row.items() if name not in stale}
    found, wanted = evidence.found, ["answer", *scores]
    if "answer" not in record:
        record.pop("truncated", None)
        record["answer"] = found.get("answer")
        if evidence.truncated:
            record["truncated"] = True
    record["samples"] = record.get("samples") or found.get("samples", [])
    record["scores"] = {name: found.get(name) for name in scores if name != STATE}
    errors = {name: evidence.missing[name] for name in wanted if name not in found}
    optional = {"errors": errors, "score_details": _details(evidence, record["answer"] or "")}
    return record | {name: value for name, value in optional.items() if value}


def _details(evidence: Evidence, answer: str) -> dict[str, Any]:
    found, details = evidence.found, {}
    if "meanings" in found:
        details["meanings"] = found["meanings"].tolist()
    if "log_probs" in found and found["completion"].pieces:
        tokens = zip(found["completion"].pieces, found["log_probs"].tolist(), strict=True)
        details["tokens"] = [[piece, _finite(log_prob)] for piece, log_prob in tokens]
    if STATE in found:
        details[STATE] = [float(f"{value:.4g}") for value in found[STATE].tolist()]
    if doubts := found.get("claim_doubts") or found.get("judged_claim_doubts"):
        shift = len(answer) - len(answer.lstrip())  # a row's own answer is kept as it came
        details["claims"] = [
            {"start": start + shift, "end": end + shift, "text": text, "doubt": _finite(doubt)}
            for (start, end, text), doubt in zip(found["claims"], doubts, strict=True)
        ]
    notes = evidence.notes
    if "more_samples" in evidence.missing and "samples" in found:
        notes = notes | {"samples": f"Sampling stopped early. {evidence.missing['more_samples']}"}
    return details | ({"notes": notes} if notes else {})


def _finite(value: Any) -> float | None:
    return round(value, 4) if isinstance(value, float) and math.isfinite(value) else None
