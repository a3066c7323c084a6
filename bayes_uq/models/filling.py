"""Giving a model its weights, one tensor at a time."""

from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array

from bayes_uq.devices.memory import bytes_per_device, gigabytes, memory_in_use, memory_limit
from bayes_uq.devices.mesh import put
from bayes_uq.errors import InputError
from bayes_uq.layers import sharding
from bayes_uq.layers.graph import split

_ANY_KEY = np.zeros(2, np.uint32)


def without_weights[M: nnx.Module](build: Callable[..., M]) -> M:
    """`build(rngs=...)` with shapes in place of arrays, for `fill`."""
    # No value is drawn, so one key serves. Tracing a real `nnx.Rngs` would take seconds.
    return nnx.eval_shape(lambda key: build(rngs=SimpleNamespace(params=lambda: key)), _ANY_KEY)


def fill[M: nnx.Module](
    abstract_module: M,
    fetch: Callable[[str], np.ndarray],
    dtype: DTypeLike | None,
    mesh_for: Callable[[int], Mesh | None] = lambda size: None,
) -> M:
    """Give values to a module built by `without_weights`, one variable at a time.

    Args:
        abstract_module: Left as it is.
        fetch: From a variable's dotted path ("layers.0.mlp.up_proj.kernel") to its value. A
            transposed view is best returned as it is: JAX reorders it faster than NumPy does.
        dtype: For all variables; `None` keeps the dtype that each has in `abstract_module`.
        mesh_for: From the bytes of all weights to the mesh that they are split over. The host
            holds one tensor at a time, and a device only its share.

    Examples:
        >>> import jax.numpy as jnp
        >>> from functools import partial
        >>> abstract = without_weights(partial(nnx.Linear, 2, 1, use_bias=False))
        >>> fill(abstract, {"kernel": np.ones((2, 1))}.get, jnp.float32)(jnp.ones(2)).tolist()
        [2.0]
    """
    (graph, shapes), axes = split(abstract_module), sharding.split_axes(abstract_module)
    shapes = {path: each.update(dtype=dtype or each.dtype) for path, each in shapes.items()}  # type: ignore[attr-defined]
    mesh = mesh_for(bytes_per_device(shapes))
    needed = bytes_per_device(sharding.shard(shapes, abstract_module, mesh))
    if needed > (free := memory_limit() - memory_in_use()):
        raise InputError(
            f"The weights take {gigabytes(needed)} on each device, which has {gigabytes(free)} "
            "free. Split them over more devices with a mesh such as model=4, or use bfloat16. On a "
            "GPU, XLA_PYTHON_CLIENT_MEM_FRACTION=0.95 lets JAX use more than three quarters."
        )

    def load(path: str, abstract: Array) -> Array:
        value = fetch(path)
        if value.shape != abstract.shape:
            raise InputError(
                f"The checkpoint's weights for {path} have shape {value.shape}, but its config "
                f"calls for {abstract.shape}. Check that both files are from the same model."
            )
        value = value.astype(abstract.dtype, copy=False)
        # Waiting frees each host copy before the next is read.
        return put(value, mesh, model=axes.get(path)).block_until_ready()

    return graph.merge({path: load(path, abstract) for path, abstract in shapes.items()})
