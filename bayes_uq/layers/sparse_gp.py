"""One sparse variational GP layer (Hensman et al. 2013), whitened, with an RBF kernel."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

JITTER = 1e-4  # times the kernel's variance; the usual 1e-6 does not factorise in float32
FREQUENCIES = 256  # of a function drawn from the prior

# Accelerators would round the factors to 10 bits, which is far more than the jitter.
dot = partial(jnp.matmul, precision="highest")


class SparseGP(nnx.Module):
    """Independent GPs, one for each output, that share a kernel and inducing inputs `Z`.

    The kernel is `s² exp(-|(x - x') / ℓ|² / 2)`. With `L = chol(K_ZZ)`, an output's values at `Z`
    are `L v`, with prior `v ~ N(0, I)` and posterior `N(m, R Rᵀ)`. `R` starts as `spread * I`.
    """

    def __init__(self, inputs: int, outputs: int, *, inducing: int, spread: float = 1.0) -> None:
        def filled(value: float, *shape: int) -> nnx.Param:
            return nnx.Param(jnp.asarray(np.full(shape, value, np.float32)))

        self.inducing = filled(0, inducing, inputs)
        self.log_length = filled(np.log(inputs) / 2, inputs)
        self.log_std = filled(0)
        self.mean = filled(0, inducing, outputs)
        self.log_diagonal = filled(np.log(spread), inducing, outputs)
        self.lower = filled(0, inducing, outputs, inducing)

    def marginals(
        self, x: Float[Array, "rows inputs"]
    ) -> tuple[Float[Array, "rows outputs"], Float[Array, "rows outputs"]]:
        """Means `aᵀm` and variances `k(x, x) - |a|² + |Rᵀa|²`, where `a = L⁻¹ k(Z, x)`."""
        a, root, std = self._project(x, self._whitener()), self._root(), jnp.exp(self.log_std[...])
        spread = dot(a, root.reshape(len(root), -1)).reshape(len(x), *root.shape[1:])
        unexplained = jnp.maximum(1 - jnp.sum(a**2, -1, keepdims=True), 0)
        return std * dot(a, self.mean[...]), std**2 * (unexplained + jnp.sum(spread**2, -1))

    def path(
        self, x: Float[Array, "rows inputs"], key: PRNGKeyArray
    ) -> tuple[Float[Array, "rows outputs"], Float[Array, "rows outputs"]]:
        """The mean, and how far from it lies the one function that `key` names.

        That function is `g(x) + aᵀ(v - L⁻¹ g(Z))`, with `g` from the prior and `v` from the
        posterior (Wilson et al. 2020). Each `g` has Fourier frequencies of its own, so the draws'
        covariance is exact, however few those are.
        """
        whitener, root, z = self._whitener(), self._root(), self.inducing[...]
        (inducing, inputs), outputs = z.shape, root.shape[1]
        sizes = np.array([FREQUENCIES * inputs, 2 * FREQUENCIES * outputs, 2 * inducing * outputs])
        parts = jnp.split(jax.random.normal(key, (sizes.sum(),), x.dtype), sizes.cumsum()[:-1])
        frequencies = parts[0].reshape(inputs, -1) / jnp.exp(self.log_length[...])[:, None]
        amplitudes = parts[1].reshape(2, FREQUENCIES, outputs) * FREQUENCIES**-0.5
        jitter, noise = parts[2].reshape(2, inducing, outputs)

        angles = dot(jnp.concatenate([z, x]), frequencies)
        prior = dot(jnp.cos(angles), amplitudes[0]) + dot(jnp.sin(angles), amplitudes[1])
        drawn = jnp.einsum("ioj,jo->io", root, noise, precision="highest")
        correction = drawn - dot(whitener, prior[:inducing] + JITTER**0.5 * jitter)
        a, std = self._project(x, whitener), jnp.exp(self.log_std[...])
        return std * dot(a, self.mean[...]), std * (prior[inducing:] + dot(a, correction))

    def kl(self) -> Float[Array, ""]:
        """`KL(q(v) || N(0, I))` in nats, summed over the outputs."""
        mean = self.mean[...]
        squares = jnp.sum(self._root() ** 2) + jnp.sum(mean**2)
        return (squares - mean.size) / 2 - jnp.sum(self.log_diagonal[...])

    def _root(self) -> Float[Array, "inducing outputs inducing"]:
        # With the outputs in the middle, all of them meet `a` in one matrix product.
        column = jnp.arange(len(self.lower))
        row, diagonal = column[:, None, None], jnp.exp(self.log_diagonal[...])[..., None]
        return jnp.where(row > column, self.lower[...], jnp.where(row == column, diagonal, 0))

    def _whitener(self) -> Float[Array, "inducing inducing"]:
        """`L⁻¹`, for a kernel of unit variance."""
        z = self.inducing[...] / jnp.exp(self.log_length[...])
        return inverse_cholesky(jnp.exp(-_own_distances(z) / 2) + JITTER * jnp.eye(len(z)))

    def _project(self, x: Array, whitener: Array) -> Float[Array, "rows inducing"]:
        """`a`, for a kernel of unit variance."""
        length = jnp.exp(self.log_length[...])
        distances = squared_distances(x / length, self.inducing[...] / length)
        # The cap keeps products of far points' values from going subnormal, which is slow.
        return dot(jnp.exp(-jnp.clip(distances, 0, 60) / 2), whitener.T)


def squared_distances(x: Float[Array, "n dims"], z: Float[Array, "m dims"]) -> Float[Array, "n m"]:
    """By a matrix product, so rounding can leave one slightly negative."""
    return jnp.sum(x**2, -1)[:, None] + jnp.sum(z**2, -1) - 2 * dot(x, z.T)


def _own_distances(z: Float[Array, "m dims"]) -> Float[Array, "m m"]:
    """Values from differences, so that `K_ZZ` stays positive; gradients from the fast product."""
    fast = squared_distances(z, z)
    exact = jnp.sum((z.T[:, :, None] - z.T[:, None, :]) ** 2, 0)
    return jax.lax.stop_gradient(exact) + (fast - jax.lax.stop_gradient(fast))


@jax.custom_jvp
def inverse_cholesky(matrix: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """`L⁻¹`, where `L Lᵀ = matrix`. Its derivative takes products alone, and no more solves."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(matrix), identity, lower=True)


@inverse_cholesky.defjvp
def _inverse_cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = inverse_cholesky(*primals)
    half = jnp.tri(len(inverse), dtype=inverse.dtype) - jnp.eye(len(inverse)) / 2
    return inverse, -dot(half * dot(dot(inverse, tangents[0]), inverse.T), inverse)
