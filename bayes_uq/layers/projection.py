"""The linear layers that a method can wrap, and one of our own for pretrained weights."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float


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
        kernel = self.kernel[...]
        product = _half_product if kernel.dtype == jnp.bfloat16 else _product
        y = product(x.astype(kernel.dtype), kernel)
        return y if self.bias is None else y + self.bias[...]


# Attention in stock NNX uses LinearGeneral, which is no subclass of Linear.
LINEAR_LAYERS = (nnx.Linear, nnx.LinearGeneral, Projection)


def feature_shapes(layer: nnx.Module) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The trailing axes that a linear layer reads and writes: `(heads, dim)` counts as two."""
    sizes = layer.in_features, layer.out_features  # type: ignore[attr-defined]
    inputs, outputs = ((size,) if isinstance(size, int) else tuple(size) for size in sizes)
    return inputs, outputs


def _product(x: Array, kernel: Array, *, axis: int = 1) -> Array:
    """The sum over the last axis of `x` and this axis of the kernel."""
    axes = ((x.ndim - 1,), (axis,)), ((), ())
    return jax.lax.dot_general(
        x.astype(kernel.dtype), kernel, axes, preferred_element_type=jnp.float32
    )


@jax.custom_jvp
def _half_product(x: Array, kernel: Array) -> Array:
    return _product(x, kernel)


@partial(_half_product.defjvp, symbolic_zeros=True)
def _half_product_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (x, kernel), (dx, dkernel) = primals, tangents
    terms = []
    if not isinstance(dx, SymbolicZero):
        terms.append(_linear_p.bind(dx.astype(jnp.float32), kernel, axis=1))
    if not isinstance(dkernel, SymbolicZero):
        terms.append(_product(x, dkernel))
    return _half_product(x, kernel), sum(terms[1:], terms[0])


def _batch_linear(arrays: tuple, axes: tuple, *, axis: int) -> tuple[Array, int]:
    if axes[1] is not None:
        return jax.vmap(partial(_product, axis=axis), axes)(*arrays), 0
    return _linear_p.bind(jnp.moveaxis(arrays[0], axes[0], 0), arrays[1], axis=axis), 0


def _transpose_linear(cotangent: Array, x: Any, kernel: Array, *, axis: int) -> list[Any]:
    return [_linear_p.bind(ad.instantiate_zeros(cotangent), kernel, axis=1 - axis), None]


# `_product` as a linear map of `x`, whose transpose is `_product` again. JAX's own transpose would
# copy the kernel to float32 at every step, and a `custom_vjp` would rule out `jax.jvp`.
_linear_p = Primitive("projection")
_linear_p.def_impl(_product)
_linear_p.def_abstract_eval(
    lambda x, kernel, *, axis: x.update(shape=(*x.shape[:-1], kernel.shape[1 - axis]))
)
mlir.register_lowering(_linear_p, mlir.lower_fun(_product, multiple_results=False))
batching.primitive_batchers[_linear_p] = _batch_linear
ad.primitive_transposes[_linear_p] = _transpose_linear
ad.defjvp(
    _linear_p,
    lambda dx, x, kernel, *, axis: _linear_p.bind(dx, kernel, axis=axis),
    lambda dkernel, x, kernel, *, axis: _product(x, dkernel, axis=axis),
)
