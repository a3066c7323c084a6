"""Measures of disagreement other than mutual information.

Wimmer et al. (2023) point out that mutual information measures conflict rather than ignorance,
is capped by the log of the member count, and forces the aleatoric part down when it is high.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from bayes_uq.measures.decomposition import (
    Decomposition,
    decompose,
    decompose_variance,
    member_logits,
    members_agree,
    mixture_log_probs,
    non_negative,
)


@jax.jit
def reverse_mutual_information(
    logits: Float[ArrayLike, "members *batch classes"],
) -> Float[Array, "*batch"]:
    r"""$\tfrac1S \sum_s \mathrm{KL}(\bar p \| p_s)$ in nats (Malinin and Gales 2021).

    Unbounded, and infinite if one member rules out a class that another allows.

    Examples:
        >>> logits = jnp.log(jnp.array([[0.9, 0.1], [0.5, 0.5]]))
        >>> print(f"{reverse_mutual_information(logits):.4f}")
        0.1180
    """
    logits = member_logits(logits)
    log_mixture = mixture_log_probs(logits)
    ruled_out = jnp.isneginf(logits)
    d = jnp.where(ruled_out, 0.0, jax.nn.log_softmax(logits) - log_mixture)
    # expm1(d) has mean 0 under the mixture, and adding it makes every term non-negative.
    divergence = jnp.sum(jnp.exp(log_mixture) * (jnp.expm1(d) - d), -1).mean(0)
    finite = jnp.where(members_agree(logits), 0.0, non_negative(divergence))
    return jnp.where(members_agree(ruled_out), finite, jnp.inf)


@jax.jit
def expected_pairwise_kl(
    logits: Float[ArrayLike, "members *batch classes"],
) -> Float[Array, "*batch"]:
    r"""$\tfrac1{S^2} \sum_{s,t} \mathrm{KL}(p_s \| p_t)$ in nats (Malinin and Gales 2021).

    It equals mutual information plus its reverse, so no pairs are formed.

    Examples:
        >>> print(f"{expected_pairwise_kl(jnp.log(jnp.array([[0.9, 0.1], [0.5, 0.5]]))):.4f}")
        0.2197
    """
    return decompose(logits).epistemic + reverse_mutual_information(logits)


@jax.jit
def decompose_labelwise(logits: Float[ArrayLike, "members *batch classes"]) -> Decomposition:
    r"""The variance of each class's indicator, split and summed over classes (Sale et al. 2024).

    $$ 1 - \sum_c \bar p_c^2
       = \tfrac1S \sum_{s,c} p_{sc} (1 - p_{sc}) + \sum_c \mathrm{Var}_s(p_{sc}) $$

    Examples:
        >>> u = decompose_labelwise(jnp.log(jnp.array([[0.9, 0.1], [0.5, 0.5]])))
        >>> print(f"{u.total:.2f} = {u.aleatoric:.2f} + {u.epistemic:.2f}")
        0.42 = 0.34 + 0.08
    """
    logits = member_logits(logits)
    p = jax.nn.softmax(logits)
    per_class = decompose_variance(p, p * (1 - p))
    aleatoric = non_negative(per_class.aleatoric.sum(-1))
    epistemic = jnp.where(members_agree(logits), 0.0, per_class.epistemic.sum(-1))
    return Decomposition(aleatoric + epistemic, aleatoric, epistemic)


@jax.jit
def variation_ratio(logits: Float[ArrayLike, "members *batch classes"]) -> Float[Array, "*batch"]:
    """The share of members whose top class is not the most common top class.

    Examples:
        >>> print(variation_ratio(jnp.array([[1.0, 0], [2, 0], [3, 0], [0, 1]])))
        0.25
    """
    votes = member_logits(logits).argmax(-1)
    dissent = jnp.sum(votes[:, None] != votes[None], 0).min(0)
    return dissent.astype(jnp.float32) / len(votes)
