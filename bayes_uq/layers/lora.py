"""Low-rank adapters (Hu et al. 2022) on any linear layer."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_uq.layers.projection import feature_shapes


class LoRA(nnx.Module):
    """`layer(x) + (alpha / rank) x A B`, with `B` starting at zero.

    `W + AB` is never formed, so under `vmap` all members meet `W` in one matrix product.
    """

    def __init__(self, layer: nnx.Module, *, rank: int, alpha: float, key: PRNGKeyArray) -> None:
        inputs, outputs = feature_shapes(layer)
        fan_in = math.prod(inputs)
        self.layer: Any = layer
        self.scale = alpha / rank
        bound = fan_in**-0.5
        self.a = nnx.LoRAParam(jax.random.uniform(key, (*inputs, rank), float, -bound, bound))
        self.b = nnx.LoRAParam(jnp.zeros((rank, *outputs)))

    def __call__(self, x: Float[Array, "*shape"], **options: Any) -> Float[Array, "..."]:
        y = self.layer(x, **options)
        a, b = self.a[...], self.b[...]
        update = jnp.tensordot(jnp.tensordot(x, a, a.ndim - 1) * self.scale, b, 1)
        return y + update.astype(y.dtype)
