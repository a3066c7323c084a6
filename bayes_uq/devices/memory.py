"""How much memory a device has, and how much some arrays take of it."""

import math

import jax
from jaxtyping import PyTree


def memory_limit(device: jax.Device | None = None) -> float:
    """The bytes that JAX may use on a device. It sets no limit on a CPU."""
    return _statistics(device).get("bytes_limit", math.inf)


def memory_in_use(device: jax.Device | None = None) -> int:
    """The bytes that arrays take on a device now; 0 where JAX does not count them."""
    return _statistics(device).get("bytes_in_use", 0)


def _statistics(device: jax.Device | None) -> dict[str, int]:
    return (device or jax.local_devices()[0]).memory_stats() or {}


def bytes_per_device(arrays: PyTree) -> int:
    """What each device holds of these arrays, or of abstract ones. A tied array counts once.

    Example:
        >>> bytes_per_device([jax.ShapeDtypeStruct((2, 3), "float32")])
        24
    """
    distinct = {id(array): array for array in jax.tree.leaves(arrays)}.values()
    return sum(
        array.dtype.itemsize
        * math.prod(array.sharding.shard_shape(array.shape) if array.sharding else array.shape)
        for array in distinct
    )


def gigabytes(size: float) -> str:
    """A number of bytes, for a message."""
    return f"{size / 1e9:.3g} GB"
