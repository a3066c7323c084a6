"""Split conformal prediction: sets of classes, and intervals, that hold the truth often enough.

If the calibration rows and a new row are exchangeable, and the model was not fitted on them, the
new row's truth is covered with probability at least `coverage`. That is an average over rows and
calibration sets, not a promise about each row or class (Angelopoulos and Bates 2023).
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from bayes_uq.checks import check_choice, check_share
from bayes_uq.errors import InputError

# One row's probabilities: a sequence, whose classes are its places, or a mapping from class.
Distribution = ArrayLike | Mapping[Any, float]
SetMethod = Literal["smallest", "adaptive"]


def conformal_quantile(scores: Float[np.ndarray, "rows ..."], coverage: float) -> np.ndarray:
    """The ⌈(n + 1) coverage⌉-th smallest of n scores."""
    check_share("coverage", coverage)
    rank = math.ceil((len(scores) + 1) * coverage - 1e-9)  # 100 * 0.55 is a little over 55
    if rank > len(scores) or not len(scores):
        needed = max(math.ceil(coverage / (1 - coverage) - 1e-9), 1)
        raise InputError(
            f"A coverage of {coverage} needs at least {needed} calibration rows, not {len(scores)}."
        )
    return np.sort(scores, axis=0)[max(rank, 1) - 1]


@dataclass(frozen=True)
class PredictionSets:
    """Call it on rows of probabilities to get each row's classes, the likeliest first."""

    coverage: float
    method: SetMethod
    threshold: float

    def __call__(self, probabilities: Iterable[Distribution]) -> list[list[Any]]:
        scored = (_nonconformity(row, self.method, n) for n, row in enumerate(_rows(probabilities)))
        return [[name for name, score in row.items() if score <= self.threshold] for row in scored]


def conformal_sets(
    probabilities: Iterable[Distribution],
    labels: Iterable[Any],
    *,
    coverage: float = 0.9,
    method: SetMethod = "smallest",
) -> PredictionSets:
    """Calibrate prediction sets on held-out rows, which may differ in their number of choices.

    "smallest" keeps the classes above one probability (Sadinle et al. 2019), so a set can be
    empty. "adaptive" keeps the likeliest classes up to a total probability (Romano et al. 2020,
    without their randomising): sets are never empty, and on average larger.

    Examples:
        >>> sets = conformal_sets([[0.8, 0.2], [0.6, 0.4], [0.1, 0.9]], [0, 1, 1], coverage=0.75)
        >>> sets([[0.45, 0.55], [0.7, 0.2, 0.1]])
        [[1, 0], [0]]
    """
    check_choice("method", method, ("smallest", "adaptive"))
    rows, truths = _rows(probabilities), _rows(labels)
    if len(rows) != len(truths):
        raise InputError(f"Give one label for each row, not {len(truths)} for {len(rows)}.")
    scores = np.array(
        [_nonconformity(row, method, n).get(truths[n], np.inf) for n, row in enumerate(rows)]
    )
    threshold = float(conformal_quantile(scores, coverage))
    if threshold == np.inf:
        row = int(scores.argmax())
        raise InputError(
            f"No set can reach a coverage of {coverage}: the label is not among the classes in "
            f"{np.isinf(scores).sum()} of {len(rows)} rows, such as {truths[row]!r:.60} in row "
            f"{row + 1}. Correct the labels, or ask for less."
        )
    return PredictionSets(float(coverage), method, threshold)


def _rows(values: Any) -> list[Any]:
    """Plain Python values: the elements of a JAX array are slow to take, and cannot be keys."""
    rows = np.asarray(values).tolist() if hasattr(values, "shape") else values
    return [row.tolist() if hasattr(row, "tolist") else row for row in rows]


def _nonconformity(row: Any, method: SetMethod, number: int) -> dict[Any, float]:
    """How strange each class would be as the row's truth, the least strange first."""
    try:
        p = np.asarray(list(row.values()) if isinstance(row, Mapping) else row, float)
    except ValueError, TypeError:
        p = np.array(np.nan)
    if p.ndim != 1 or not ((p >= 0).all() and abs(p.sum() - 1) < 0.02):
        raise InputError(
            f"Row {number + 1} is {row!r:.60}. Give probabilities that add up to 1, one for each "
            "class: take the softmax of logits, and the mean over members."
        )
    names, order = list(row if isinstance(row, Mapping) else range(len(p))), np.argsort(-p)
    p = p[order]
    # Adaptive: the mass of the strictly likelier classes, so that ties go in or out together.
    scores = -p if method == "smallest" else np.append(0, p.cumsum())[np.searchsorted(-p, -p)]
    return {names[place]: score for place, score in zip(order, scores.tolist(), strict=True)}


@dataclass(frozen=True)
class PredictionIntervals:
    """Call it on new means, with their `std` if it was calibrated so, to get (low, high)."""

    coverage: float
    width: Float[np.ndarray, "..."]
    scaled: bool

    def __call__(
        self, mean: ArrayLike, std: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.scaled != (std is not None):
            how = "with" if self.scaled else "without"
            raise InputError(f"These intervals were calibrated {how} std, so call them {how} it.")
        mean, scale = _moments(mean, std)
        if mean.shape[1:] != self.width.shape:
            raise InputError(f"Each mean must have shape {self.width.shape}, not {mean.shape[1:]}.")
        return mean - self.width * scale, mean + self.width * scale


def conformal_intervals(
    mean: ArrayLike,
    targets: ArrayLike,
    *,
    std: ArrayLike | None = None,
    coverage: float = 0.9,
) -> PredictionIntervals:
    """Calibrate intervals `mean ± width · std` on held-out rows (Lei et al. 2018).

    With the model's `std` they are wider where it is less sure; without, all are equally wide.
    Each output has its own width and its own guarantee.

    Examples:
        >>> intervals = conformal_intervals([0, 0, 0], [1, -2, 0.5], coverage=0.75)
        >>> intervals([10.0])
        (array([8.]), array([12.]))
    """
    (mean, scale), targets = _moments(mean, std), np.asarray(targets, float)
    if targets.shape != mean.shape or not np.isfinite(targets).all():
        raise InputError(
            f"Give finite targets in the means' shape {mean.shape}; theirs is {targets.shape}."
        )
    width = conformal_quantile(abs(targets - mean) / scale, coverage)
    return PredictionIntervals(coverage, width, std is not None)


def _moments(mean: Any, std: Any) -> tuple[np.ndarray, np.ndarray]:
    mean = np.asarray(mean, float)
    scale = np.ones_like(mean) if std is None else np.asarray(std, float)
    if not mean.ndim or not np.isfinite(mean).all():
        raise InputError("Give a finite mean for each row.")
    if scale.shape != mean.shape or not (np.isfinite(scale) & (scale > 0)).all():
        raise InputError(
            f"Give a positive, finite std in the means' shape {mean.shape}; it has {scale.shape}."
        )
    return mean, scale
