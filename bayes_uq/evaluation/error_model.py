"""One probability of error from many scores: a ridge logistic regression on their normal scores."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import expit, log_expit, logit, ndtri

from bayes_uq.errors import InputError
from bayes_uq.evaluation.probe import Probe, fit_probe
from bayes_uq.scoring.settings import STATE

FOLDS = 5
PENALTIES = np.logspace(3, -1, 9)

_KNOTS = 33

Columns = Mapping[str, Float[np.ndarray, "rows *width"]]  # only a hidden state has a width
Fold = tuple[Int[np.ndarray, " train"], Int[np.ndarray, " test"]]


@dataclass(frozen=True)
class Term:
    """A score's part of the log-odds of error: linear between knots, and flat beyond them.

    Attributes:
        missing: Its part where it is missing, if the fitted rows showed that.
    """

    knots: list[float]
    log_odds: list[float]
    missing: float | None = None

    def __call__(self, values: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " rows"]:
        known = np.interp(values, self.knots, self.log_odds)
        return np.where(np.isnan(values), np.nan if self.missing is None else self.missing, known)


@dataclass(frozen=True)
class ErrorModel:
    """Call it on columns of scores for each row's probability of error, or NaN if it has none."""

    intercept: float
    terms: dict[str, Term]
    probe: Probe | None = None

    def __call__(self, scores: Columns) -> Float[np.ndarray, " rows"]:
        return expit(self.intercept + sum(self.parts(scores).values()))

    def parts(self, scores: Columns) -> Columns:
        """Each term's part of the log-odds."""
        if self.probe is not None:
            scores = {**scores, STATE: self.probe(scores[STATE])}
        return {name: term(scores[name]) for name, term in self.terms.items()}


def take(scores: Columns, rows: np.ndarray) -> Columns:
    """Those rows of each column."""
    return {name: values[rows] for name, values in scores.items()}


def fit_error_model(
    scores: Columns,
    correct: Bool[np.ndarray, " rows"],
    groups: Int[np.ndarray, " rows"],
    *,
    seed: int,
    optional: Collection[str] = (),
) -> ErrorModel:
    """Fit on all of the rows, with the penalty that has the least cross-validated log loss.

    A score enters by its rank, so its scale, direction and outliers do not matter. One that is
    `optional` is kept only if it lowers that loss.
    """
    folds, probe = _folds(correct, groups, seed), None
    if STATE in scores:
        probe, held_out = fit_probe(scores[STATE], correct, folds)
        scores = {**scores, STATE: held_out}
    loss, model = _ridge(scores, correct, folds)
    for dropped in optional:
        rest = {name: scores[name] for name in model.terms if name != dropped}
        if rest and (without := _ridge(rest, correct, folds))[0] <= loss:
            loss, model = without
    return replace(model, probe=probe if STATE in model.terms else None)


def cross_fit(
    scores: Columns,
    correct: Bool[np.ndarray, " rows"],
    groups: Int[np.ndarray, " rows"],
    *,
    seed: int,
    optional: Collection[str] = (),
) -> Float[np.ndarray, " rows"]:
    """Each row's probability of error under a model that saw nothing of its group."""
    probabilities = np.full(len(correct), np.nan)
    for train, test in _folds(correct, groups, seed):
        seen = take(scores, train), correct[train], groups[train]
        model = fit_error_model(*seen, seed=seed, optional=optional)
        probabilities[test] = model(take(scores, test))
    return probabilities


def _ridge(scores: Columns, correct: np.ndarray, folds: list[Fold]) -> tuple[float, ErrorModel]:
    """The least cross-validated loss, and the model with that penalty."""
    shapes = {name: _normal_scores(values) for name, values in scores.items()}
    gaps = [name for name in scores if np.isnan(scores[name]).any()]
    columns = [shapes[name](scores[name]) for name in scores] + [np.isnan(scores[n]) for n in gaps]
    features, losses = np.stack([np.ones(len(correct)), *columns], 1), np.zeros(len(PENALTIES))
    for train, test in folds:
        log_odds = ridge_path(features[train], ~correct[train]) @ features[test].T
        losses -= log_expit(np.where(correct[test], -log_odds, log_odds)).sum(1)
    intercept, *weights = ridge_path(features, ~correct)[losses.argmin()].tolist()
    missing = dict(zip(gaps, weights[len(scores) :], strict=True))
    terms = {
        name: Term(shape.knots, [weight * z for z in shape.log_odds], missing.get(name))
        for (name, shape), weight in zip(shapes.items(), weights, strict=False)
    }
    return losses.min(), ErrorModel(intercept, terms)


def ridge_path(
    features: Float[np.ndarray, "rows columns"], outcomes: Bool[np.ndarray, " rows"]
) -> Float[np.ndarray, "penalties columns"]:
    """For each λ of `PENALTIES`, the w with the least log loss + λ ‖w‖² / 2, by Newton's method.

    The first column is the constant 1, and has no penalty. Each fit starts from the one before,
    which is close. A calibration takes hundreds, and scikit-learn's checks would dominate them.
    """
    weights, path = np.zeros(features.shape[1]), []
    weights[0] = logit(outcomes.mean())
    for penalty in PENALTIES:
        ridge = penalty * np.diag(np.arange(len(weights)) > 0)
        for _ in range(100):
            p = expit(features @ weights)
            curvature = features.T * (p * (1 - p)) @ features + ridge
            step = np.linalg.solve(curvature, features.T @ (p - outcomes) + ridge @ weights)
            weights = weights - step / max(1, abs(step).max())  # a long step could overshoot
            if abs(step).max() < 1e-4:
                break
        path.append(weights)
    return np.array(path)


def _normal_scores(values: np.ndarray) -> Term:
    """The map from a value to the standard normal quantile of its mid-rank."""
    finite = np.sort(values[np.isfinite(values)])
    if not len(finite):
        return Term([0.0], [0.0], 0.0)
    knots = np.unique(np.quantile(finite, np.linspace(0.005, 0.995, _KNOTS), method="nearest"))
    ranks = np.searchsorted(finite, knots, "left") + np.searchsorted(finite, knots, "right")
    return Term(knots.tolist(), ndtri(ranks / (2 * len(finite))).tolist(), 0.0)


def _folds(correct: np.ndarray, groups: np.ndarray, seed: int) -> list[Fold]:
    """Whole groups, dealt out in the order of their accuracy so that the folds are alike."""
    which = np.unique(groups, return_inverse=True)[1]
    accuracy = np.bincount(which, correct) / np.bincount(which)
    order = np.lexsort([np.random.default_rng(seed).random(len(accuracy)), accuracy])
    fold = (order.argsort() % FOLDS)[which]
    folds = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(FOLDS)]
    if any(len(np.unique(correct[train])) < 2 for train, _ in folds):
        raise InputError(
            "The right answers, or the wrong ones, lie in too few rows or groups to "
            "cross-validate. Add rows, or do not group them (--group none)."
        )
    return folds
