"""Total uncertainty split into an aleatoric and an epistemic part.

Members (posterior draws) are always the first axis and classes the last. Logits and
log-probabilities are interchangeable, `-inf` rules a class out, and the arithmetic is float32.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from bayes_uq.errors import InputError

# exp() of this is exactly 0 in float32, so it stands in for -inf without making 0 * inf.
_LOG_ZERO = -200.0
# d e^d - (e^d - 1) = d^2 sum_{n>=2} (n - 1) d^(n-2) / n!, to float32 precision for |d| < 1/2.
_KL_SERIES = [(n - 1) / math.factorial(n) for n in range(8, 1, -1)]
_MANY_CLASSES = 4096


class Decomposition(NamedTuple):
    """Uncertainty and its two parts: `total = aleatoric + epistemic`."""

    total: Float[Array, "*batch"]
    aleatoric: Float[Array, "*batch"]
    epistemic: Float[Array, "*batch"]


def non_negative(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Turn `-0.0` and negative rounding error into `0.0`. NaN stays NaN."""
    return jnp.where(x <= 0, 0.0, x)


def member_logits(logits: ArrayLike) -> Float[Array, "members *batch classes"]:
    """`logits` in float32, once its shape is known to hold members and classes."""
    logits = jnp.asarray(logits, jnp.float32)
    if logits.ndim < 2 or logits.shape[0] == 0:
        raise InputError(
            f"Expected logits of shape [members, ..., classes], got {logits.shape}. "
            "For a single model, pass logits[None]."
        )
    if logits.shape[-1] < 2:
        raise InputError(
            f"Logits of shape {logits.shape} have fewer than two classes, so their softmax is "
            "constant. For one sigmoid output, use decompose_bernoulli(logits[..., 0])."
        )
    return logits


def members_agree(logits: Float[Array, "members *batch classes"]) -> Bool[Array, "*batch"]:
    """Where all members are identical, so that any divergence computed is rounding error."""
    return jnp.all(logits == logits[0], axis=(0, -1))


def _log_weights(log_weights: ArrayLike | None, shape: tuple[int, ...]) -> Array:
    """Normalised log-weights that broadcast against `shape`, which is [members, *batch]."""
    given = jnp.zeros(shape[0]) if log_weights is None else jnp.asarray(log_weights)
    if given.shape == shape[:1]:
        given = given.reshape(shape[:1] + (1,) * (len(shape) - 1))
    fits = given.ndim == len(shape) and given.shape[0] == shape[0]
    if not fits or any(n not in (1, size) for n, size in zip(given.shape, shape, strict=True)):
        raise InputError(
            f"log_weights has shape {given.shape}; expected {shape[:1]} or {shape}, "
            "the shape of the logits without their class axis."
        )
    return jax.nn.log_softmax(given.astype(jnp.float32), axis=0)


def _softmax(logits: Array) -> tuple[Array, Array]:
    """Probabilities and their (finite) logarithms, from a single exp over the array."""
    peak = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    shifted = jnp.maximum(logits - peak, _LOG_ZERO)
    unnormalised = jnp.exp(shifted)
    normaliser = unnormalised.sum(-1, keepdims=True)
    return unnormalised * (1 / normaliser), shifted - jnp.log(normaliser)


@jax.jit
def entropy(logits: Float[ArrayLike, "*batch classes"]) -> Float[Array, "*batch"]:
    r"""Shannon entropy $-\sum_c p_c \log p_c$ of `softmax(logits)`, in nats.

    Examples:
        >>> print(f"{entropy(jnp.zeros(4)):.4f}")
        1.3863
    """
    p, log_p = _softmax(jnp.asarray(logits, jnp.float32))
    return non_negative(-jnp.sum(p * log_p, -1))


@jax.jit
def mixture_log_probs(
    logits: Float[ArrayLike, "members *batch classes"],
    *,
    log_weights: Float[ArrayLike, "members ..."] | None = None,
) -> Float[Array, "*batch classes"]:
    r"""The posterior predictive $\log \sum_s w_s p_s$, a mean of probabilities, not of logits.

    `log_weights` is as in `decompose`.

    Examples:
        >>> logits = jnp.log(jnp.array([[0.9, 0.1], [0.5, 0.5]]))
        >>> [f"{p:.2f}" for p in jnp.exp(mixture_log_probs(logits))]
        ['0.70', '0.30']
    """
    logits = member_logits(logits)
    joint = jax.nn.log_softmax(logits) + _log_weights(log_weights, logits.shape[:-1])[..., None]
    ruled_out = jnp.all(jnp.isneginf(joint), 0)  # logsumexp has a NaN gradient there
    return jnp.where(ruled_out, -jnp.inf, jax.nn.logsumexp(jnp.where(ruled_out, 0, joint), 0))


def _decompose(logits: Array, weights: Array) -> Decomposition:
    p, log_p = _softmax(logits)
    mixture = jnp.einsum("s...,s...c->...c", weights, p, precision="highest")
    d = log_p - jnp.log(jnp.maximum(mixture, jnp.finfo(jnp.float32).tiny))
    # p d - (p - mixture) cancels as d -> 0. Its series does not, and needs no second exp.
    series = mixture * d * d * jnp.polyval(jnp.array(_KL_SERIES, jnp.float32), d)
    divergence = jnp.where(jnp.abs(d) < 0.5, series, p * d - (p - mixture)).sum(-1)
    epistemic = jnp.where(members_agree(logits), 0.0, non_negative((weights * divergence).sum(0)))
    aleatoric = non_negative(-jnp.sum(weights * jnp.sum(p * log_p, -1), 0))
    return Decomposition(aleatoric + epistemic, aleatoric, epistemic)


def _decompose_by_row(logits: Array, weights: Array) -> Decomposition:
    """One row at a time, so that a vocabulary's intermediate arrays stay in the CPU's cache."""
    members, *batch, classes = logits.shape
    rows = logits.reshape(members, -1, classes).swapaxes(0, 1), weights.reshape(members, -1).T
    parts = jax.lax.map(lambda row: _decompose(*row), rows)
    return Decomposition(*(part.reshape(batch) for part in parts))


@jax.jit
def decompose(
    logits: Float[ArrayLike, "members *batch classes"],
    *,
    log_weights: Float[ArrayLike, "members ..."] | None = None,
) -> Decomposition:
    r"""Split the entropy of the members' mixture $\bar p = \sum_s w_s p_s$, in nats.

    $$ H(\bar p) = \sum_s w_s H(p_s) + \sum_s w_s \mathrm{KL}(p_s \| \bar p) $$

    The first term is aleatoric. The second, the mutual information between prediction and
    member, is epistemic (Depeweg et al. 2018). It is a sum of non-negative terms rather than a
    difference of entropies, so it stays accurate when tiny, and is 0.0 for identical members.

    Args:
        logits: Logits or log-probabilities, members first and classes last.
        log_weights: Unnormalised, of shape [members] or [members, *batch]. Equal by default.

    Examples:
        >>> u = decompose(jnp.log(jnp.array([[0.9, 0.1], [0.5, 0.5]])))
        >>> print(f"{u.total:.4f} = {u.aleatoric:.4f} + {u.epistemic:.4f}")
        0.6109 = 0.5091 + 0.1017
    """
    logits = member_logits(logits)
    weights = jnp.exp(_log_weights(log_weights, logits.shape[:-1]))
    weights = jnp.broadcast_to(weights, logits.shape[:-1])
    if logits.ndim == 2 or logits.shape[-1] < _MANY_CLASSES:
        return _decompose(logits, weights)
    return jax.lax.platform_dependent(logits, weights, cpu=_decompose_by_row, default=_decompose)


@jax.jit
def decompose_bernoulli(logits: Float[ArrayLike, "members *batch"]) -> Decomposition:
    """`decompose` for sigmoid outputs: each entry is the log-odds of its own yes-or-no label.

    Examples:
        >>> u = decompose_bernoulli(jnp.log(jnp.array([9, 1 / 9])))
        >>> print(f"{u.total:.4f} = {u.aleatoric:.4f} + {u.epistemic:.4f}")
        0.6931 = 0.3251 + 0.3681
    """
    logits = jnp.asarray(logits, jnp.float32)
    return decompose(jax.nn.log_sigmoid(jnp.stack([-logits, logits], -1)))


@jax.jit
def decompose_variance(
    means: Float[ArrayLike, "members *batch"],
    variances: Float[ArrayLike, "..."] | None = None,
) -> Decomposition:
    r"""Split a regression's predictive variance, in the target's units squared.

    $$ \mathrm{Var}(y) = \tfrac1S \sum_s \sigma_s^2 + \tfrac1S \sum_s (\mu_s - \bar\mu)^2 $$

    is the law of total variance: aleatoric plus epistemic (Depeweg et al. 2018). `variances`
    is a scalar or has as many axes as `means`; without it the aleatoric part is 0.

    Examples:
        >>> u = decompose_variance(jnp.array([10000.0, 10001.0]), jnp.array([1.0, 3.0]))
        >>> print(u.total, u.aleatoric, u.epistemic)
        2.25 2.0 0.25
    """
    means = jnp.asarray(means, jnp.float32)
    noise = jnp.asarray(0.0 if variances is None else variances, jnp.float32)
    if means.ndim == 0 or means.shape[0] == 0:
        raise InputError(f"Expected means of shape [members, ...], got {means.shape}.")
    if noise.ndim not in (0, means.ndim):  # broadcasting would pair members with examples
        raise InputError(
            f"variances has shape {noise.shape} and means {means.shape}. Give a scalar, or the "
            "same number of axes with members first; an axis of length 1 is repeated."
        )
    aleatoric = jnp.broadcast_to(noise, means.shape).mean(0)
    epistemic = jnp.var(means - means[0], 0)  # the shift makes identical members give 0.0
    return Decomposition(aleatoric + epistemic, aleatoric, epistemic)
