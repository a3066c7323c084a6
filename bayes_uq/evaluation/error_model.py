"""One probability of error from many scores: a ridge logistic regression on their normal scores."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import expit, log_expit, ndtri

from bayes_uq.errors import InputError

FOLDS = 5

_KNOTS = 33
_INVERSE_PENALTIES = np.logspace(-3, 1, 9)

Columns = Mapping[str, Float[np.ndarray, " rows"]]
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

    def __call__(self, scores: Columns) -> Float[np.ndarray, " rows"]:
        return expit(self.intercept + sum(term(scores[name]) for name, term in self.terms.items()))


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
    folds = _folds(correct, groups, seed)
    loss, model = _ridge(scores, correct, folds)
    for dropped in optional:
        rest = {name: scores[name] for name in model.terms if name != dropped}
        if rest and (without := _ridge(rest, correct, folds))[0] <= loss:
            loss, model = without
    return model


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
    # scikit-learn takes a second to import, and applying a saved model does not need it.
    from sklearn.linear_model import LogisticRegression
    from threadpoolctl import threadpool_limits

    shapes = {name: _normal_scores(values) for name, values in scores.items()}
    gaps = [name for name in scores if np.isnan(scores[name]).any()]
    columns = [shapes[name](scores[name]) for name in scores] + [np.isnan(scores[n]) for n in gaps]
    features, losses = np.stack(columns, 1), np.zeros(len(_INVERSE_PENALTIES))
    with threadpool_limits(1):  # threads cost more than they save on so few columns
        for train, test in folds:
            model = LogisticRegression(solver="newton-cholesky", warm_start=True)
            for number, inverse_penalty in enumerate(_INVERSE_PENALTIES):
                model.C = inverse_penalty
                model.fit(features[train], ~correct[train])
                log_odds = features[test] @ model.coef_[0] + model.intercept_
                losses[number] -= log_expit(np.where(correct[test], -log_odds, log_odds)).sum()
        model.C = _INVERSE_PENALTIES[losses.argmin()]
        weights = model.fit(features, ~correct).coef_[0].tolist()
    missing = dict(zip(gaps, weights[len(scores) :], strict=True))
    terms = {
        name: Term(shape.knots, [weight * z for z in shape.log_odds], missing.get(name))
        for (name, shape), weight in zip(shapes.items(), weights, strict=False)
    }
    return losses.min(), ErrorModel(float(model.intercept_[0]), terms)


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
