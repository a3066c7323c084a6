"""Gaussian processes that stand in for a model's last linear layer."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_uq.layers.dropout import Noise
from bayes_uq.layers.sampling import normal_like
from bayes_uq.layers.sparse_gp import SparseGP, dot, squared_distances

HIDDEN_SPREAD = 1e-2  # hidden layers start close to their mean function
K_MEANS_STEPS = 10


class GPHead(nnx.Module):
    """A head whose kernel measures distances, so that it must know its inputs' scale.

    Attributes:
        adapted: Whether `adapt` has been called.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        self.in_features, self.out_features = inputs, outputs
        self.adapted = Noise(jnp.zeros((), bool))
        self.centre = Noise(jnp.zeros(inputs, jnp.float32))
        self.scale = Noise(jnp.ones(inputs, jnp.float32))

    def adapt(self, x: Float[Array, "rows inputs"], *, by_column: bool) -> None:
        """Standardise by a sample. A table's columns differ in units; a network's features do not.

        What is constant in the sample is left unscaled.
        """
        centre, variance = x.mean(0), x.var(0)
        variance = variance if by_column else jnp.full_like(variance, variance.mean())
        constant = (x == x[0]).all(0) if by_column else (x == x[0]).all()
        constant |= variance == 0  # the squares of tiny values underflow
        self.centre[...], self.scale[...] = centre, jnp.where(constant, 1, jnp.sqrt(variance))
        self.adapted[...] = True

    def standardise(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch inputs"]:
        return (jnp.asarray(x, jnp.float32) - self.centre[...]) / self.scale[...]


class DeepGPHead(GPHead):
    """Sparse GP layers, the hidden ones with the identity for their mean.

    Inputs wider than `width` are first projected on their principal components.

    Attributes:
        key: Names a function drawn from the posterior. While `fitting`, each row is instead drawn
            from each layer's marginal (Salimbeni and Deisenroth 2017), which is far cheaper.
        sign: Multiplies the draw's deviation from the mean, so 0 switches the noise off. While
            `fitting`, it acts on the last layer only.
    """

    def __init__(
        self, inputs: int, outputs: int, *, layers: int, inducing: int, width: int
    ) -> None:
        super().__init__(inputs, outputs)
        width = min(width, inputs)
        self.components = Noise(jnp.eye(inputs, width)) if width < inputs else None
        self.hidden = nnx.List(
            SparseGP(width, width, inducing=inducing, spread=HIDDEN_SPREAD)
            for _ in range(layers - 1)
        )
        self.last = SparseGP(width, outputs, inducing=inducing)
        self.fitting = False
        self.key, self.sign = Noise(jnp.zeros(2, jnp.uint32)), Noise(jnp.zeros(()))

    def adapt(self, x: Float[Array, "rows inputs"], *, by_column: bool) -> None:
        """Also find the principal components, and put the inducing inputs at k-means centres."""
        super().adapt(x, by_column=by_column)
        if self.components is not None:
            width = self.components.shape[1]
            _, singular, directions = jnp.linalg.svd(self.standardise(x), full_matrices=False)
            variance = jnp.mean(singular[:width] ** 2) / len(x)
            self.components[...] = directions[:width].T / jnp.sqrt(jnp.maximum(variance, 1))
        centres = k_means(self._reduce(x), len(self.last.inducing))
        for layer in [*self.hidden, self.last]:
            layer.inducing[...] = centres

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        h, sign = self._reduce(x.reshape(-1, x.shape[-1])), self.sign[...]
        layers = [*self.hidden, self.last]
        shapes = [(gp.outputs, len(h)) if self.fitting else (gp.path_size,) for gp in layers]
        noises = normal_like(self.key[...], [jax.ShapeDtypeStruct(s, h.dtype) for s in shapes])
        for layer, noise in zip(layers, noises, strict=True):
            if self.fitting:
                mean, variance = layer.marginals(h)
                deviation = jnp.sqrt(variance + 1e-12) * noise.T
            else:
                mean, deviation = layer.path(h, noise)
            if layer is not self.last:
                h = h + mean + (deviation if self.fitting else sign * deviation)
        return (mean + sign * deviation).reshape(*x.shape[:-1], self.out_features)

    def kl(self) -> Float[Array, ""]:
        """From the prior, in nats, over all layers."""
        return sum((layer.kl() for layer in self.hidden), self.last.kl())

    def _reduce(self, x: Float[Array, "rows inputs"]) -> Float[Array, "rows width"]:
        x = self.standardise(x)
        return x if self.components is None else dot(x, self.components[...])


class RandomFeatureHead(GPHead):
    """A linear layer on fixed random Fourier features (Rahimi and Recht 2007).

    `φ(h)·φ(h')` tends to `exp(-|h - h'|² / (2 length²))` as the features grow in number.
    """

    def __init__(
        self, inputs: int, outputs: int, *, features: int, length: float, key: PRNGKeyArray
    ) -> None:
        super().__init__(inputs, outputs)
        first, second = jax.random.split(key)
        self.frequencies = Noise(jax.random.normal(first, (inputs, features)) / length)
        self.phases = Noise(jax.random.uniform(second, (features,), maxval=2 * jnp.pi))
        self.kernel = nnx.Param(jnp.zeros((features, outputs), jnp.float32))

    def features(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch features"]:
        """`φ = sqrt(2 / D) cos(h Ω / length + b)`, of the standardised input `h`."""
        angles = dot(self.standardise(x), self.frequencies[...]) + self.phases[...]
        return jnp.cos(angles) * (2 / angles.shape[-1]) ** 0.5

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return dot(self.features(x), self.kernel[...])


def k_means(x: Float[Array, "rows dims"], count: int) -> Float[Array, "count dims"]:
    """Lloyd's algorithm from the first rows. A centre that attracts no row stays where it is."""

    def improve(_: int, centres: Array) -> Array:
        nearest = jax.nn.one_hot(squared_distances(x, centres).argmin(-1), count, axis=0)
        sizes = nearest.sum(-1, keepdims=True)
        return jnp.where(sizes > 0, dot(nearest, x) / jnp.maximum(sizes, 1), centres)

    return jax.lax.fori_loop(0, K_MEANS_STEPS, improve, x[jnp.arange(count) % len(x)])
