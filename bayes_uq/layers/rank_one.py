"""Rank-one fast weights (Wen et al. 2020) on any linear layer."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from bayes_uq.layers.projection import feature_shapes


class FastWeight(nnx.Param):
    """A member's own vector in a `RankOne` layer."""


class RankOne(nnx.Module):
    """`((x * (1 + r)) W) * (1 + s) + bias + shift`: the kernel `W * (1 + r)(1 + s)ᵀ`, never formed.

    `r` and `s` are offsets from one, so that a zero-mean prior or weight decay pulls a member
    towards the base model. `shift` exists where the layer has a bias. All start at zero.
    """

    def __init__(self, layer: Any) -> None:
        inputs, outputs = feature_shapes(layer)
        self.layer: Any = layer
        self.in_features, self.out_features = inputs, outputs  # so that LoRA can wrap this too
        self.r, self.s = FastWeight(jnp.zeros(inputs)), FastWeight(jnp.zeros(outputs))
        self.shift = None if self.layer.bias is None else FastWeight(jnp.zeros(outputs))

    def __call__(self, x: Float[Array, "*shape"], **options: Any) -> Float[Array, "..."]:
        y = self.layer((x * (1 + self.r[...])).astype(jnp.result_type(x, float)), **options)
        scaled = y * (1 + self.s[...])
        if self.shift is not None:
            scaled += self.shift[...] - self.layer.bias[...] * self.s[...]
        return scaled.astype(y.dtype)
