"""One sparse variational GP layer (Hensman et al. 2013), whitened, with an RBF kernel."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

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

        self.outputs = outputs
        self.path_size = FREQUENCIES * (inputs + 2 * outputs) + 2 * inducing * outputs
        self.inducing = filled(0, inducing, inputs)
        self.log_length = filled(np.log(inputs) / 2, inputs)
        self.log_std = filled(0)
        self.mean = filled(0, outputs, inducing)
        self.log_diagonal = filled(np.log(spread), outputs, inducing)
        self.upper = filled(0, outputs, inducing, inducing)  # of Rᵀ; the rest is never read

    def marginals(
        self, x: Float[Array, "rows inputs"]
    ) -> tuple[Float[Array, "rows outputs"], Float[Array, "rows outputs"]]:
        """Means `aᵀm` and variances `k(x, x) - |a|² + |Rᵀa|²`, where `a = L⁻¹ k(Z, x)`."""
        a, std = self._project(x, self._whitener()), jnp.exp(self.log_std[...])
        if len(x) < 2 * len(a):  # too few rows to repay forming R Rᵀ
            spread = jnp.tensordot(self._root(), a, 1, precision="highest")
            change = jnp.sum(spread**2, 1) - jnp.sum(a**2, 0)
        else:
            change = _variance_change(self._root(), a)
        return std * dot(self.mean[...], a).T, std**2 * jnp.maximum(1 + change, 0).T

    def path(
        self, x: Float[Array, "rows inputs"], normals: Float[Array, "path_size"]
    ) -> tuple[Float[Array, "rows outputs"], Float[Array, "rows outputs"]]:
        """The mean, and how far from it lies the one function that `normals` names.

        That function is `g(x) + aᵀ(v - L⁻¹ g(Z))`, with `g` from the prior and `v` from the
        posterior (Wilson et al. 2020). Each `g` has Fourier frequencies of its own, so the draws'
        covariance is exact, however few those are.
        """
        whitener, root, z = self._whitener(), self._root(), self.inducing[...]
        (inducing, inputs), outputs = z.shape, self.outputs
        parts = jnp.split(normals, [FREQUENCIES * inputs, FREQUENCIES * (inputs + 2 * outputs)])
        frequencies = parts[0].reshape(inputs, -1) / jnp.exp(self.log_length[...])[:, None]
        amplitudes = parts[1].reshape(2, FREQUENCIES, outputs) * FREQUENCIES**-0.5
        jitter, noise = parts[2].reshape(2, inducing, outputs)

        cos, sin = cos_and_sin(dot(jnp.concatenate([z, x]), frequencies))
        prior = dot(cos, amplitudes[0]) + dot(sin, amplitudes[1])
        drawn = jnp.einsum("oji,jo->io", root, noise, precision="highest")
        correction = drawn - dot(whitener, prior[:inducing] + JITTER**0.5 * jitter)
        a, std = self._project(x, whitener), jnp.exp(self.log_std[...])
        return std * dot(self.mean[...], a).T, std * (prior[inducing:] + dot(a.T, correction))

    def kl(self) -> Float[Array, ""]:
        """`KL(q(v) || N(0, I))` in nats, summed over the outputs."""
        mean, log_diagonal = self.mean[...], self.log_diagonal[...]
        diagonal = jnp.sum(jnp.expm1(2 * log_diagonal) - 2 * log_diagonal)
        return (jnp.sum(self._upper() ** 2) + diagonal + jnp.sum(mean**2)) / 2

    def _upper(self) -> Float[Array, "outputs inducing inducing"]:
        return self.upper[...] * np.tri(self.upper.shape[-1], k=-1, dtype=np.float32).T

    def _root(self) -> Float[Array, "outputs inducing inducing"]:
        """`Rᵀ`."""
        index = np.arange(self.upper.shape[-1])
        return self._upper().at[:, index, index].add(jnp.exp(self.log_diagonal[...]))

    def _whitener(self) -> Float[Array, "inducing inducing"]:
        """`L⁻¹`, for a kernel of unit variance."""
        z = self.inducing[...] / jnp.exp(self.log_length[...])
        return inverse_cholesky(jnp.exp(-_own_distances(z) / 2) + JITTER * jnp.eye(len(z)))

    def _project(self, x: Array, whitener: Array) -> Float[Array, "inducing rows"]:
        """`a`, for a kernel of unit variance."""
        length = jnp.exp(self.log_length[...])
        distances = squared_distances(self.inducing[...] / length, x / length)
        # The cap keeps products of far points' values from going subnormal, which is slow.
        return dot(whitener, jnp.exp(-jnp.clip(distances, 0, 60) / 2))


def cos_and_sin(angles: Float[Array, "*shape"]) -> tuple[Array, Array]:
    """By polynomials, to about 1e-6. XLA's own are not vectorised on a CPU, and dominate a draw."""
    turns = angles / (2 * np.pi)
    r = turns - jnp.floor(turns + 0.5)
    nodes = np.cos(np.pi * (np.arange(32) + 0.5) / 64) / 2  # Chebyshev's, in half a turn

    def fitted(values: np.ndarray) -> Array:
        return reduce(lambda y, c: y * r**2 + c, np.polyfit(nodes**2, values, 6).tolist())

    return fitted(np.cos(2 * np.pi * nodes)), r * fitted(np.sin(2 * np.pi * nodes) / nodes)


def squared_distances(x: Float[Array, "n dims"], z: Float[Array, "m dims"]) -> Float[Array, "n m"]:
    """By a matrix product, so rounding can leave one slightly negative."""
    return jnp.sum(x**2, -1)[:, None] + jnp.sum(z**2, -1) - 2 * dot(x, z.T)


@jax.custom_vjp
def _variance_change(
    roots: Float[Array, "outputs m m"], a: Float[Array, "m rows"]
) -> Float[Array, "outputs rows"]:
    """`aᵀ(R Rᵀ - I) a`, most of a step's cost. Symmetry saves one of three large products."""
    return _change_forward(roots, a)[0]


def _change_forward(roots: Array, a: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    changes = dot(roots.mT, roots) - jnp.eye(len(a), dtype=a.dtype)
    products = jnp.tensordot(changes, a, 1, precision="highest")
    sums = dot(jnp.ones((len(roots), 1, len(a)), a.dtype), products * a)  # faster than `sum`
    return sums[:, 0], (roots, a, products)


def _change_backward(saved: tuple[Array, Array, Array], slope: Array) -> tuple[Array, Array]:
    # A matrix product is stored; `2 * slope` would be worked out again for each entry it meets.
    (roots, a, products), twice = saved, dot(2 * jnp.eye(len(slope), dtype=slope.dtype), slope)
    changes = jnp.tensordot(twice[:, None] * a, a, (2, 1), precision="highest")
    terms = twice[:, None] * products
    return dot(roots, changes), sum(terms[1:], terms[0]) if len(terms) <= 32 else terms.sum(0)


_variance_change.defvjp(_change_forward, _change_backward)


def _own_distances(z: Float[Array, "m dims"]) -> Float[Array, "m m"]:
    """Values from differences, so that `K_ZZ` stays positive; gradients from the fast product."""
    fast = squared_distances(z, z)
    exact = jnp.sum((z.T[:, :, None] - z.T[:, None, :]) ** 2, 0)
    return jax.lax.stop_gradient(exact) + (fast - jax.lax.stop_gradient(fast))


@jax.custom_jvp
def inverse_cholesky(matrix: Float[Array, "m m"]) -> Float[Array, "m m"]:
    """`L⁻¹`, where `L Lᵀ = matrix`. Its derivative takes products alone, and no more solves."""
    size = len(matrix)
    solve = partial(jax.scipy.linalg.solve_triangular, jnp.linalg.cholesky(matrix), lower=True)
    if size > 128:
        return solve(jnp.eye(size, dtype=matrix.dtype))
    # From 1,024 unknowns OpenBLAS wakes threads that fight XLA's, and takes many times longer.
    width = min(1023 // size, size)
    columns = jnp.eye(size, -(-size // width) * width, dtype=matrix.dtype).reshape(size, -1, width)
    return jax.vmap(solve, 1, 1)(columns).reshape(size, -1)[:, :size]


@inverse_cholesky.defjvp
def _inverse_cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = inverse_cholesky(*primals)
    half = jnp.tri(len(inverse), dtype=inverse.dtype) - jnp.eye(len(inverse)) / 2
    return inverse, -dot(half * dot(dot(inverse, tangents[0]), inverse.T), inverse)
