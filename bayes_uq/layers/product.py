"""A linear layer's matrix product, with derivatives that are fast on a CPU.

JAX's own would copy a bfloat16 kernel to float32 at every step, and transpose the incoming gradient
in the loop that computes it, which is many times slower. A `custom_vjp` would rule out `jax.jvp`,
so this is a primitive.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float


def product(
    x: Float[Array, "*batch inputs"], kernel: Float[Array, "rows columns"], *, axis: int = 0
) -> Float[Array, "*batch outputs"]:
    """The sum over the last axis of `x` and this axis of the kernel.

    It multiplies in the kernel's dtype, and sums and returns in float32. So do its derivatives.

    Examples:
        >>> product(jnp.ones(2), jnp.ones((2, 3), jnp.bfloat16))
        Array([2., 2., 2.], dtype=float32)
    """
    return _product_p.bind(jnp.asarray(x), jnp.asarray(kernel), axis=axis)


def precision_of(array: Array) -> str | None:
    """The precision that keeps all its bits. A GPU or TPU would round float32 to 11 or 8."""
    return "highest" if array.dtype == jnp.float32 and jax.default_backend() != "cpu" else None


def use_product(model: nnx.Module) -> None:
    """Make the model's stock linear layers that compute in bfloat16 use `product`."""
    for _, layer in nnx.iter_modules(model):
        if type(layer) is not nnx.Linear:
            continue
        if layer.dot_general is jax.lax.dot_general and layer.dtype == jnp.bfloat16:
            layer.dot_general = _dot_general


def _dot_general(x: Array, kernel: Array, axes: Any, **options: Any) -> Array:
    return product(x, kernel).astype(options.get("preferred_element_type") or kernel.dtype)


def _multiply(x: Array, kernel: Array, *, axis: int) -> Array:
    if axis == 1 and _few_rows_on_cpu(x, kernel):
        # XLA's CPU product repacks its right operand at every call, which here would cost as much
        # as the product. The barrier keeps XLA from swapping the operands back.
        flipped = kernel @ x.reshape(-1, x.shape[-1]).astype(kernel.dtype).T
        return jax.lax.optimization_barrier(flipped).T.reshape(*x.shape[:-1], len(kernel))
    axes = ((x.ndim - 1,), (axis,)), ((), ())
    dtype = jnp.promote_types(kernel.dtype, jnp.float32)
    return jax.lax.dot_general(x.astype(kernel.dtype), kernel, axes, precision_of(kernel), dtype)


def _few_rows_on_cpu(x: Array, kernel: Array) -> bool:
    large = kernel.dtype == jnp.float32 and kernel.size >= 2**17
    return large and 1 < math.prod(x.shape[:-1]) <= 32 and jax.default_backend() == "cpu"


def _shape(x: Any, kernel: Any, *, axis: int) -> Any:
    return x.update(
        shape=(*x.shape[:-1], kernel.shape[1 - axis]),
        dtype=jnp.promote_types(kernel.dtype, jnp.float32),
        weak_type=False,
    )


def _batch(arrays: tuple, axes: tuple, *, axis: int) -> tuple[Array, int]:
    x, kernel = arrays
    if axes[1] is None:
        return product(jnp.moveaxis(x, axes[0], 0), kernel, axis=axis), 0
    return jax.vmap(partial(_multiply, axis=axis), axes)(x, kernel), 0


def _towards_x(slope: Array, x: Any, kernel: Array, *, axis: int) -> Array:
    return product(slope, kernel, axis=1 - axis).astype(x.aval.dtype)


def _towards_kernel(slope: Array, x: Array, kernel: Any, *, axis: int) -> Array:
    dtype = kernel.aval.dtype
    x, slope = (array.reshape(-1, array.shape[-1]).astype(dtype) for array in (x, slope))
    if x.shape[1] > 4 * slope.shape[1]:
        gradient = product(slope.T, x).astype(dtype)
        return gradient if axis else gradient.T
    gradient = product(x.T, slope).astype(dtype)
    return gradient.T if axis else gradient


_product_p = Primitive("product")
_product_p.def_impl(_multiply)
_product_p.def_abstract_eval(_shape)
mlir.register_lowering(_product_p, mlir.lower_fun(_multiply, multiple_results=False))
batching.primitive_batchers[_product_p] = _batch
ad.defbilinear(_product_p, _towards_x, _towards_kernel)
