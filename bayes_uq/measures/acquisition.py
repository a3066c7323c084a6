"""Which inputs are worth a label, from the logits of a posterior's members.

The search skips most of the work, and compiling would take longer than the rest, so this runs on
the host.
"""

import math
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray
from scipy.special import log_softmax, softmax

from bayes_uq.errors import InputError

Logits = Float[np.ndarray, "members pool classes"]

_ENTRIES = 2**18  # of one step's largest array, which then stays in the cache
_TINY = 1e-18
_SATURATED = 0.01  # nats left to learn about which member is right


def stochastic_batch(
    scores: Float[np.ndarray, " pool"],
    count: int,
    *,
    key: PRNGKeyArray,
    kind: str = "power",
    beta: float = 1.0,
) -> Int[np.ndarray, " count"]:
    """Draw `count` places without replacement, the high scores more often (Kirsch et al. 2023).

    The weights are `score^β` for "power", `exp(β score)` for "softmax" and `rank^-β` for "rank".

    Examples:
        >>> stochastic_batch(np.r_[0.1, 0.9, 0.5], 2, key=jax.random.key(0), beta=1e3).tolist()
        [1, 2]
    """
    scores = np.asarray(scores, np.float64)
    if scores.ndim != 1 or np.isnan(scores).any():
        raise InputError("Give one score for each input, with no NaN.")
    _check_count(count, len(scores))
    random = _generator(key)
    if kind == "power":
        scores = np.log(np.maximum(scores, 1e-300))
    elif kind == "rank":
        scores = -np.log1p(np.argsort(np.lexsort((random.random(len(scores)), -scores))))
    elif kind != "softmax":
        raise InputError(f"kind must be power, softmax or rank, not {kind!r}.")
    return np.argsort(-beta * scores - random.gumbel(size=len(scores)))[:count]


def batch_bald(
    logits: Logits, count: int, *, key: PRNGKeyArray, labellings: int = 512
) -> tuple[Int[np.ndarray, " count"], Float[np.ndarray, " count"]]:
    """The batch whose labels tell most about the members, picked greedily (Kirsch et al. 2019).

    A pick's gain is `I(y; member | the earlier picks' labels)`. The batch's labellings are
    enumerated while there are at most `labellings`, and after that so many are sampled. Gains only
    fall as the batch grows, so an input is looked at again only if its last gain could still win.

    The gains add up to `log(members)` at most. Once they have, further picks would be arbitrary, so
    a new batch is begun among the inputs that are left.

    Returns:
        The places of the picks, in order, and the gain of each in nats.

    Examples:
        >>> first = np.array([[1, 1, 0.9], [1, 1, 0.1], [0, 0, 0.9], [0, 0, 0.1]])
        >>> logits = np.log(np.stack([first, 1 - first], -1) + 1e-30)
        >>> picks, gains = batch_bald(logits, 2, key=jax.random.key(0))
        >>> picks.tolist(), f"{gains.sum():.4f}"
        ([0, 2], '1.0612')
    """
    logits, random = np.asarray(logits), _generator(key)
    if logits.ndim != 3 or len(logits) < 2 or labellings < 1:
        raise InputError(
            f"BatchBALD takes logits [members, pool, classes] of two or more members, not "
            f"{logits.shape}, and at least 1 labelling."
        )
    members, pool, classes = logits.shape
    _check_count(count, pool)
    prior = np.ones(1), np.full((1, members), 1 / members)
    parts = [_gains(logits[:, chunk], *prior) for chunk in _chunks(pool, members * classes)]
    bald = np.concatenate(parts)
    if not np.isfinite(bald).all():
        raise InputError("The logits are not finite.")

    picks, gains = np.empty(count, int), np.empty(count)
    bounds, start = bald.copy(), 0
    for n in range(count):
        if n > start:
            weights, beliefs = _beliefs(logits[:, picks[start:n]], labellings, random)
            if -weights @ np.sum(beliefs * np.log(beliefs + 1e-30), 1) < _SATURATED:
                bounds, start = bald.copy(), n
        best = int(bounds.argmax()) if n == start else _refresh(bounds, logits, weights, beliefs)
        picks[n], gains[n] = best, max(bounds[best], 0)
        bounds[best] = bald[best] = -np.inf
    return picks, gains


def _refresh(bounds: np.ndarray, logits: Logits, weights: np.ndarray, beliefs: np.ndarray) -> int:
    """The input of highest gain. The gains that had to be computed replace their `bounds`."""
    members, _, classes = logits.shape
    order = np.argsort(-bounds)[: np.isfinite(bounds).sum()]
    best, most = -1, -math.inf
    for part in _chunks(len(order), max(len(weights), members) * classes):
        chunk = order[part]
        if bounds[chunk[0]] <= most:
            break
        bounds[chunk] = found = _gains(logits[:, chunk], weights, beliefs)
        if found.max() > most:
            best, most = chunk[found.argmax()], found.max()
    return int(best)


def _gains(
    logits: Float[np.ndarray, "members inputs classes"],
    weights: Float[np.ndarray, " labellings"],
    beliefs: Float[np.ndarray, "labellings members"],
) -> Float[np.ndarray, " inputs"]:
    """The mean over labellings of each input's BALD, with the members weighted as they say."""
    weights, beliefs = weights.astype(np.float32), beliefs.astype(np.float32)
    # Subnormal numbers would slow the product down.
    beliefs, members = np.maximum(beliefs, _TINY), softmax(logits.astype(np.float32), -1)
    members = np.maximum(members, _TINY).reshape(len(logits), -1)
    mixtures = beliefs @ members
    terms = weights @ beliefs @ (members * np.log(members)) - weights @ (
        mixtures * np.log(mixtures)
    )
    return terms.reshape(logits.shape[1:]).sum(-1)


def _beliefs(
    logits: Logits, most: int, random: np.random.Generator
) -> tuple[Float[np.ndarray, " labellings"], Float[np.ndarray, "labellings members"]]:
    """Labellings of a batch: the weight of each, and each member's probability given it."""
    members, picks, classes = logits.shape
    shifted = np.maximum(logits - logits.max(-1, keepdims=True), -200, dtype=np.float64)
    log_p = log_softmax(shifted, -1)
    if exact := classes**picks <= most:
        labels = np.stack(np.unravel_index(np.arange(classes**picks), (classes,) * picks), 1)
    else:  # the members take turns, which is less noisy than drawing them
        turns = np.resize(random.permutation(members), most)
        below = np.exp(log_p).cumsum(-1)[turns, :, :-1]
        labels = (below < random.random((most, picks, 1))).sum(-1)
    joint = log_p[:, np.arange(picks), labels].sum(-1).T
    peak = joint.max(1, keepdims=True)
    scaled = np.exp(joint - peak)
    weights = np.exp(peak[:, 0]) * scaled.mean(1) if exact else np.full(most, 1 / most)
    return weights, scaled / scaled.sum(1, keepdims=True)


def _chunks(count: int, entries: int) -> Iterator[slice]:
    """Runs of inputs that each need this many entries."""
    size = max(_ENTRIES // entries, 1)
    return (slice(start, start + size) for start in range(0, count, size))


def _check_count(count: int, pool: int) -> None:
    if not 1 <= count <= pool:
        raise InputError(f"The pool has {pool} inputs, so {count} cannot be picked.")


def _generator(key: PRNGKeyArray) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))
