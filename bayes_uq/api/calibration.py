"""Learn a probability of error from scored rows, with more evidence if the model can give it."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from bayes_uq.api import evaluation
from bayes_uq.api.fine_tuning import load_fine_tuned
from bayes_uq.api.loading import load
from bayes_uq.api.scoring import score
from bayes_uq.api.tools import describe
from bayes_uq.checks import check_count, check_share, parse_options
from bayes_uq.errors import InputError
from bayes_uq.evaluation.calibration import Calibration, changed_settings, check_replaceable
from bayes_uq.evaluation.fitting import check_enough, fit_calibration
from bayes_uq.evaluation.marking import Marked, is_absent
from bayes_uq.evaluation.options import DEFAULT_CONFIDENCE, Marking
from bayes_uq.evaluation.probe import has_states
from bayes_uq.evaluation.scored import Names, Source, listed
from bayes_uq.posteriors.posterior import Posterior
from bayes_uq.posteriors.saving import saved_digest
from bayes_uq.records.rows import COLUMNS, details_of
from bayes_uq.scoring.settings import STATE, Settings

GATHERED = ("p_false", STATE)

# Recorded settings that are not passed on when more scores are gathered for the same answers.
_NOT_REUSED = ("scores", "members", "adaptive", "verifier", "surrogate")


def calibrate(
    scored: Source,
    *,
    out: str | Path | None = None,
    scores: Names | None = None,
    risk: float | None = None,
    confidence: float | None = None,
    coverage: float | None = None,
    gather: Names | None = None,
    model: Any = None,
    posterior: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    report: str | Path | None = None,
    seed: int = 0,
    log: Callable[[str], None] = lambda message: None,
    **marking: Any,
) -> Calibration:
    """Learn `error_probability` from rows whose right answers are known, for `score` to add.

    Args:
        scored: As for `evaluate`. A file from `score --out` records its model and settings.
        out: Where to save the calibration.
        scores: Which to learn from; by default all.
        risk: Find a threshold for abstaining, such that at most this share of the answers given
            is wrong, with probability `confidence` (0.95).
        coverage: For rows of labels or choices, make prediction sets that are right this often.
        gather: Scores to compute first, which stay only if they help, or "none". By default
            `p_false` and `hidden_state`, if the model is local or given, and `scores` is not.
        model: The one that scored the rows, by name or as `score` takes it. For a file it is needed
            only if that model has moved or is not local.
        posterior: The folder of the posterior that scored the file, or "dropout".
        settings: With `model`, the options that `score` was given for rows that record none.
        report: Where to write an HTML report, with the cross-fitted `error_probability`.
        seed: Of the folds and the bootstrap.
        log: Is told before a model is run.
        **marking: As for `evaluate`.

    Examples:
        >>> rows = [{"entropy": u, "correct": u * 7 % 100 > u} for u in range(100)]
        >>> calibration = calibrate(rows)
        >>> calibration.apply({"scores": {"entropy": 90}})["scores"]["error_probability"] > 0.8
        True
    """
    rules = parse_options(Marking, marking)
    check_count("seed", seed, 0)
    for name, share in {"risk": risk, "confidence": confidence, "coverage": coverage}.items():
        if share is not None:
            check_share(name, share)
    if confidence is not None and risk is None:
        raise InputError("--confidence is that of the guarantee, so it needs --risk.")
    evaluation.check_report(report)
    if out is not None:
        evaluation.check_folder(Path(out))
        check_replaceable(Path(out))
    found = evaluation.read_for(scored, scores, rules)
    marked = evaluation.mark_by(found, rules)
    check_enough(marked)
    described = _described(found.settings, model, posterior, settings)

    names = [] if gather == "none" else listed(gather or ())
    if gather is None and scores is None and "probabilities" not in marked.records[0]:
        local = (described or {}).get("model_fingerprint")
        names = list(GATHERED if local else GATHERED[:1] if model is not None else ())
    names, notes = [name for name in names if name not in marked.scores], []
    if lacking := [name for name in names if not (name == STATE and has_states(marked.records))]:
        try:
            marked = _gather(marked, lacking, described, model, posterior, log)
        except InputError as error:
            if gather is not None:
                raise
            notes.append(f"{', '.join(lacking)} could not be gathered. {error}")
            names = [name for name in names if name not in lacking]

    calibration = fit_calibration(
        marked,
        settings=described,
        optional=names,
        risk=risk,
        confidence=confidence or DEFAULT_CONFIDENCE,
        coverage=coverage,
        seed=seed,
    )
    calibration.summary["notes"][:0] = notes
    if out is not None:
        calibration.save(out)
    evaluation.save_report(calibration.evaluation, report, scored)
    return calibration


def _described(
    recorded: dict[str, Any] | None,
    model: Any,
    posterior: str | Path | None,
    settings: Mapping[str, Any] | None,
) -> dict[str, Any] | None:
    """How the rows were scored: as their file records it, or else as the caller says."""
    if settings is not None and (recorded is not None or model is None):
        raise InputError("settings go with model, for rows that do not record their own.")
    if recorded is not None:
        if model is not None:
            _check_same(recorded, model, _identity(posterior, model, recorded))
        return recorded
    if model is None:
        return None
    given = parse_options(Settings, {**(settings or {}), "scores": None})
    return describe(model, given, None, _identity(posterior, model, {}))


def _identity(posterior: str | Path | None, model: Any, recorded: Mapping[str, Any]) -> str | None:
    """A posterior as a run records it. One in memory has no digest, so it is taken at its word."""
    if isinstance(model, Posterior):
        return "fitted" if recorded.get("posterior") in (None, "dropout") else recorded["posterior"]
    if posterior is None or str(posterior) == "dropout":
        return "dropout" if posterior or recorded.get("posterior") == "dropout" else None
    return saved_digest(posterior)


def _check_same(recorded: Mapping[str, Any], model: Any, posterior: str | None) -> None:
    now = describe(model, Settings(), None, posterior)
    keys = ("model", "model_fingerprint", "endpoint", "endpoint_extra_body", "posterior")
    if changes := changed_settings(
        {key: recorded.get(key) for key in keys}, {k: now.get(k) for k in keys}
    ):
        raise InputError(
            f"The rows were scored by another model: {'; '.join(changes)}. Give that one with "
            "--model and --posterior."
        )


def _gather(
    marked: Marked,
    names: list[str],
    described: Mapping[str, Any] | None,
    model: Any,
    posterior: str | Path | None,
    log: Callable[[str], None],
) -> Marked:
    """The rows with more scores of the same answers and samples."""
    recorded = described or {}
    if any(is_absent(record.get("answer")) for record in marked.records):
        raise InputError("More scores can be gathered only if every row has its 'answer'.")
    # An endpoint that a file names is never called unasked: it would get the key and the rows.
    if model is None and recorded.get("model_fingerprint"):
        model = str(recorded.get("model"))
        _check_same(recorded, model, _identity(posterior, model, recorded))
    log(f"Gathering {', '.join(names)} for {len(marked.records):,} rows; --gather none skips this.")
    if isinstance(model, str | PathLike):
        if posterior is None or str(posterior) == "dropout":
            model = load(str(model), dtype=recorded.get("dtype"))
        else:
            model = load_fine_tuned(posterior, model=str(model), dtype=recorded.get("dtype"))
    reused = {field.name for field in fields(Settings)}.difference(_NOT_REUSED)
    options = {name: value for name, value in recorded.items() if name in reused}
    kept = (*COLUMNS["answers"].keys() - {"answers", "correct"}, "truncated")
    rows = [{k: r[k] for k in kept if not is_absent(r.get(k))} for r in marked.records]
    records = score(model, rows, scores=names, **options)
    found = {n: np.array([r["scores"][n] for r in records], float) for n in records[0]["scores"]}
    detailed = [
        old | {"score_details": {**details_of(new), **details_of(old)}}
        for old, new in zip(marked.records, records, strict=True)
    ]
    return replace(marked, records=detailed, scores={**found, **marked.scores})
