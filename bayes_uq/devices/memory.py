"""How much memory a device has, and how much some arrays take of it."""

import math
from collections.abc import Callable

import jax
from jaxtyping import PyTree

from bayes_uq.errors import InputError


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

    Examples:
        >>> bytes_per_device([jax.ShapeDtypeStruct((2, 3), "float32")])
        24
    """
    distinct = {id(array): array for array in jax.tree.leaves(arrays)}.values()
    return sum(array.dtype.itemsize * math.prod(_shard_shape(array)) for array in distinct)


def _shard_shape(array: jax.Array) -> tuple[int, ...]:
    sharding = getattr(array, "sharding", None)
    return sharding.shard_shape(array.shape) if sharding else array.shape


def check_program(lower: Callable[[], jax.stages.Lowered], what: str, remedy: str) -> None:
    """Refuse a program whose scratch and results, as the compiler plans them, do not fit."""
    if (free := memory_limit() - memory_in_use()) == math.inf:
        return
    if (plan := lower().compile().memory_analysis()) is None:
        return
    needed = plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    if needed > free:
        raise InputError(
            f"{what} takes {gigabytes(needed)} on each device beside the weights, and "
            f"{gigabytes(free)} are free. {remedy}"
        )


def gigabytes(size: float) -> str:
    """A number of bytes, for a message."""
    return f"{size / 1e9:.3g} GB"
