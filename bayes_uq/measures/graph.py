"""The spread of sampled answers, read from their similarity graph (Lin et al. 2024).

`entailment[..., i, j]` is the probability that answer `i` entails answer `j`; any other affinity
in [0, 1] also serves. The graph's weights W are its symmetric part with a unit diagonal, D holds
their row sums, and L = I - D^(-1/2) W D^(-1/2) is the normalised Laplacian. Every row counts as an
answer, so do not pad the matrix.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bayes_uq.errors import InputError
from bayes_uq.measures.decomposition import non_negative

# Accelerators would otherwise round the factors to about three digits.
_matmul = partial(jnp.matmul, precision="highest")
# A squared eccentricity below this is the eigensolver's rounding error.
_ROUNDING = 1e-10


def _weights(entailment: ArrayLike) -> Array:
    a = jnp.asarray(entailment, jnp.float32)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2] or a.shape[-1] == 0:
        raise InputError(f"Expected a square entailment matrix [..., m, m], got {a.shape}.")
    return jnp.where(jnp.eye(a.shape[-1], dtype=bool), 1.0, (a + a.mT) / 2)


def _laplacian(entailment: ArrayLike) -> Array:
    w = _weights(entailment)
    scale = jax.lax.rsqrt(w.sum(-1))
    return jnp.eye(w.shape[-1], dtype=w.dtype) - scale[..., :, None] * w * scale[..., None, :]


def _projector(laplacian: Array, threshold: float) -> Array:
    """The projector onto the eigenvectors whose eigenvalues lie below `threshold`."""
    fixed = jax.lax.stop_gradient(laplacian)
    values, vectors = jnp.linalg.eigh(fixed)
    kept = (values < threshold).astype(values.dtype)
    # eigh's own gradient is NaN at repeated eigenvalues, which agreeing answers always have. The
    # projector's involves only gaps across the threshold; `change` is zero and carries it.
    step = kept[..., :, None] - kept[..., None, :]
    gap = jnp.where(step == 0, 1.0, values[..., :, None] - values[..., None, :])
    change = step / gap * _matmul(_matmul(vectors.mT, laplacian - fixed), vectors)
    return _matmul(vectors * kept[..., None, :] + _matmul(vectors, change), vectors.mT)


@jax.jit
def eigv(entailment: Float[ArrayLike, "*batch m m"]) -> Float[Array, "*batch"]:
    r"""$\sum_k \max(0, 1 - \lambda_k)$ over L's eigenvalues: a soft count of meanings, 1 to m.

    Examples:
        >>> print(f"{eigv(jnp.ones((4, 4))):.2f} {eigv(jnp.eye(4)):.2f}")
        1.00 4.00
    """
    values = jnp.linalg.eigvalsh(_laplacian(entailment))
    return 1 + non_negative(1 - values[..., 1:]).sum(-1)  # the smallest eigenvalue is always 0


@jax.jit
def degree(entailment: Float[ArrayLike, "*batch m m"]) -> Float[Array, "*batch"]:
    r"""$1 - \sum_{ij} W_{ij} / m^2$, the mean distance between answers: 0 to 1 - 1/m.

    Examples:
        >>> print(degree(jnp.ones((4, 4))), degree(jnp.eye(4)))
        0.0 0.75
    """
    return non_negative(jnp.mean(1 - _weights(entailment), (-2, -1)))


@jax.jit
def eccentricity(
    entailment: Float[ArrayLike, "*batch m m"], *, threshold: float = 0.9
) -> Float[Array, "*batch"]:
    r"""$\sqrt{\sum_i \|v_i - \bar v\|^2}$, the spread of the answers' embeddings: 0 to sqrt(m - 1).

    $v_i$ is row $i$ of L's eigenvectors with eigenvalues below `threshold`. With k of them the
    score is near sqrt(k - 1), so it jumps when an eigenvalue crosses the threshold.

    Examples:
        >>> print(f"{eccentricity(jnp.ones((5, 5))):.2f} {eccentricity(jnp.eye(5)):.2f}")
        0.00 2.00
    """
    return _root(_squared_offsets(entailment, threshold).sum(-1))


@jax.jit
def degree_confidence(entailment: Float[ArrayLike, "*batch m m"]) -> Float[Array, "*batch m"]:
    """Each answer's mean affinity to all, itself included: 1/m to 1."""
    return _weights(entailment).mean(-1)


@jax.jit
def eccentricity_confidence(
    entailment: Float[ArrayLike, "*batch m m"], *, threshold: float = 0.9
) -> Float[Array, "*batch m"]:
    r"""$-\|v_i - \bar v\|$ for each answer, with the $v_i$ of `eccentricity`: -1 to 0."""
    return -_root(_squared_offsets(entailment, threshold))


@jax.jit
def kernel_entropy(
    agreement: Float[ArrayLike, "*batch m m"], *, time: float = 0.3
) -> Float[Array, "*batch"]:
    r"""The von Neumann entropy of the graph's heat kernel, in nats (Nikitin et al. 2024).

    `agreement` is 1, 1/2 or 0 for entailment, neutral or contradiction, or the expectation of that.
    Edges sum both directions, and $K = e^{-t (D - W)}$ is scaled to a diagonal of 1/m. Values are
    comparable only at equal m, and are above 0 even if all agree.

    Examples:
        >>> print(f"{kernel_entropy(jnp.ones((5, 5))):.2f} {kernel_entropy(jnp.eye(5)):.2f}")
        0.68 1.61
    """
    w = 2 * _weights(agreement)
    values, vectors = jnp.linalg.eigh(jnp.eye(w.shape[-1]) * w.sum(-1, keepdims=True) - w)
    kernel = _matmul(vectors * jnp.exp(-time * values)[..., None, :], vectors.mT)
    scale = jax.lax.rsqrt(w.shape[-1] * jnp.diagonal(kernel, axis1=-2, axis2=-1))
    spectrum = jnp.linalg.eigvalsh(scale[..., :, None] * kernel * scale[..., None, :])
    return jax.scipy.special.entr(non_negative(spectrum)).sum(-1)


@jax.jit
def connected_components(edges: Bool[ArrayLike, "*batch m m"]) -> Int[Array, "*batch"]:
    """How many sets the answers fall into, if an edge needs both of its directions.

    Examples:
        >>> print(connected_components(jnp.array([[1, 1, 0], [1, 1, 1], [0, 0, 1]]) > 0))
        2
    """
    reach = _weights(edges) == 1
    for _ in range(reach.shape[-1].bit_length()):  # each squaring doubles the paths' length
        reach = _matmul(reach.astype(jnp.float32), reach.astype(jnp.float32)) > 0
    return jnp.sum(reach.argmax(-1) == jnp.arange(reach.shape[-1]), -1)


def _squared_offsets(entailment: ArrayLike, threshold: float) -> Array:
    embedding = _projector(_laplacian(entailment), threshold)  # the v_i, rotated
    return jnp.sum((embedding - embedding.mean(-2, keepdims=True)) ** 2, -1)


def _root(squared: Array) -> Array:
    zero = squared < _ROUNDING
    return jnp.where(zero, 0.0, jnp.sqrt(jnp.where(zero, 1.0, squared)))
