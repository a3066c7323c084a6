"""Confidence from a handful of votes. The lists are short and ragged, so this runs on the host."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

ENTAILS, NEUTRAL, CONTRADICTS = range(3)


def claim_conditioned_probability(
    log_probs: Float[np.ndarray, " k"], labels: Int[np.ndarray, "2 k"]
) -> float:
    """The share of one position's probability that keeps the claim (Fadeeva et al. 2024).

    Args:
        log_probs: Of the chosen token and then of its alternatives.
        labels: The NLI labels between the chosen token and each, in both directions. One
            entailment or contradiction outweighs neutral, and the two cancel.
    """
    sign = np.sign((labels == ENTAILS).sum(0) - (labels == CONTRADICTS).sum(0))
    kept, changed = (np.logaddexp.reduce(log_probs[sign == side]) for side in (1, -1))
    return float(np.exp(kept - np.logaddexp(kept, changed)))


def average_confidence(
    choices: Sequence[int], confidences: Sequence[float], candidates: int
) -> Float[np.ndarray, " candidates"]:
    """Avg-Conf: each candidate's share of all stated confidence (Xiong et al. 2024).

    Examples:
        >>> average_confidence([0, 1, 0], [0.9, 0.5, 0.6], 2).tolist()
        [0.75, 0.25]
    """
    return np.bincount(choices, confidences, candidates) / np.sum(confidences)


def pair_rank(
    rankings: Sequence[Sequence[int]], candidates: int, *, pseudo_count: float = 0.0
) -> Float[np.ndarray, " candidates"]:
    """Pair-Rank: the Bradley-Terry distribution that best explains top-k lists (Xiong et al. 2024).

    A listed candidate beats the later and the unlisted ones. `pseudo_count` wins are added to each
    side of every pair; without them an unbeaten candidate tends to 1. The maximum is found by the
    iteration of Newman (2023).

    Examples:
        >>> pair_rank([[0], [0], [0], [1]], 2).round(4).tolist()
        [0.75, 0.25]
    """
    places = np.full((len(rankings), candidates), np.inf)
    for row, ranking in zip(places, rankings, strict=True):
        row[list(ranking)] = range(len(ranking))
    wins = (places[:, :, None] < places[:, None, :]).sum(0) + pseudo_count * (
        1 - np.eye(candidates)
    )
    p = np.full(candidates, 1 / candidates)
    for _ in range(500):
        before = p.copy()
        for u in range(candidates):
            won, lost = wins[u] @ (p / (p[u] + p)), wins[:, u] @ (1 / (p[u] + p))
            p[u] = (won + 1e-12) / (lost + 1e-12)
        p /= p.sum()
        if np.allclose(p, before, rtol=0, atol=1e-9):
            break
    return p
