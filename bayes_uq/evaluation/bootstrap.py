"""A paired bootstrap of every score's metrics, quick enough for large files.

A resample is a count for each row. Every metric is a function of a few sums over the rows, so one
sparse product gives those sums for many resamples, and nothing is sorted twice.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import csc_array, vstack

from bayes_uq.evaluation.metrics import confidence_bins, kept_quality, levels

RESAMPLES = 1000
LEVEL = 0.95

_CHUNK = 100
_STEPS = 250  # a class with more rows than this is resampled in as many steps of its score

Draws = dict[str, Float[np.ndarray, " resamples"]]


class Statistic(NamedTuple):
    """Metrics as a function of the sums `terms @ counts`, which it gets as [resamples, sums]."""

    terms: csc_array
    metrics: Callable[[np.ndarray], Draws]


def _terms(sums: np.ndarray, values: np.ndarray | float, size: int) -> csc_array:
    """Row i adds `values[i]` to the sum numbered `sums[i]`."""
    entries = np.broadcast_to(values, sums.shape).astype(np.float32)
    return csc_array((entries, sums, np.arange(len(sums) + 1)), shape=(size, len(sums)))


def accuracy(correct: Bool[np.ndarray, " n"]) -> Statistic:
    """The share of right answers."""
    return Statistic(_terms(correct.astype(int), 1, 2), lambda n: {"accuracy": n[:, 1] / n.sum(1)})


def ranking(uncertainty: Float[np.ndarray, " n"], correct: Bool[np.ndarray, " n"]) -> Statistic:
    """AUROC, AUPR, PRR and AURC, from how many right and wrong answers have each value."""
    place = levels(uncertainty)
    # Each class's own quantiles, so that a rare class loses no detail.
    by_class = [np.sort(place[correct == which]) for which in (True, False)]
    marks = np.concatenate([p[:: -(-len(p) // _STEPS)] for p in by_class])
    edges, repeats = np.unique(marks, return_counts=True)
    edges = np.union1d(edges, edges[repeats > 1] + 1)  # a large tie stays a step of its own
    step = levels(np.searchsorted(edges, place, "right"))
    size = step.max() + 1
    return Statistic(_terms(step + size * correct, 1, 2 * size), _ranking_metrics)


def _ranking_metrics(counts: np.ndarray) -> Draws:
    wrong, right = np.split(counts, 2, axis=1)
    sizes, rights, wrongs = wrong + right, right.sum(1), wrong.sum(1)
    precision = wrong[:, ::-1].cumsum(1) / np.maximum(sizes[:, ::-1].cumsum(1), 1)
    chance = rights / (rights + wrongs)
    oracle = np.stack([rights, wrongs], 1), np.stack([rights, 0 * wrongs], 1)
    area, half = (kept_quality(sizes, right, share) for share in (1, 0.5))
    return {
        "auroc": (wrong * (right.cumsum(1) - right / 2)).sum(1) / (rights * wrongs),
        "aupr": (wrong[:, ::-1] * precision).sum(1) / wrongs,
        "prr": (area - chance) / (kept_quality(*oracle, 1) - chance),
        "prr_half": (half - chance) / (kept_quality(*oracle, 0.5) - chance),
        "aurc": 1 - area,
    }


def calibration(
    confidence: Float[np.ndarray, " n"], correct: Bool[np.ndarray, " n"], bins: int
) -> Statistic:
    """Brier score and log loss of the rows that have a confidence, and how far ECE can be off.

    Resampling adds noise to each bin's gap, which ECE's absolute values turn into a bias. So "ece"
    is instead the gaps' summed change, which by the triangle inequality bounds the change in ECE.
    """
    known = ~np.isnan(confidence)
    gap = np.where(known, correct - confidence, 0)
    surprise = -np.log(np.maximum(1 - abs(gap), np.finfo(float).tiny))
    which = confidence_bins(np.nan_to_num(confidence), bins)
    totals = csc_array(np.stack([known, gap**2, surprise]).astype(np.float32))
    observed = np.bincount(which, gap, bins) / known.sum()

    def metrics(sums: np.ndarray) -> Draws:
        means = sums[:, 1:] / sums[:, :1]
        change = abs(means[:, 2:] - observed).sum(1)
        return {"brier": means[:, 0], "log_loss": means[:, 1], "ece": change}

    return Statistic(vstack([totals, _terms(which, gap, bins)], "csc"), metrics)


def deviations[Key](
    statistics: Mapping[Key, Statistic], groups: Int[np.ndarray, " n"], *, seed: int
) -> dict[Key, Draws]:
    """Each metric on each resample of whole groups, less its value on the rows as they are.

    All statistics see the same resamples. One on which a metric is undefined gives NaN.
    """
    found: dict[Key, list[Draws]] = {key: [] for key in statistics}
    with np.errstate(divide="ignore", invalid="ignore"):
        for counts in _counts(groups, seed):
            for key, (terms, metrics) in statistics.items():
                found[key].append(metrics(np.ascontiguousarray((terms @ counts).T, float)))
    return {
        key: {name: np.concatenate([chunk[name] for chunk in rest]) - own[name] for name in own}
        for key, (own, *rest) in found.items()
    }


def _counts(groups: np.ndarray, seed: int) -> Iterator[Float[np.ndarray, "n resamples"]]:
    """The rows as they are, and then chunks of resamples."""
    yield np.ones((len(groups), 1), np.float32)
    random, size = np.random.default_rng(seed), groups.max() + 1
    for _ in range(RESAMPLES // _CHUNK):
        drawn = [np.bincount(random.integers(size, size=size), None, size) for _ in range(_CHUNK)]
        yield np.ascontiguousarray(np.array(drawn, np.float32).T[groups])


def interval(name: str, value: float, deviation: Float[np.ndarray, " resamples"]) -> list[float]:
    """The percentile interval of a metric; for ECE, its value give or take the bound."""
    deviation = deviation[np.isfinite(deviation)]
    if name == "ece":
        offsets = np.quantile(deviation, LEVEL) * np.array([-1, 1])
    else:
        offsets = np.quantile(deviation, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    least = -np.inf if name.startswith("prr") else 0
    return np.clip(value + offsets, least, np.inf if name == "log_loss" else 1).tolist()


def simultaneous(
    effects: Float[np.ndarray, " tests"], deviation: Float[np.ndarray, "tests resamples"]
) -> tuple[Float[np.ndarray, " tests"], Float[np.ndarray, " tests"]]:
    """Two-sided p-values and intervals' half-widths that hold for all of the effects at once.

    Each standardised effect is compared with the largest standardised deviation of each resample
    (Westfall and Young 1993), so scores that nearly repeat each other cost little power.
    """
    deviation = deviation[:, np.isfinite(deviation).all(0)]
    error = np.maximum(deviation.std(1), 1e-9)  # two scores can give the same order
    largest = abs(deviation / error[:, None]).max(0)
    beyond = (largest >= abs(effects / error)[:, None] - 1e-6).sum(1)
    return (beyond + 1) / (len(largest) + 1), np.quantile(largest, LEVEL) * error
