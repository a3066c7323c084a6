"""A threshold under which few enough answers are wrong, with a stated probability.

This is Learn then Test (Angelopoulos et al. 2021). Each candidate threshold is the hypothesis that
too many of the answers under it are wrong, and gets an exact binomial test. The share of errors
need not rise with the threshold.
"""

import math

import numpy as np
from jaxtyping import Bool, Float
from scipy.stats import binom

from bayes_uq.checks import check_share
from bayes_uq.evaluation.options import DEFAULT_CONFIDENCE

_CANDIDATES = 41
_STARTS = (0, 10, 20, 30)


def rows_needed(risk: float, confidence: float) -> int:
    """The fewest answers that can pass a test: that many, with none of them wrong."""
    return math.ceil(math.log((1 - confidence) / len(_STARTS)) / math.log1p(-risk))


def risk_threshold(
    uncertainty: Float[np.ndarray, " rows"],
    correct: Bool[np.ndarray, " rows"],
    *,
    reference: Float[np.ndarray, " others"],
    risk: float,
    confidence: float = DEFAULT_CONFIDENCE,
) -> float | None:
    """The highest threshold shown to keep the errors among `uncertainty <= threshold` to `risk`.

    Over independent rows, the chance of getting a threshold that breaks this is at most
    `1 - confidence`. The result is `None` if no threshold can be shown to hold. A missing score is
    never under it. The candidates are quantiles of `reference`: the same score on other rows.

    Examples:
        >>> score = np.linspace(0, 1, 1001)
        >>> round(risk_threshold(score, score < 0.5, reference=score, risk=0.1), 2)
        0.52
    """
    check_share("risk", risk)
    check_share("confidence", confidence)
    least = rows_needed(risk, confidence) / max(len(correct), 1)
    if least > 1:
        return None
    shares = np.geomspace(min(1.25 * least, 1), 1, _CANDIDATES)
    candidates = np.nanquantile(reference, shares, method="higher")
    given = uncertainty <= candidates[:, None]
    p_values = binom.cdf((given & ~correct).sum(1), given.sum(1), risk)
    # The fallback procedure (Wiens 2003): a test that passes hands its level on to the next. A few
    # fresh starts keep one early error, among few answers, from ending the whole sequence.
    threshold, level = None, 0.0
    for number, (candidate, p) in enumerate(zip(candidates, p_values, strict=True)):
        level += (1 - confidence) / len(_STARTS) * (number in _STARTS)
        if level and p <= level:
            threshold = float(candidate)
        else:
            level = 0
    return threshold
