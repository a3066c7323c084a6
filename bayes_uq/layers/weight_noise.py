"""Gaussian noise on a layer's kernel that differs between examples, to steady the gradient."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from bayes_uq.layers.graph import Weights, join_path, modules
from bayes_uq.layers.lora import LoRA
from bayes_uq.layers.projection import LINEAR_LAYERS, feature_shapes
from bayes_uq.layers.sampling import normals, signs
from bayes_uq.layers.select import intercept, replace_layers

# The noise in `x W`, from `x` and the function `product(x, W)`.
Noise = Callable[[Callable[[Array, Array], Array], Array], Array]


def kernel_sites(model: nnx.Module) -> dict[str, tuple[tuple[int, ...], tuple[int, ...]]]:
    """The kernels and LoRA `A` matrices that can take such noise, with their feature shapes.

    A tied kernel cannot, as its other users would miss the noise; nor can a stack of kernels.
    """
    layers = modules(model)
    uses = Counter(id(value) for module in layers.values() for value in vars(module).values())
    sites = {}
    for path, layer in layers.items():
        if isinstance(layer, LoRA):
            sites[join_path(path, "a")] = layer.a.shape[:-1], layer.a.shape[-1:]
        elif isinstance(layer, LINEAR_LAYERS) and uses[id(layer.kernel)] == 1:
            inputs, outputs = feature_shapes(layer)
            trailing = not isinstance(layer, nnx.LinearGeneral) or _reads_last_axes(layer)
            if trailing and layer.kernel.size == math.prod(inputs + outputs):
                sites[join_path(path, "kernel")] = inputs, outputs
    return sites


def _reads_last_axes(layer: nnx.LinearGeneral) -> bool:
    return tuple(layer.axis) == tuple(range(-len(layer.axis), 0))


def with_local_noise(model: nnx.Module, std: Weights, key: PRNGKeyArray) -> nnx.Module:
    """Local reparameterisation (Kingma et al. 2015): `x μ + sqrt(x² σ²) ε`, for every token."""

    def noise(number: int, std: Array, product: Callable, x: Array) -> Array:
        variance = product(x**2, std**2)
        draw = normals(jax.random.fold_in(key, number), variance.shape)
        return jnp.sqrt(variance + 1e-16) * draw  # a row of zeros would have no finite gradient

    return _with_noise(model, {n: partial(noise, i, std[n]) for i, n in enumerate(sorted(std))})


def with_flipout(model: nnx.Module, offsets: Weights, key: PRNGKeyArray, rows: int) -> nnx.Module:
    """Flipout (Wen et al. 2018): `x μ + ((x * s) ΔW) * r`, with signs `s`, `r` for each example.

    An example's tokens share its signs, so each sequence meets one draw of the weights.
    """
    sites, names = kernel_sites(model), sorted(offsets)
    shapes = [shape for name in names for shape in sites[name]]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    flips = jnp.split(signs(key, (rows, ends[-1])), ends[:-1], axis=1)

    def flip(x: Array, number: int) -> Array:
        leading = x.ndim - len(shapes[number])
        if not leading:
            return x
        own = flips[number] if len(x) == rows else flips[number][np.arange(len(x)) % rows]
        return x * own.reshape(len(x), *(1,) * (leading - 1), *shapes[number])

    def noise(number: int, offset: Array, product: Callable, x: Array) -> Array:
        return flip(product(flip(x, 2 * number), offset), 2 * number + 1)

    return _with_noise(model, {n: partial(noise, i, offsets[n]) for i, n in enumerate(names)})


def _with_noise(model: nnx.Module, noises: dict[str, Noise]) -> nnx.Module:
    calls = [partial(_noisy_call, noise) for noise in noises.values()]
    paths = [name.rpartition(".")[0] for name in noises]
    return replace_layers(model, paths, lambda number, layer: intercept(layer, "", calls[number]))


def _noisy_call(noise: Noise, layer: Any, x: Float[Array, "*shape"], **options: Any) -> Array:
    y = layer(x, **options)
    if isinstance(layer, LoRA):
        return layer.add(y, noise(layer.down, x))
    return y + noise(partial(kernel_product, layer), x).astype(y.dtype)


def kernel_product(layer: Any, x: Float[Array, "*shape"], kernel: Array) -> Array:
    """What a linear layer would give with this kernel and no bias."""
    layer = nnx.clone(layer)
    layer.kernel.set_value(kernel)
    if layer.bias is not None:
        layer.bias.set_value(jnp.zeros_like(layer.bias[...]))
    return layer(x)
