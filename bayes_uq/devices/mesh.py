"""A grid of devices: `data` spreads rows, members or chains, and `model` spreads weights.

`None` stands for no mesh: arrays are on JAX's default device, and every function here does nothing.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.dtypes import prng_key
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from bayes_uq.devices.memory import bytes_per_device, memory_limit
from bayes_uq.errors import InputError

AXES = DATA, MODEL = "data", "model"
MeshLike = str | Mapping[str, int] | Mesh | None
_WEIGHTS_SHARE = 0.6  # of a device's memory, by default; the rest is for caches and activations


def make_mesh(mesh: MeshLike, weight_bytes: int = 0) -> Mesh | None:
    """The mesh that "data=2,model=2" or a mapping names. Without `data`, it takes the rest.

    By default all devices are used, with `model` just wide enough for weights of this size.

    Examples:
        >>> make_mesh("data=1,model=1") is None
        True
    """
    if isinstance(mesh, Mesh):
        if mesh.axis_names != AXES:
            raise InputError(f"A mesh needs the axes {AXES}, not {mesh.axis_names}.")
        return Mesh(mesh.devices, AXES)  # JAX's compiler, not the types, then spreads each step
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    count = len(devices)
    sizes = {MODEL: _width_for(weight_bytes, count)} if mesh is None else _parse(mesh)
    model = sizes.get(MODEL, 1)
    data = sizes.get(DATA, max(count // model, 1))
    if data * model > count or (jax.process_count() > 1 and data * model < count):
        raise InputError(
            f"The mesh data={data},model={model} takes {data * model} devices, and JAX sees "
            f"{count} ({devices[0].device_kind}). Give sizes whose product is {count}."
        )
    if jax.process_count() > 1 and (each := jax.local_device_count()) % model and model % each:
        raise InputError(
            f"With {each} devices a process, model={model} must divide or be a multiple of it."
        )
    grid = np.array(devices[: data * model]).reshape(data, model)
    return None if grid.size == 1 else Mesh(grid, AXES)


def mesh_for(weights: PyTree, mesh: MeshLike) -> Mesh | None:
    """`make_mesh`, but by default weights that were placed on some devices stay there."""
    placed = (
        isinstance(weight, jax.core.Tracer) or getattr(weight, "committed", False)
        for weight in jax.tree.leaves(weights)
    )
    if mesh is None and any(placed):
        return mesh_of(weights)
    return make_mesh(mesh, bytes_per_device(weights))


def _parse(mesh: str | Mapping[str, int]) -> dict[str, int]:
    text = ",".join(f"{k}={v}" for k, v in mesh.items()) if isinstance(mesh, Mapping) else str(mesh)
    entries = [re.fullmatch(r"\s*(data|model)=([1-9]\d{0,5})\s*", e) for e in text.split(",")]
    sizes = {entry[1]: int(entry[2]) for entry in entries if entry}
    if len(sizes) != len(entries):
        raise InputError(f"A mesh is written like data=2,model=2, not {text!r}.")
    return sizes


def _width_for(weight_bytes: int, devices: int) -> int:
    room = _WEIGHTS_SHARE * memory_limit()
    divisors = (width for width in range(1, devices) if devices % width == 0)
    return next((width for width in divisors if weight_bytes / width <= room), devices)


def mesh_of(arrays: PyTree) -> Mesh | None:
    """The mesh that some of these arrays lie on."""
    for array in jax.tree.leaves(arrays):
        sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
        if isinstance(sharding, NamedSharding) and sharding.mesh.axis_names == AXES:
            return sharding.mesh  # type: ignore[return-value]
    return None


def local_lanes(mesh: Mesh | None) -> list[Mesh | None]:
    """The mesh's rows in which this process has devices. Each row holds one whole model."""
    if mesh is None:
        return [None]
    lanes = (Mesh(row[None], AXES) for row in mesh.devices)
    return [lane for lane in lanes if lane.local_devices]


def local_part(mesh: Mesh | None) -> Mesh | None:
    """Those rows as one mesh."""
    if mesh is None:
        return None
    return Mesh(np.concatenate([lane.devices for lane in local_lanes(mesh) if lane]), AXES)


def along(mesh: Mesh, name: str, size: int) -> str | None:
    """`name`, if an axis of this size can be split over it; else `None`, to replicate the axis."""
    return name if mesh.shape[name] > 1 and size % mesh.shape[name] == 0 else None


def sharding_of(mesh: Mesh, shape: tuple[int, ...] = (), **axes: int | None) -> NamedSharding:
    """A sharding that splits the axes given as `data=` and `model=`, where they divide."""
    names: list[str | None] = [None] * len(shape)
    for name, axis in axes.items():
        if axis is not None and -len(shape) <= axis < len(shape):
            names[axis] = along(mesh, name, shape[axis])
    while names and names[-1] is None:  # as JAX spells its results, so that `jit` sees no change
        names.pop()
    return NamedSharding(mesh, PartitionSpec(*names))


def put(arrays: PyTree, mesh: Mesh | None, **axes: int | None) -> PyTree:
    """Arrays that every process has, placed on a mesh. Each device is sent only its share."""
    if mesh is None:
        return jax.device_put(arrays)

    def place(array: Any) -> Array:
        sharding = sharding_of(mesh, np.shape(array), **axes)
        if isinstance(array, jax.ShapeDtypeStruct):
            return array.update(sharding=sharding)
        if sharding.is_fully_addressable or not getattr(array, "is_fully_addressable", True):
            return jax.device_put(array, sharding)
        # `device_put` would compare the values on all hosts, and so wait for those of other lanes.
        array = array if isinstance(array, Array) else np.asarray(array)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    return _map_bits(place, arrays)


def _map_bits(function: Callable[[Any], Array], arrays: PyTree) -> PyTree:
    """`jax.tree.map`, but over the bits of keys, which JAX cannot move between processes."""

    def one(array: Any) -> Array:
        if not (isinstance(array, Array) and jax.dtypes.issubdtype(array.dtype, prng_key)):
            return function(array)
        bits = function(jax.random.key_data(array))
        return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(array))

    return jax.tree.map(one, arrays)


def constrain(arrays: PyTree, mesh: Mesh | None, **axes: int | None) -> PyTree:
    """`put` for values inside a jitted function."""
    if mesh is None:
        return arrays
    shardings = jax.tree.map(lambda array: sharding_of(mesh, array.shape, **axes), arrays)
    return jax.lax.with_sharding_constraint(arrays, shardings)


def on_lane(array: Array, lane: Mesh) -> Array:
    """An array that is replicated over `data`, as some rows of its mesh hold it, with no copy."""
    sharding = NamedSharding(lane, array.sharding.spec)  # type: ignore[attr-defined]
    shards = [
        shard.data for shard in array.addressable_shards if shard.device in lane.local_devices
    ]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def localise(arrays: PyTree) -> PyTree:
    """Arrays on a mesh of several processes, on this one's rows of it, to work on alone."""

    def near(array: Any) -> Any:
        if (mesh := mesh_of(array)) is None or not mesh.is_multi_process:
            return array
        spec = PartitionSpec(*(name if name == MODEL else None for name in array.sharding.spec))
        return on_lane(jax.device_put(array, NamedSharding(mesh, spec)), local_part(mesh))  # type: ignore[arg-type]

    return _map_bits(near, arrays)


def to_host(arrays: PyTree) -> PyTree:
    """`jax.device_get`, also of arrays that other processes hold parts of. Those must call too."""

    def whole(array: Any) -> Any:
        if getattr(array, "is_fully_addressable", True):
            return array
        return jax.device_get(put(array, array.sharding.mesh).addressable_data(0))

    return jax.device_get(jax.tree.map(whole, arrays))
