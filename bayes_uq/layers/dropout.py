"""Dropout as a draw of weights: one mask per feature, the same at every position and row."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from bayes_uq.layers.projection import feature_shapes


class Noise(nnx.Variable):
    """A value that a posterior sets for each member and no optimiser touches."""


class FeatureDropout(nnx.Module):
    """Masks the input of a linear layer, or stands in for an `nnx.Dropout`.

    The mask follows from `key` alone, not from a counter or the train and eval modes, so a member
    is one function however often and on whatever batch it is called. It starts switched off.
    While `fitting`, each example has a mask of its own, which lowers the gradient's variance.
    With `mask_only`, it returns the masked input that `layer` would have read.
    """

    def __init__(self, layer: nnx.Module, *, mask_only: bool = False) -> None:
        standalone = isinstance(layer, nnx.Dropout)
        self.layer: Any = nnx.data(None if standalone or mask_only else layer)
        self.feature_axes = 1 if standalone else len(feature_shapes(layer)[0])
        self.fitting = False
        self.key = Noise(jnp.zeros(2, jnp.uint32))
        self.rate = Noise(jnp.zeros(()))

    def __call__(self, x: Float[Array, "*shape"], **options: Any) -> Float[Array, "..."]:
        key = jax.random.wrap_key_data(self.key[...], impl="threefry2x32")
        keep = 1 - self.rate[...]
        leading = x.ndim - self.feature_axes
        shape = x.shape[leading:]
        if self.fitting and leading:
            shape = (x.shape[0], *(1,) * (leading - 1), *shape)
        mask = jax.random.bernoulli(key, keep, shape)
        x = (x * (mask / keep)).astype(jnp.result_type(x, float))
        return x if self.layer is None else self.layer(x, **options)
