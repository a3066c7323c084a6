"""What the entropy over meanings will be once all samples are drawn, given the first few."""

from functools import lru_cache

import numpy as np
from scipy.special import entr, gammaln, softmax

_FUTURES = 2000
# The concentrations of a Chinese restaurant process that are equally likely before any sample.
_CONCENTRATIONS = np.geomspace(0.1, 100, 31)


@lru_cache(maxsize=4096)
def forecast_entropy(sizes: tuple[int, ...], total: int) -> tuple[float, float]:
    """The mean and standard deviation of discrete semantic entropy at `total` samples, in nats.

    `sizes` are the meanings' counts so far. After n samples, the next one starts a new meaning with
    probability θ / (θ + n) and otherwise repeats one of them; θ is inferred from `sizes`. The
    futures are simulated from fixed random numbers, so this is a function of its arguments.

    Examples:
        >>> [round(x, 4) for x in forecast_entropy((5, 5), 10)]
        [0.6931, 0.0]
    """
    random, seen, theta = np.random.default_rng(0), sum(sizes), _CONCENTRATIONS
    likelihood = softmax(len(sizes) * np.log(theta) + gammaln(theta) - gammaln(theta + seen))
    theta = random.choice(theta, _FUTURES, p=likelihood)
    futures, meanings = np.arange(_FUTURES), np.zeros((_FUTURES, total), int)
    meanings[:, :seen] = np.repeat(range(len(sizes)), sizes)
    for n in range(seen, total):
        repeated = meanings[futures, random.integers(n, size=_FUTURES)]
        meanings[:, n] = np.where(random.random(_FUTURES) < theta / (theta + n), n, repeated)
    counts = np.zeros((_FUTURES, total))
    np.add.at(counts, (futures[:, None], meanings), 1)
    entropies = entr(counts / total).sum(-1)
    return float(entropies.mean()), float(entropies.std())
