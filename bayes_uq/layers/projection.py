"""The linear layers that a method can wrap, and one of our own for pretrained weights."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from bayes_uq.layers.product import product


class Projection(nnx.Module):
    """A linear layer that multiplies in its kernel's dtype and sums and returns in float32.

    The kernel is `[out, in]`, as checkpoints store it. On a CPU that layout and a float32 result
    are what reach the fast bfloat16 kernels; `nnx.Linear` in bfloat16 is several times slower.
    Gradients pass back through the kernel in its dtype too.
    """

    def __init__(
        self, in_features: int, out_features: int, *, use_bias: bool, rngs: nnx.Rngs
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        initialise = nnx.initializers.lecun_normal(in_axis=1, out_axis=0)
        self.kernel = nnx.Param(initialise(rngs.params(), (out_features, in_features)))
        self.bias = nnx.Param(jnp.zeros(out_features)) if use_bias else nnx.data(None)

    def __call__(self, x: Float[Array, "*batch in"]) -> Float[Array, "*batch out"]:
        y = product(x, self.kernel[...], axis=1)
        return y if self.bias is None else y + self.bias[...]


# Attention in stock NNX uses LinearGeneral, which is no subclass of Linear.
LINEAR_LAYERS = (nnx.Linear, nnx.LinearGeneral, Projection)


def feature_shapes(layer: nnx.Module) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The trailing axes that a linear layer reads and writes: `(heads, dim)` counts as two."""
    sizes = layer.in_features, layer.out_features  # type: ignore[attr-defined]
    inputs, outputs = ((size,) if isinstance(size, int) else tuple(size) for size in sizes)
    return inputs, outputs
