"""How well a score ranks errors, and how well a confidence matches accuracy."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from sklearn.metrics import roc_auc_score

from bayes_uq.errors import InputError


def auroc(uncertainty: ArrayLike, correct: ArrayLike) -> float | None:
    """The probability that a wrong answer is more uncertain than a right one; a tie counts half.

    A missing score (`None` or NaN) ranks as the most uncertain. Without both right and wrong
    answers the result is `None`.

    Example:
        >>> auroc([0.1, 0.5, 0.5, None], [True, True, False, False])
        0.875
    """
    scores, right = _paired(uncertainty, correct)
    if right.all() or not right.any():
        return None
    ranks = np.unique(scores, return_inverse=True)[1]  # NaNs sort last, as one value
    return float(roc_auc_score(~right, ranks))


def ece(confidence: ArrayLike, correct: ArrayLike, *, bins: int = 10) -> float:
    """Expected calibration error, `Σ_b (n_b / n) |accuracy_b - confidence_b|` (Naeini et al. 2015).

    The bins are equally wide and closed on the right, `(low, high]`; 0 joins the first.

    Example:
        >>> ece([0.75, 0.75, 1.0, 1.0], [True, False, True, True])
        0.125
    """
    probabilities, right = _paired(confidence, correct)
    if not ((probabilities >= 0) & (probabilities <= 1)).all():
        raise InputError("ECE needs probabilities from 0 to 1, with none missing.")
    if bins < 1:
        raise InputError(f"ECE needs at least 1 bin, not {bins}.")
    # Dividing gives the very float that 0.3 is; `linspace` would put it in the wrong bin.
    which = np.searchsorted(np.arange(1, bins) / bins, probabilities)
    return float(abs(np.bincount(which, right - probabilities)).sum() / len(right))


def _paired(values: Any, correct: Any) -> tuple[Float[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
    values, correct = np.asarray(values, float), np.asarray(correct)
    if values.ndim != 1 or values.shape != correct.shape or not len(values):
        raise InputError(
            f"Give one value for each of one or more answers, not shapes {values.shape} and "
            f"{correct.shape}."
        )
    if not np.isin(correct, (0, 1)).all():
        raise InputError("Each answer must be marked right or wrong: true or false, or 1 or 0.")
    return values, correct.astype(bool)
