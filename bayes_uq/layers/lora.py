"""Low-rank adapters (Hu et al. 2022) on any linear layer."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_uq.layers.dropout import FeatureDropout
from bayes_uq.layers.product import product
from bayes_uq.layers.projection import feature_shapes


def initial_a(key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "*inputs rank"]:
    """Uniform within `1 / sqrt(fan_in)`, as in PEFT."""
    bound = math.prod(shape[:-1]) ** -0.5
    return jax.random.uniform(key, shape, float, -bound, bound)


class LoRA(nnx.Module):
    """`layer(x) + (alpha / rank) x A B`, with `B` starting at zero.

    `W + AB` is never formed, so under `vmap` all members meet `W` in one matrix product.
    With `dropout`, the adapter's input can be masked; the layer's own never is.
    """

    def __init__(
        self,
        layer: nnx.Module,
        *,
        rank: int,
        alpha: float,
        key: PRNGKeyArray,
        dropout: bool = False,
    ) -> None:
        inputs, outputs = feature_shapes(layer)
        self.layer: Any = layer
        self.scale = alpha / rank
        self.dropout = FeatureDropout(layer, mask_only=True) if dropout else None
        self.a = nnx.LoRAParam(initial_a(key, (*inputs, rank)))
        self.b = nnx.LoRAParam(jnp.zeros((rank, *outputs)))

    def __call__(self, x: Float[Array, "*shape"], **options: Any) -> Float[Array, "..."]:
        y = self.layer(x, **options)
        x = x if self.dropout is None else self.dropout(x)
        return self.add(y, self.down(x, self.a[...]))

    @staticmethod
    def down(
        x: Float[Array, "*shape"], a: Float[Array, "*inputs rank"]
    ) -> Float[Array, "... rank"]:
        """`x A`."""
        a, batch = a.reshape(-1, a.shape[-1]), x.shape[: x.ndim + 1 - a.ndim]
        return product(x.reshape(*batch, len(a)), a)

    def add(self, y: Float[Array, "*shape"], hidden: Float[Array, "... rank"]) -> Array:
        """`y + (alpha / rank) hidden B`."""
        b = self.b[...]
        update = product(hidden * self.scale, b.reshape(len(b), -1))
        return y + update.reshape(*hidden.shape[:-1], *b.shape[1:]).astype(y.dtype)
