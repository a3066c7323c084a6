"""Tensor parallelism (Shoeybi et al. 2019): which axis of each weight is split over `model`."""

from collections.abc import Callable

import jax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from bayes_uq.devices.mesh import put
from bayes_uq.layers.graph import dotted, join_path
from bayes_uq.layers.projection import Projection

# These read what the layer before them wrote in shares, so a branch needs one sum over devices.
_BY_INPUTS = {"o_proj", "down_proj"}


def split_axes(model: nnx.Module) -> dict[str, int]:
    """By weight, its axis counted from the end, so that stacked members are split alike.

    Examples:
        >>> split_axes(nnx.Linear(2, 4, rngs=nnx.Rngs(0)))
        {'kernel': -1}
    """
    axes = {}
    for keys, layer in nnx.iter_modules(model):
        path, by_inputs = dotted(keys), bool(_BY_INPUTS.intersection(keys))
        if isinstance(layer, Projection | nnx.Linear):
            outputs_last = isinstance(layer, nnx.Linear)
            axes[join_path(path, "kernel")] = -1 if outputs_last != by_inputs else -2
        for table in ("embedding", "tokens"):  # NNX's and the decoder's
            if isinstance(getattr(layer, table, None), nnx.Param):
                axes[join_path(path, table)] = -2
    return axes


def shard(
    weights: PyTree,
    model: nnx.Module,
    mesh: Mesh | None,
    *,
    stacked: bool = False,
    place: Callable[..., Array] = put,
) -> PyTree:
    """A model's weights on a mesh, and all else that is kept under their names, such as moments.

    Args:
        stacked: Whether the first axis is of members or chains, which are spread over `data`.
        place: `constrain` inside a jitted function. `put` copies nothing that is in place.
    """
    if mesh is None:
        return weights
    axes = split_axes(model)

    def one(path: tuple, array: Array) -> Array:
        names = (getattr(key, "key", None) for key in path)
        axis = next((axes[name] for name in names if name in axes), None)
        return place(array, mesh, data=0 if stacked else None, model=axis)

    return jax.tree.map_with_path(one, weights)
