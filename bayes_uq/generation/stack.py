"""One packed step through a decoder, for all members at once.

The embedding, the output and each group of blocks are jitted calls of their own. Groups of one
structure share a program, so a step of a new size compiles one group, not the whole model. Members
are a `vmap` axis that begins at the first part in which they differ: parts below it run once, and
above it the members meet each shared weight in one matrix product.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, ArrayLike, Int, PyTree

from bayes_uq.devices.memory import bytes_per_device, memory_in_use, memory_limit
from bayes_uq.devices.mesh import MODEL, along, constrain, mesh_of, on_lane, put
from bayes_uq.generation import attention
from bayes_uq.generation.options import Sampling
from bayes_uq.generation.readout import History, Picks, Readout, read_out
from bayes_uq.generation.sizes import Footprint, Sizes
from bayes_uq.layers.graph import Graph, Weights, split
from bayes_uq.layers.sharding import shard
from bayes_uq.models.attention import Scope
from bayes_uq.models.decoder import Decoder, Rotation


class Batch(NamedTuple):
    """The cache slot that each token of a step is written to, and what each attends to.

    Attributes:
        layouts: By sliding window, with 0 for none.
    """

    slots: Int[Array, " tokens"]
    layouts: dict[int, attention.Layout]


class _Setup(NamedTuple):
    """What the programs depend on, besides the shapes. `heads` is the axis that splits those."""

    mesh: Mesh | None
    heads: str | None
    grid_bytes: int


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Part:
    """A module's weights: those that all members share, and the stacked ones that they do not.

    Attributes:
        members: The length of the member axis of its activations; `None` while there is none.
        linearised: Whether `own` holds offsets from `shared` to differentiate along, not weights.
            Activations and caches are then pairs: the centre's, and each member's tangent.
    """

    shared: Weights
    own: Weights
    graph: Graph = field(metadata={"static": True})
    members: int | None = field(metadata={"static": True})
    linearised: bool = field(metadata={"static": True})

    def __call__(self, function: Callable[..., PyTree], *states: PyTree) -> PyTree:
        """`function(module, *states)` for every member."""

        def member(own: Weights, *states: PyTree) -> PyTree:
            return function(self.graph.merge(self.shared | own), *states)

        if self.members is None:
            return member({}, *states)
        if not self.linearised:
            return jax.vmap(member, axis_size=self.members)(self.own, *states)
        centre = {name: self.shared[name] for name in self.own}
        primals, tangents = (centre, *(s[0] for s in states)), (self.own, *(s[1] for s in states))
        along = partial(jax.jvp, member, primals)
        return jax.vmap(along, out_axes=(None, 0), axis_size=self.members)(tangents)

    def spread(self, state: Array) -> PyTree:
        """Activations or a cache that all members have in common, in the form this part takes."""
        if self.members is None:
            return state
        stacked = jnp.broadcast_to(state, (self.members, *state.shape))
        return (state, jnp.zeros_like(stacked)) if self.linearised else stacked


class Stack:
    """A decoder and its members, cut into parts. `on` gives the copy that runs steps.

    Args:
        decoder: The centre.
        stacked: The same model, but with a member axis on each array in which members differ.
        members: The length of that axis, or `None` for the centre alone.

    Attributes:
        room: The bytes that are left for a cache on each device.
    """

    room: float

    def __init__(
        self,
        decoder: Decoder,
        stacked: Decoder,
        members: int | None,
        linearised: bool,
        sizes: Sizes,
    ) -> None:
        self.config, self.members, self.sizes = decoder.config, members or 1, sizes
        self.mesh = mesh = mesh_of(split(decoder)[1])
        parts: list[Part] = []
        for module, differing in zip(_modules(decoder), _modules(stacked), strict=True):
            (graph, shared), (_, theirs) = split(module), split(differing)
            own = {name: theirs[name] for name in shared if theirs[name].ndim > shared[name].ndim}
            if linearised:
                own = {name: value - shared[name] for name, value in own.items()}
            begun = own or (parts and parts[-1].members)
            shared, own = shard(shared, module, mesh), shard(own, module, mesh)
            parts.append(Part(shared, own, graph, members if begun else None, linearised))
        self.embed, *self.blocks, self.output = parts
        self._heads = along(mesh, MODEL, self.config.num_kv_heads) if mesh else None
        # A tangent can pass neither through cuDNN nor through the integers that a CPU holds.
        half = decoder.embed.tokens.dtype == jnp.bfloat16 and not linearised
        self._entry = jax.ShapeDtypeStruct(
            (2 * self.config.num_kv_heads, self.config.head_dim),
            ("bfloat16" if sizes.accelerated else "uint16") if half else "float32",
        )
        depth = len(self.blocks)  # groups of one size, or a last one would be another program
        self._group = max(
            n for n in range(1, sizes.blocks + 1) if depth % n in (0, n - 1) or n == 1
        )
        self.footprint = self._footprint()

    def on(self, lane: Mesh | None) -> Stack:
        """The stack on one row of its mesh, with the sizes that fit the memory there."""
        new = copy.copy(self)
        if lane is not None:
            parts = jax.tree.map(
                partial(on_lane, lane=lane), [self.embed, *self.blocks, self.output]
            )
            new.mesh, (new.embed, *new.blocks, new.output) = lane, parts
        free = new.free_memory()
        new.sizes = self.sizes.within(self.footprint, self.members, free)
        new.room = free - new.sizes.scratch(self.footprint)
        return new

    @property
    def weight_bytes(self) -> int:
        """What each device holds of the shared weights and the members' own."""
        return bytes_per_device([self.embed, self.blocks, self.output])

    def free_memory(self) -> float:
        """The bytes that are free now. Hosts that share a lane must agree, so they estimate it."""
        device = self.mesh and self.mesh.local_devices[0]
        if self.mesh is not None and self.mesh.is_multi_process:
            return (memory_limit(device) - self.weight_bytes) / 2
        return memory_limit(device) - memory_in_use(device)

    def new_cache(self, slots: int) -> list[PyTree]:
        """An empty cache for each block."""

        def zeros(shape: jax.ShapeDtypeStruct) -> Array:
            return jnp.zeros(shape.shape, shape.dtype, device=shape.sharding)

        return jax.tree.map(zeros, self.cache_shapes(slots))

    def cache_shapes(self, slots: int) -> list[PyTree]:
        """The same, as abstract arrays."""
        one = self._entry.update(shape=(slots, *self._entry.shape))
        kinds = {block.members: block for block in self.blocks}
        shapes = {members: jax.eval_shape(block.spread, one) for members, block in kinds.items()}
        if self.mesh is not None:
            shapes = {k: put(v, self.mesh, model=self._heads and -2) for k, v in shapes.items()}  # type: ignore[arg-type]
        return [jax.tree.map(lambda x: x.update(), shapes[block.members]) for block in self.blocks]

    def new_chosen(self) -> Int[Array, " tokens"]:
        """Room for the token that is chosen after each row of a step."""
        return put(np.zeros(self.sizes.steps[-1], np.int32), self.mesh)

    def step(
        self,
        ids: Int[np.ndarray, " tokens"],
        positions: Int[np.ndarray, " tokens"],
        slots: Int[np.ndarray, " tokens"],
        spans: Sequence[attention.Span],
        cache: list[PyTree],
        chosen: Int[Array, " most"],
    ) -> tuple[PyTree, PyTree]:
        """The last and the middle block's outputs. Each entry of `cache` is replaced.

        A negative id stands for `chosen[~id]`.
        """
        lay_out = attention.lay_out_grid if self.sizes.accelerated else attention.lay_out_tiles
        layouts = {
            window or 0: lay_out([span.within(window) for span in spans], len(ids))
            for window in set(self.config.windows or [None])
        }
        ids, positions, *rest = put((ids, positions, slots, layouts), self.mesh)
        batch = Batch(*rest)
        setup = _Setup(self.mesh, self._heads, self.sizes.grid_bytes // self.members)
        x, rotation = _embed(self.embed, ids, positions, chosen, self.mesh)
        below, (middle_call, middle_block) = (
            self.embed,
            divmod((len(self.blocks) - 1) // 2, self._group),
        )
        for call, first in enumerate(range(0, len(self.blocks), self._group)):
            layers = slice(first, first + self._group)
            blocks = self.blocks[layers]
            x = x if below.members else blocks[0].spread(x)
            outputs, cache[layers] = _blocks(blocks, x, cache[layers], rotation, batch, setup)
            x, below = outputs[-1], blocks[-1]
            if call == middle_call:
                middle = outputs[middle_block]
        return x if below.members else self.output.spread(x), middle

    def take(self, hidden: PyTree, rows: Int[ArrayLike, " rows"]) -> PyTree:
        """Some rows of a step's output."""
        return _take(hidden, rows)

    def read(
        self,
        hidden: PyTree,
        rows: Int[ArrayLike, " rows"],
        picks: Picks,
        history: History | None,
        sampling: Sampling,
        alternatives: int,
    ) -> Readout:
        """Tokens and their statistics, from some rows of a step's output."""
        x = _take(hidden, rows)
        return _read(
            self.output, x, picks, history, sampling, self.members, alternatives, self.mesh
        )

    def carry(self, chosen: Array, rows: Int[ArrayLike, " picks"], tokens: Array) -> Array:
        """`chosen` with these tokens at these rows. A row past the end is dropped."""
        return _carry(chosen, rows, tokens, self.mesh)

    def _footprint(self) -> Footprint:
        config, shares = self.config, self.mesh.shape[MODEL] if self.mesh else 1
        copies = self.members + self.output.linearised
        # Float32 activations: the feed-forward's three, and those as wide as the residual stream.
        step = 4 * (3 * config.mlp_width // shares + (self._group + 8) * config.width)
        read = 4 * 4 * config.vocab_size
        return Footprint(bytes_per_device(self.cache_shapes(1)), copies * step, copies * read)


def widen(cache: list[PyTree], slots: int) -> None:
    """Pad each block's cache to `slots`, one at a time so that two whole caches never coexist."""

    def pad(entries: Array) -> Array:
        widths = [(0, 0)] * entries.ndim
        widths[-3] = (0, slots - entries.shape[-3])
        return jnp.pad(entries, widths)

    for layer in range(len(cache)):
        cache[layer] = jax.tree.map(pad, cache[layer])


def _modules(decoder: Decoder) -> list[nnx.Module]:
    return [decoder.embed, *decoder.layers, decoder.output]


@partial(jax.jit, static_argnames="mesh")
def _embed(
    part: Part, ids: Array, positions: Array, chosen: Array, mesh: Mesh | None
) -> tuple[PyTree, Rotation]:
    ids = jnp.where(ids < 0, chosen[jnp.maximum(~ids, 0)], ids)
    rotation = part.graph.merge(part.shared)(ids, positions)[1]
    return constrain((part(lambda embed: embed(ids, positions)[0]), rotation), mesh)


@partial(jax.jit, donate_argnames="caches", static_argnames="setup")
def _blocks(
    parts: list[Part],
    x: PyTree,
    caches: list[PyTree],
    rotation: Rotation,
    batch: Batch,
    setup: _Setup,
) -> tuple[list[PyTree], list[PyTree]]:
    outputs, written = [], []
    for below, part, cache in zip([parts[0], *parts], parts, caches, strict=False):
        x = x if below.members == part.members else part.spread(x)
        x, cache = _block(part, x, cache, rotation, batch, setup)
        outputs.append(x := constrain(x, setup.mesh))
        written.append(constrain(cache, setup.mesh, model=-2 if setup.heads else None))
    return outputs, written


@partial(jax.jit, static_argnames="setup", inline=True)  # alike blocks are traced once
def _block(
    part: Part, x: PyTree, cache: PyTree, rotation: Rotation, batch: Batch, setup: _Setup
) -> tuple[PyTree, PyTree]:
    def run(block: Any, x: Array, cache: Array) -> tuple[Array, Array]:
        def attend(q: Array, k: Array, v: Array, scope: Scope) -> Array:
            nonlocal cache
            local = partial(_attend, scope=scope, budget=setup.grid_bytes)
            if setup.mesh is not None:  # a device keeps the keys and values of its own heads
                heads = PartitionSpec(None, setup.heads)
                specs = {"in_specs": (PartitionSpec(), *[heads] * 4), "out_specs": heads}
                local = jax.shard_map(local, mesh=setup.mesh, check_vma=False, **specs)  # type: ignore[call-overload]
            mixed, cache = local(batch, q, k, v, cache)
            return mixed

        x = block(x, rotation, attend)
        return x, cache

    if part.linearised and part.members:
        (x, cache), (x_tangents, cache_tangents) = part(run, x, cache)
        return (x, x_tangents), (cache, cache_tangents)
    return part(run, x, cache)


def _attend(
    batch: Batch, q: Array, k: Array, v: Array, cache: Array, *, scope: Scope, budget: int
) -> tuple[Array, Array]:
    cache = attention.write(cache, batch.slots, k, v)
    return attention.attend(q, cache, batch.layouts[scope.window or 0], scope.cap, budget), cache


@partial(jax.jit, static_argnames="mesh")
def _carry(chosen: Array, rows: Array, tokens: Array, mesh: Mesh | None) -> Array:
    return constrain(chosen.at[rows].set(tokens.astype(chosen.dtype), mode="drop"), mesh)


@jax.jit
def _take(hidden: PyTree, rows: Array) -> PyTree:
    return jax.tree.map(lambda x: x[..., rows, :], hidden)


@partial(jax.jit, static_argnames=("sampling", "members", "alternatives", "mesh"))
def _read(
    part: Part,
    x: PyTree,
    picks: Picks,
    history: History | None,
    sampling: Sampling,
    members: int,
    alternatives: int,
    mesh: Mesh | None,
) -> Readout:
    logits = part(lambda output, x: output(x), x)
    if part.linearised and part.members:
        logits = logits[0] + logits[1]
    logits = constrain(jnp.broadcast_to(logits, (members, *logits.shape[-2:])), mesh)
    return constrain(read_out(logits, picks, history, sampling, alternatives), mesh)
