"""Fit a calibration on marked rows, and say what it achieves."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bayes_uq.errors import InputError
from bayes_uq.evaluation.abstention import risk_threshold, rows_needed
from bayes_uq.evaluation.calibration import NAME, Calibration
from bayes_uq.evaluation.comparison import compare
from bayes_uq.evaluation.conformal import PredictionSets, conformal_sets
from bayes_uq.evaluation.error_model import Columns, ErrorModel, cross_fit, fit_error_model, take
from bayes_uq.evaluation.marking import Marked, is_absent
from bayes_uq.evaluation.metrics import levels, risk_coverage
from bayes_uq.evaluation.options import DEFAULT_CONFIDENCE
from bayes_uq.evaluation.probe import states_of
from bayes_uq.evaluation.traits import traits
from bayes_uq.records.examples import right_choice
from bayes_uq.records.rows import Row
from bayes_uq.scoring.settings import STATE

MIN_ROWS = 10  # right answers, and as many wrong ones
_ADVISED_ROWS = 200


def check_enough(marked: Marked) -> None:
    """Refuse rows from which nothing can be learned."""
    right, wrong = int(marked.correct.sum()), int((~marked.correct).sum())
    if min(right, wrong) < MIN_ROWS:
        raise InputError(
            f"Too few rows to calibrate: {right:,} right and {wrong:,} wrong, where {MIN_ROWS} of "
            "each are needed. A few hundred rows in all do well."
        )


def fit_calibration(
    marked: Marked,
    *,
    settings: Mapping[str, Any] | None = None,
    optional: Collection[str] = (),
    risk: float | None = None,
    confidence: float = DEFAULT_CONFIDENCE,
    coverage: float | None = None,
    seed: int = 0,
) -> Calibration:
    """Learn `error_probability` from the scores, of which the `optional` stay only if they help.

    The records' hidden states are probed if `hidden_state` is among those.
    """
    check_enough(marked)
    sets = None if coverage is None else _fit_sets(marked.records, coverage)
    columns, notes = _usable(marked)
    if STATE in optional:
        columns = {**columns, STATE: states_of(marked.records)}
    data = columns, marked.correct, marked.groups
    held_out = cross_fit(*data, seed=seed, optional=optional)
    judged = replace(marked, scores={**marked.scores, NAME: held_out})
    evaluation = compare(judged, probabilities=[NAME], seed=seed)
    evaluation["notes"].append(f"{NAME} is cross-fitted: no row's value comes from a fit to it.")
    model, threshold, abstention = None, None, None
    if risk is not None:
        asked: dict[str, Any] = {"risk": float(risk), "confidence": float(confidence)}
        model, threshold, given = fit_threshold(*data, seed=seed, optional=optional, **asked)
        abstention = asked | {"coverage": given}
        notes.append(_explain(marked, held_out, threshold, given, **asked))
    if model is None:
        model = fit_error_model(*data, seed=seed, optional=optional)
    if sets is not None:
        notes.append(f"A prediction_set holds the right class for {coverage:.4g} of rows or more.")
    if unused := [name for name in optional if name in columns and name not in model.terms]:
        notes.append(f"{', '.join(unused)} did not help on these rows, and will not be needed.")
    if len(held_out) < _ADVISED_ROWS:
        notes.append(f"With {len(held_out)} rows the probabilities are rough. Use a few hundred.")
    if settings is None:
        notes.append(
            "These rows do not record their model and settings, as `score --out` does, so the "
            "calibration cannot refuse others."
        )
    entry = evaluation["scores"][NAME]
    summary = {
        **{key: evaluation[key] for key in ("rows", "accuracy", "correctness")},
        **{key: entry[key] for key in ("auroc", "ece", "brier", "log_loss", "intervals")},
        "abstention": abstention,
        "notes": notes,
    }
    recorded = None if settings is None else dict(settings)
    return Calibration(model, recorded, threshold, sets, summary, evaluation)


def fit_threshold(
    columns: Columns,
    correct: np.ndarray,
    groups: np.ndarray,
    *,
    risk: float,
    confidence: float,
    seed: int,
    optional: Collection[str] = (),
) -> tuple[ErrorModel | None, float | None, float | None]:
    """A model, a threshold that keeps the risk, and the share of answers under it; or no such.

    The guarantee needs independent rows that the model has not seen. So the model gets half of the
    groups, chosen without a look at the marks, and the test gets one row from each of the others.
    """
    random = np.random.default_rng(seed)
    fitted = random.permutation(groups.max() + 1)[groups] < (groups.max() + 1) // 2
    others = random.permutation(np.flatnonzero(~fitted))
    tested = others[np.unique(groups[others], return_index=True)[1]]
    seen = take(columns, fitted)
    try:
        model = fit_error_model(seen, correct[fitted], groups[fitted], seed=seed, optional=optional)
    except InputError:  # this half has too few of one kind
        return None, None, None
    values = model(take(columns, tested))
    threshold = risk_threshold(
        values, correct[tested], reference=model(seen), risk=risk, confidence=confidence
    )
    if threshold is None:
        return None, None, None
    return model, threshold, float((values <= threshold).mean())


def _explain(
    marked: Marked,
    held_out: np.ndarray,
    threshold: float | None,
    given: float | None,
    *,
    risk: float,
    confidence: float,
) -> str:
    promise = (
        f"at most {100 * risk:g}% of the answers given are wrong, "
        f"with {100 * confidence:g}% confidence"
    )
    if threshold is not None:
        return (
            f"Abstaining where {NAME} is above {threshold:.3g} answers about {given:.0%} of "
            f"questions, and {promise}. That holds for questions drawn like these. Half of the "
            "rows went to show it, so the saved probability is fitted on the other half."
        )
    groups, needed = marked.groups.max() + 1, rows_needed(risk, confidence)
    start = f"No threshold exists for which these rows show that {promise}, so none is set."
    if groups < 2 * needed - 1:
        return (
            f"{start} That takes {2 * needed - 1:,} independent rows at the least, not {groups:,}."
        )
    surest = max(len(held_out) // 5, 1)
    found = risk_coverage(held_out, marked.correct)[surest - 1]
    fix = "More rows may show it." if found < risk else "Allow more risk, or use a better model."
    return f"{start} Of the surest fifth of the answers, {found:.0%} are wrong. {fix}"


def _usable(marked: Marked) -> tuple[Columns, list[str]]:
    """The scores and traits that vary, and a note on the scores that do not."""
    given = {name: values for name, values in marked.scores.items() if name != NAME}
    columns = {name: values for name, values in given.items() if levels(values).max() > 0}
    if not columns:
        raise InputError("No score varies from row to row, so there is nothing to calibrate.")
    found = [traits(record) for record in marked.records]
    for name in {name: None for row in found for name in row}:
        values = np.array([row.get(name) for row in found], float)
        if levels(values).max() > 0:
            columns[name] = values
    idle = ", ".join(name for name in given if name not in columns)
    return columns, [f"Left out, as missing or the same on every row: {idle}."] if idle else []


def _fit_sets(records: list[Row], coverage: float) -> PredictionSets:
    labels = []
    for record in records:
        by_name = isinstance(record.get("probabilities"), Mapping)
        label = right_choice(record) if "choices" in record else record.get("label")
        if not isinstance(record.get("probabilities"), Mapping | list) or is_absent(label):
            raise InputError(
                "Prediction sets need each row's class 'probabilities' and its 'label', as from "
                "scoring with a posterior that was fitted on labels or choices."
            )
        labels.append(str(label) if by_name else label)
    return conformal_sets([r["probabilities"] for r in records], labels, coverage=coverage)
