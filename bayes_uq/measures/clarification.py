"""Uncertainty over the answers to several readings of one question (Hou et al. 2024).

The tables are small and ragged, so this runs on the host. The parts' names are the reverse of those
for a posterior's members: disagreement between readings is aleatoric.
"""

import numpy as np
from jaxtyping import Float, Int
from scipy.special import entr

DECLINED = -1  # in place of a meaning's number, for "I don't know"
_SHUFFLES = 256


def frequencies(
    meanings: Int[np.ndarray, "*batch samples"],
) -> Float[np.ndarray, "*batch meanings"]:
    """Each meaning's share of the samples.

    A sample that declines is spread evenly over the meanings in the whole array, and over at least
    two, so that a model that always declines is not taken to be sure.
    """
    seen = np.unique(meanings[meanings != DECLINED])
    shares = (meanings[..., None] == seen).mean(-2)
    shares = np.pad(shares, [(0, 0)] * (shares.ndim - 1) + [(0, max(2 - len(seen), 0))])
    return shares + (meanings == DECLINED).mean(-1, keepdims=True) / shares.shape[-1]


def split_by_reading(meanings: Int[np.ndarray, "readings samples"]) -> tuple[float, float, float]:
    """Ambiguity, ignorance, and the ambiguity in excess of chance, in nats.

    Ignorance is `mean H(p_k)` and ambiguity is `H(mean p_k)` less that. Few samples inflate it: if
    all answers differ it is `log(readings)`. The excess takes off its mean over random deals of the
    same samples to the readings.

    Examples:
        >>> [round(part, 3) for part in split_by_reading(np.array([[0, 1], [2, 3]]))]
        [0.693, 0.693, 0.0]
    """
    deals = np.random.default_rng(0).permuted(np.tile(meanings.ravel(), (_SHUFFLES, 1)), axis=1)
    shares = frequencies(np.concatenate([meanings[None], deals.reshape(-1, *meanings.shape)]))
    within = entr(shares).sum(-1).mean(-1)
    ambiguity = entr(shares[0].mean(0)).sum() - within[0]
    excess = within[1:].mean() - within[0]
    return max(0.0, float(ambiguity)), float(within[0]) + 0.0, max(0.0, round(float(excess), 12))


def spread(meanings: Int[np.ndarray, " samples"]) -> float:
    """The entropy of `frequencies`, in nats."""
    return float(entr(frequencies(meanings)).sum()) + 0.0
