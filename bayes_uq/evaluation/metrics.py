"""How well a score ranks errors, and how well a confidence matches accuracy.

In every ranking a missing score (`None` or NaN) is the most uncertain, and tied answers share their
mean quality, so the order of the rows plays no part.
"""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score
from sklearn.metrics import log_loss as sklearn_log_loss

from bayes_uq.errors import InputError


def auroc(uncertainty: ArrayLike, correct: ArrayLike) -> float | None:
    """The probability that a wrong answer is more uncertain than a right one; a tie counts half.

    A missing score (`None` or NaN) ranks as the most uncertain. Without both right and wrong
    answers the result is `None`.

    Examples:
        >>> auroc([0.1, 0.5, 0.5, None], [True, True, False, False])
        0.875
    """
    scores, right = _paired(uncertainty, correct)
    if right.all() or not right.any():
        return None
    return float(roc_auc_score(~right, levels(scores)))


def aupr(uncertainty: ArrayLike, correct: ArrayLike) -> float | None:
    """Average precision at finding the wrong answers. A useless score gets the share of errors.

    Examples:
        >>> aupr([0.1, 0.2, 0.3, 0.4], [False, True, True, False])
        0.75
    """
    scores, right = _paired(uncertainty, correct)
    if right.all() or not right.any():
        return None
    return float(average_precision_score(~right, levels(scores)))


def risk_coverage(uncertainty: ArrayLike, quality: ArrayLike) -> Float[np.ndarray, " n"]:
    """The share of errors among the k surest answers, for k = 1 to n. `quality` is in [0, 1].

    Examples:
        >>> risk_coverage([0.1, 0.5, 0.5, 0.9], [1, 1, 0, 0]).round(2).tolist()
        [0.0, 0.25, 0.33, 0.5]
    """
    sizes, sums = _tied(*_graded(uncertainty, quality))
    return np.repeat(1 - sums / sizes, sizes).cumsum() / np.arange(1, sizes.sum() + 1)


def aurc(uncertainty: ArrayLike, quality: ArrayLike) -> float:
    """The mean of `risk_coverage`. Lower is better; compare it only on the same answers."""
    return float(risk_coverage(uncertainty, quality).mean())


def prr(uncertainty: ArrayLike, quality: ArrayLike, *, max_rejection: float = 1.0) -> float | None:
    """Prediction rejection ratio (Malinin 2019): 1 for an oracle, 0 for chance, less if backwards.

    It is `(A - A_random) / (A_oracle - A_random)`, where A is the mean quality of the answers kept,
    averaged over rejecting up to `max_rejection` of them. If even an oracle gains nothing, as with
    equal qualities, the result is `None`.

    Examples:
        >>> prr([0.1, 0.2, 0.9], [1, 1, 0])
        1.0
    """
    scores, grades = _graded(uncertainty, quality)
    if not 0 < max_rejection <= 1:
        raise InputError(f"max_rejection must be above 0 and at most 1, not {max_rejection!r}.")
    if np.ptp(grades) == 0 or int(max_rejection * len(grades)) < 2:
        return None
    area, oracle = (kept_quality(*_tied(by, grades), max_rejection) for by in (scores, -grades))
    return float((area - grades.mean()) / (oracle - grades.mean()))


def ece(confidence: ArrayLike, correct: ArrayLike, *, bins: int = 10) -> float:
    """Expected calibration error, `Σ_b (n_b / n) |accuracy_b - confidence_b|` (Naeini et al. 2015).

    The bins are equally wide and closed on the right, `(low, high]`; 0 joins the first.

    Examples:
        >>> ece([0.75, 0.75, 1.0, 1.0], [True, False, True, True])
        0.125
    """
    probabilities, right = _probabilities(confidence, correct)
    gaps = np.bincount(confidence_bins(probabilities, bins), right - probabilities)
    return float(abs(gaps).sum() / len(right))


def brier(confidence: ArrayLike, correct: ArrayLike) -> float:
    """The mean squared difference between confidence and being right."""
    probabilities, right = _probabilities(confidence, correct)
    return float(brier_score_loss(right, probabilities, pos_label=True))


def log_loss(confidence: ArrayLike, correct: ArrayLike) -> float:
    """Mean negative log-probability of the outcomes, in nats. Infinite if one was ruled out."""
    probabilities, right = _probabilities(confidence, correct)
    if (probabilities == ~right).any():  # scikit-learn would clip, and give an arbitrary number
        return np.inf
    return float(sklearn_log_loss(right, probabilities, labels=[False, True]))


def levels(uncertainty: Float[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    """Each score's place among the distinct ones. NaNs come last, as one value."""
    return np.unique(uncertainty, return_inverse=True)[1]


def as_confidence(error_probability: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
    """One minus it. Rounded, since 1 - 0.7 is a little over 0.3 and would change its bin."""
    confidence = 1 - error_probability
    return np.where(abs(confidence - 0.5) < 0.499, confidence.round(12), confidence)


def confidence_bins(confidence: Float[np.ndarray, " n"], bins: int) -> Int[np.ndarray, " n"]:
    """The bin of each confidence, as `ece` defines them."""
    if bins < 1:
        raise InputError(f"ECE needs at least 1 bin, not {bins}.")
    # Dividing gives the very float that 0.3 is; `linspace` would put it in the wrong bin.
    return np.searchsorted(np.arange(1, bins) / bins, confidence)


def kept_quality(
    sizes: Float[np.ndarray, "*batch ties"], sums: Float[np.ndarray, "*batch ties"], share: float
) -> Float[np.ndarray, " *batch"]:
    """PRR's area A, from the size and summed quality of each group of ties, the surest first.

    After a answers of total quality C, a group of mean quality q has Q_k = q + (C - a q) / k, so
    its part of the sum over k is a difference of harmonic numbers.
    """
    ends = sizes.cumsum(-1).astype(int)
    starts, total = ends - sizes.astype(int), ends[..., -1:]
    kept = total - (share * total).astype(int)
    low, high = np.maximum(starts, kept), np.maximum(ends, kept)
    harmonic = np.append(0, (1 / np.arange(1, total.max() + 1)).cumsum())
    mean = sums / np.maximum(sizes, 1)
    excess = sums.cumsum(-1) - sums - starts * mean
    parts = mean * (high - low) + excess * (harmonic[high] - harmonic[low])
    return parts.sum(-1) / (total - kept)[..., 0]


def _tied(scores: np.ndarray, grades: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    which = levels(scores)
    return np.bincount(which), np.bincount(which, grades)


def _graded(values: Any, quality: Any) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    values, quality = np.asarray(values, float), np.asarray(quality, float)
    if values.ndim != 1 or values.shape != quality.shape or not len(values):
        raise InputError(
            f"Give one value for each of one or more answers, not shapes {values.shape} and "
            f"{quality.shape}."
        )
    if not ((quality >= 0) & (quality <= 1)).all():
        raise InputError("Each answer needs a mark from 0 (wrong) to 1 (right), with none missing.")
    return values, quality


def _paired(values: Any, correct: Any) -> tuple[Float[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
    if not np.isin(correct, (0, 1)).all():
        raise InputError("Each answer must be marked right or wrong: true or false, or 1 or 0.")
    values, quality = _graded(values, correct)
    return values, quality.astype(bool)


def _probabilities(confidence: Any, correct: Any) -> tuple[np.ndarray, np.ndarray]:
    probabilities, right = _paired(confidence, correct)
    if not ((probabilities >= 0) & (probabilities <= 1)).all():
        raise InputError("Confidences must be probabilities from 0 to 1, with none missing.")
    return probabilities, right
