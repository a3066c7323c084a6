"""A bound on a matrix's largest singular value, by power iteration (Miyato et al. 2018)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


@jax.default_matmul_precision("highest")
def power_iteration(
    matrix: Float[Array, "rows columns"], vector: Float[Array, "columns"]
) -> tuple[Float[Array, "columns"], Float[Array, ""]]:
    """A better guess at the top right singular vector, and the singular value from below."""
    left = matrix @ vector
    right = (left / jnp.maximum(jnp.linalg.norm(left), 1e-30)) @ matrix
    norm = jnp.linalg.norm(right)
    # A zero matrix keeps its guess, or the iteration could never start again.
    return jnp.where(norm > 0, right / norm, vector), norm


def bound_norm(
    matrix: Float[Array, "rows columns"], vector: Float[Array, "columns"], bound: Array | float
) -> tuple[Float[Array, "rows columns"], Float[Array, "columns"]]:
    """`W min(1, bound / σ_max(W))` after one more power iteration, and that iteration's vector.

    Unlike `nnx.SpectralNorm`, it leaves a matrix that is within the bound as it is.

    Examples:
        >>> matrix = jnp.diag(jnp.array([4.0, 1.0]))
        >>> bound_norm(matrix, jnp.array([1.0, 0.0]), 2.0)[0].diagonal().tolist()
        [2.0, 0.5]
    """
    vector, norm = power_iteration(matrix, vector)
    return matrix * jnp.where(norm > bound, bound / norm, 1), vector
