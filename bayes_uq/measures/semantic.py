"""How sampled answers spread over meanings."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from bayes_uq.measures.decomposition import Decomposition, decompose, non_negative


@jax.jit
def semantic_entropy(
    log_likelihoods: Float[ArrayLike, "*batch samples"],
    clusters: Int[ArrayLike, "*batch samples"],
) -> Float[Array, "*batch"]:
    r"""$-\sum_c p_c \log p_c$ in nats, with $p_c = \sum_{i \in c} \mathrm{softmax}(\ell)_i$.

    Farquhar et al. (2024) take $\ell_i$ to be sample $i$'s mean token log-probability, and keep
    duplicates. Samples with equal `clusters` share a meaning; the labels may be any integers.
    A sample with $\ell_i = -\infty$ is left out, which serves for padding.

    Examples:
        >>> likelihoods = jnp.array([0.6, 0.6, 0.6, 0.3, 0.1])
        >>> print(f"{semantic_entropy(jnp.log(likelihoods), jnp.array([0, 0, 0, 0, 1])):.4f}")
        0.1849
    """
    weights = jax.nn.softmax(jnp.asarray(log_likelihoods, jnp.float32))
    clusters = jnp.asarray(clusters)
    same = clusters[..., :, None] == clusters[..., None, :]
    inside = jnp.where(same, weights[..., None, :], 0.0).sum(-1)
    outside = jnp.where(same, 0.0, weights[..., None, :]).sum(-1)
    inside = jnp.maximum(inside, jnp.finfo(jnp.float32).tiny)
    # inside + outside is 1 only up to rounding; dividing by it makes one meaning give 0.0.
    return non_negative(jnp.sum(weights * (jnp.log(inside + outside) - jnp.log(inside)), -1))


@jax.jit
def discrete_semantic_entropy(clusters: Int[ArrayLike, "*batch samples"]) -> Float[Array, "*batch"]:
    """`semantic_entropy` with each meaning's share of the samples as its probability, in nats.

    Examples:
        >>> print(f"{discrete_semantic_entropy(jnp.array([0, 0, 0, 0, 1])):.4f}")
        0.5004
    """
    clusters = jnp.asarray(clusters)
    sizes = jnp.sum(clusters[..., :, None] == clusters[..., None, :], -1)
    others = (clusters.shape[-1] - sizes).astype(jnp.float32)
    # Sorted, so that equal cluster sizes tie exactly in whatever order the samples came.
    return jnp.sort(jnp.log1p(others / sizes)).mean(-1)


@jax.jit
def decompose_meanings(
    log_likelihoods: Float[ArrayLike, "members samples"], clusters: Int[ArrayLike, " samples"]
) -> Decomposition:
    r"""Split the entropy over meanings into an aleatoric and an epistemic part, in nats.

    Every member draws equally many samples, and every member scores them all. The pool is then a
    sample from the mixture $q = \tfrac1M \sum_m p_m$, and importance weights give each member's
    distribution over meanings:

    $$ \hat p_m(c) \propto \sum_{i \in c} p_m(y_i) / q(y_i) $$

    `decompose` splits those. Identical members have equal weights, and so no epistemic part,
    whichever of them happened to draw what.

    Args:
        log_likelihoods: Of whole samples, drawn at temperature 1. Keep duplicates.
        clusters: Equal for samples that share a meaning, and from 0 to `samples - 1`.

    Examples:
        >>> likelihoods = jnp.array([[0.9, 0.1], [0.1, 0.9]])
        >>> u = decompose_meanings(jnp.log(likelihoods), jnp.array([0, 1]))
        >>> print(f"{u.total:.4f} = {u.aleatoric:.4f} + {u.epistemic:.4f}")
        0.6931 = 0.3251 + 0.3681
    """
    log_weights = jax.nn.log_softmax(jnp.asarray(log_likelihoods, jnp.float32), axis=0)
    clusters = jnp.asarray(clusters)
    belongs = clusters == jnp.arange(len(clusters))[:, None]
    return decompose(jax.nn.logsumexp(jnp.where(belongs, log_weights[:, None], -jnp.inf), -1))


@jax.jit
def sentence_sar(
    log_likelihoods: Float[ArrayLike, "*batch m"],
    similarity: Float[ArrayLike, "*batch m m"],
    *,
    temperature: float = 0.001,
) -> Float[Array, "*batch"]:
    r"""$-\tfrac1m \sum_i \log(p_i + \sum_{j \ne i} g_{ij} p_j / t)$ (Duan et al. 2024).

    Samples lend their probability to similar ones. It is no entropy, and usually negative.

    Examples:
        >>> print(f"{sentence_sar(jnp.array([-900.0, -902.0]), jnp.eye(2)):.1f}")
        901.0
    """
    log_p, g = jnp.asarray(log_likelihoods, jnp.float32), jnp.asarray(similarity, jnp.float32)
    log_weights = jnp.where(jnp.eye(g.shape[-1], dtype=bool), 0.0, jnp.log(g / temperature))
    return -jax.nn.logsumexp(log_weights + log_p[..., None, :], -1).mean(-1)


@jax.jit
def semantic_density(
    log_likelihoods: Float[ArrayLike, "*batch m"], kernel: Float[ArrayLike, "*batch m"]
) -> Float[Array, "*batch"]:
    """An answer's mean `kernel` with distinct references, weighted by their likelihoods: 0 to 1.

    Qiu and Miikkulainen (2024) take mean token log-probabilities. One of -inf is left out.
    """
    return jnp.sum(jax.nn.softmax(jnp.asarray(log_likelihoods, jnp.float32)) * kernel, -1)


@jax.jit
def eigenscore(
    states: Float[ArrayLike, "*batch m width"], *, alpha: float = 0.001
) -> Float[Array, "*batch"]:
    r"""$\tfrac1m \log\det(Z Z^\top + \alpha I)$, each row of Z less its mean (Chen et al. 2024).

    Examples:
        >>> print(f"{eigenscore(jnp.array([[1, 0, 2, -1]] * 3)):.4f}")
        -3.7025
    """
    z = jnp.asarray(states, jnp.float32)
    # Forming the product would bury alpha under the rounding of large activations.
    singular = jnp.linalg.svd(z - z.mean(-1, keepdims=True), compute_uv=False)
    return jnp.log(alpha) + jnp.log1p(singular**2 / alpha).sum(-1) / z.shape[-2]
