"""From logits to tokens and their statistics, on the device, so that no logits are kept."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from bayes_uq.generation.options import Sampling
from bayes_uq.measures.decomposition import decompose

_Either = Array | np.ndarray  # made on the host, read on the device
SAMPLE, GREEDY = -1, -2
_BLOCK = 256
_NEVER = -1e30  # finite, so that its probability times itself is 0


class Picks(NamedTuple):
    """The tokens wanted from some rows of logits. Several picks can share a row.

    Attributes:
        token: A given id, `SAMPLE` or `GREEDY`.
        uniforms: The randomness of a sampled token.
    """

    row: Int[_Either, " picks"]
    member: Int[_Either, " picks"]
    token: Int[_Either, " picks"]
    uniforms: Float[_Either, "picks 2"]


class History(NamedTuple):
    """What came before each pick, for weighting the members. Pick `i` must be of row `i`.

    Attributes:
        log_likelihood: Each member's, of the tokens that are already scored.
        precedes: Whether pick `i` is an earlier token of the same sequence as pick `j`.
    """

    log_likelihood: Float[_Either, "members picks"]
    precedes: Bool[_Either, "picks picks"]


class Readout(NamedTuple):
    """Per pick: see `Completion`."""

    token: Int[Array, " picks"]
    log_probs: Float[Array, "picks members"]
    entropy: Float[Array, " picks"]
    uncertainty: Float[Array, "picks 3"] | None
    top: tuple[Float[Array, "picks k"], Int[Array, "picks k"]] | None  # log-probabilities, ids


def read_out(
    logits: Float[Array, "members rows vocab"],
    picks: Picks,
    history: History | None,
    sampling: Sampling,
    alternatives: int = 0,
) -> Readout:
    """Choose each pick's token, and score it under every member."""
    padding = [(0, 0), (0, 0), (0, -logits.shape[-1] % _BLOCK)]
    blocks = jnp.pad(logits, padding, constant_values=_NEVER)
    blocks = blocks.reshape(*logits.shape[:2], -1, _BLOCK)
    # Searching blocks and then one block is far cheaper than an argmax or a sum along the whole.
    block_peaks = blocks.max(-1)
    peak = block_peaks.max(-1)
    shifted = blocks - peak[..., None, None]
    # One exp serves the normaliser, the entropy and, by default, the sampling.
    unnormalised = jnp.exp(shifted)
    normaliser = unnormalised.sum(-1).sum(-1)
    log_normaliser = jnp.log(normaliser)
    entropy = log_normaliser - (unnormalised * shifted).sum(-1).sum(-1) / normaliser
    weights = sampling_weights(shifted, sampling)

    at = picks.member, picks.row
    block = block_peaks[at].argmax(-1)
    greedy = block * _BLOCK + blocks[*at, block].argmax(-1)
    block = _inverse_cdf(weights.sum(-1)[at], picks.uniforms[:, 0])
    sampled = block * _BLOCK + _inverse_cdf(weights[*at, block], picks.uniforms[:, 1])
    token = jnp.select(
        [picks.token == GREEDY, picks.token == SAMPLE], [greedy, sampled], picks.token
    )

    log_probs = logits[:, picks.row, token] - peak[:, picks.row] - log_normaliser[:, picks.row]
    uncertainty = None
    if history is not None:
        earlier = jnp.where(history.precedes, log_probs[..., None], 0).sum(1)
        uncertainty = jnp.stack(decompose(logits, log_weights=history.log_likelihood + earlier), -1)
    top = None
    if alternatives:  # the k likeliest tokens lie in the k blocks with the highest peaks
        _, best = jax.lax.top_k(block_peaks[at], min(alternatives, blocks.shape[-2]))
        candidates = shifted[picks.member[:, None], picks.row[:, None], best]
        values, places = jax.lax.top_k(candidates.reshape(len(best), -1), alternatives)
        ids = jnp.take_along_axis(best, places // _BLOCK, -1) * _BLOCK + places % _BLOCK
        top = values - log_normaliser[at][:, None], ids
    return Readout(token, log_probs.T, entropy[at], uncertainty, top)


def sampling_weights(
    shifted: Float[Array, "*rows blocks block"], sampling: Sampling
) -> Float[Array, "*rows blocks block"]:
    """Unnormalised probabilities to sample with, from logits whose largest is 0."""
    weights = jnp.exp(shifted if sampling.temperature == 1 else shifted / sampling.temperature)
    if sampling.top_k is not None:
        weights = _keep_largest(weights, jnp.ones_like(weights), sampling.top_k)
    if sampling.top_p < 1:
        mass = sampling.top_p * weights.sum((-2, -1), keepdims=True)
        weights = _keep_largest(weights, weights, mass)
    return weights


def _keep_largest(weights: Array, measure: Array, wanted: Array | float) -> Array:
    """Zero all but the fewest largest weights whose `measure` adds up to `wanted`; ties stay.

    Positive floats are ordered as their bits are, so the threshold is found bit by bit. That is
    exact, and much faster than sorting a vocabulary.
    """
    bits = jax.lax.bitcast_convert_type(weights, jnp.int32)

    def refine(step: Array, threshold: Array) -> Array:
        raised = threshold | (1 << (29 - step))  # no weight exceeds 1, so the top bits are 0
        enough = jnp.where(bits >= raised, measure, 0).sum((-2, -1), keepdims=True) >= wanted
        return jnp.where(enough, raised, threshold).astype(jnp.int32)

    threshold = jax.lax.fori_loop(0, 30, refine, jnp.zeros_like(bits[..., :1, :1]))
    return jnp.where(bits >= threshold, weights, 0)


def _inverse_cdf(weights: Float[Array, "picks n"], uniform: Float[_Either, " picks"]) -> Array:
    # A parallel cumulative sum can rise by rounding alone, so zero weights are struck out.
    cumulative = jnp.where(weights > 0, jnp.cumsum(weights, -1), -1)
    return (cumulative >= uniform[:, None] * cumulative.max(-1, keepdims=True)).argmax(-1)
