"""Uncertainty of token sequences, held in padded arrays.

A `mask` is true on an answer's tokens, its end token included. Whatever lies outside it, even NaN,
has no effect. A mean over no tokens is NaN.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bayes_uq.errors import InputError
from bayes_uq.measures.decomposition import Decomposition, decompose, member_logits, non_negative

# Stands in for log 0, so that a prefix which every member rules out still leaves them weights.
_IMPOSSIBLE = -1e4


def _full_mask(mask: ArrayLike | None, shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(jnp.asarray(True if mask is None else mask, bool), shape)


def _sum_and_mean(values: ArrayLike, mask: ArrayLike | None) -> tuple[Array, Array]:
    values = jnp.asarray(values, jnp.float32)
    mask = _full_mask(mask, values.shape)
    total = jnp.where(mask, values, 0.0).sum(-1)
    return total, total / mask.sum(-1)


@jax.jit
def decompose_tokens(
    logits: Float[ArrayLike, "members *batch length vocab"],
    tokens: Int[ArrayLike, "*batch length"],
    *,
    mask: Bool[ArrayLike, "*batch length"] | None = None,
) -> Decomposition:
    r"""`decompose` each next-token distribution along a sequence, in nats; 0 outside `mask`.

    `logits[s, ..., t, :]` is the distribution that member `s` gives `tokens[..., t]`. The mixture
    over whole sequences, $P(y) = \tfrac1S \sum_s \prod_t p_s(y_t | y_{<t})$, weights each member
    by its likelihood of the prefix, $w_s \propto p_s(y_{<t})$ (Malinin and Gales 2021). For equal
    weights at every step, their product of averages, call `decompose(logits)`.

    Examples:
        >>> logits = jnp.log(jnp.array([[[0.9, 0.1]] * 2, [[0.1, 0.9]] * 2]))
        >>> [f"{x:.4f}" for x in decompose_tokens(logits, jnp.array([0, 0])).epistemic]
        ['0.3681', '0.1463']
    """
    logits, tokens = member_logits(logits), jnp.asarray(tokens)
    if tokens.ndim == 0 or tokens.shape != logits.shape[1:-1]:
        raise InputError(
            "Expected logits [members, ..., length, vocab] and tokens [..., length], "
            f"got {logits.shape} and {tokens.shape}."
        )
    mask = _full_mask(mask, tokens.shape)
    logits = jnp.where(mask[..., None], logits, 0.0)
    ids = jnp.where(mask, tokens, 0)[None, ..., None]
    chosen = jnp.take_along_axis(logits, ids, -1)[..., 0] - jax.nn.logsumexp(logits, -1)
    chosen = jnp.maximum(chosen, _IMPOSSIBLE)
    # Only ratios between members matter, and small sums keep their precision on long sequences.
    through = jnp.cumsum(chosen - jax.lax.stop_gradient(chosen.max(0)), -1)
    before = jnp.roll(through, 1, -1).at[..., :1].set(0.0)
    parts = decompose(logits, log_weights=before)
    return Decomposition(*(jnp.where(mask, part, 0.0) for part in parts))


@jax.jit
def decompose_sequence(
    logits: Float[ArrayLike, "members *batch length vocab"],
    tokens: Int[ArrayLike, "*batch length"],
    *,
    mask: Bool[ArrayLike, "*batch length"] | None = None,
) -> Decomposition:
    """`decompose_tokens` summed over the sequence, in nats.

    Averaged over sequences sampled from the mixture, this is the exact decomposition of the
    distribution over sequences. On a greedy answer it is a score, not an unbiased estimate.

    Examples:
        >>> logits = jnp.log(jnp.array([[[0.9, 0.1]] * 2, [[0.1, 0.9]] * 2]))
        >>> u = decompose_sequence(logits, jnp.array([0, 0]))
        >>> print(f"{u.total:.4f} {u.epistemic:.4f}")
        1.1645 0.5144
    """
    return Decomposition(*(part.sum(-1) for part in decompose_tokens(logits, tokens, mask=mask)))


@jax.jit
def sequence_nll(
    log_probs: Float[ArrayLike, "*batch length"],
    *,
    mask: Bool[ArrayLike, "*batch length"] | None = None,
) -> Float[Array, "*batch"]:
    r"""$-\sum_t \log p(y_t | y_{<t})$ in nats, from the chosen tokens' log-probabilities.

    Examples:
        >>> print(sequence_nll(jnp.array([-0.5, -1.5])))
        2.0
    """
    total, _ = _sum_and_mean(log_probs, mask)
    return non_negative(-total)


@jax.jit
def perplexity(
    log_probs: Float[ArrayLike, "*batch length"],
    *,
    mask: Bool[ArrayLike, "*batch length"] | None = None,
) -> Float[Array, "*batch"]:
    """The exponential of the mean negative log-probability of the chosen tokens; at least 1.

    Examples:
        >>> print(f"{perplexity(jnp.log(jnp.array([0.5, 0.125]))):.2f}")
        4.00
    """
    _, mean = _sum_and_mean(log_probs, mask)
    return jnp.exp(non_negative(-mean))


@jax.jit
def mean_token_entropy(
    entropies: Float[ArrayLike, "*batch length"],
    *,
    mask: Bool[ArrayLike, "*batch length"] | None = None,
) -> Float[Array, "*batch"]:
    """The mean over positions of the next-token entropies, `entropy(logits)`, in nats.

    Examples:
        >>> print(mean_token_entropy(jnp.array([1.0, 2, 9]), mask=jnp.array([True, True, False])))
        1.5
    """
    _, mean = _sum_and_mean(entropies, mask)
    return non_negative(mean)


@partial(jax.jit, static_argnames="length_normalised")
def predictive_entropy(
    log_probs: Float[ArrayLike, "*batch samples length"],
    *,
    mask: Bool[ArrayLike, "*batch samples length"] | None = None,
    length_normalised: bool = False,
) -> Float[Array, "*batch"]:
    r"""The Monte Carlo entropy $-\tfrac1m \sum_i \log p(s_i)$ of sampled answers, in nats.

    Keep duplicate samples. The estimate is unbiased when they are drawn at temperature 1 without
    truncation. `length_normalised` divides each term by its length (Malinin and Gales 2021).

    Examples:
        >>> print(predictive_entropy(jnp.array([[-0.5, -1.5], [-1.0, -3.0]])))
        3.0
    """
    total, mean = _sum_and_mean(log_probs, mask)
    return non_negative(-(mean if length_normalised else total).mean(-1))


@jax.jit
def token_sar(
    log_probs: Float[ArrayLike, "*batch length"],
    relevance: Float[ArrayLike, "*batch length"],
    *,
    mask: Bool[ArrayLike, "*batch length"] | None = None,
) -> Float[Array, "*batch"]:
    """The tokens' negative log-probabilities, averaged by their relevance (Duan et al. 2024).

    If no token is relevant, all count equally.

    Examples:
        >>> print(token_sar(jnp.array([-1.0, -5.0]), jnp.array([0.75, 0.25])))
        2.0
    """
    total, _ = _sum_and_mean(relevance, mask)
    weighted, _ = _sum_and_mean(jnp.multiply(relevance, log_probs), mask)
    _, mean = _sum_and_mean(log_probs, mask)
    return non_negative(-jnp.where(total > 0, weighted / jnp.where(total > 0, total, 1), mean))
