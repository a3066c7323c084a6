"""One packed step through a decoder, for all members at once.

Each part (embedding, block, output) is a jitted call of its own. All blocks of one structure share
a program, so a step of a new size traces and compiles one block, not the whole model. Members are
a `vmap` axis that begins at the first part in which they differ: parts below it run once, and above
it the members meet each shared weight in one matrix product.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Int, PyTree

from bayes_uq.generation import attention
from bayes_uq.generation.options import Sampling
from bayes_uq.generation.readout import History, Picks, Readout, read_out
from bayes_uq.layers.graph import Graph, Weights, split
from bayes_uq.models.decoder import Decoder, Rotation


class Batch(NamedTuple):
    """A step's tokens, the cache slot that each is written to, and what each attends to."""

    ids: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]
    slots: Int[Array, " tokens"]
    layout: tuple[attention.Tiles, ...]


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
    """A decoder and its members, cut into parts.

    Args:
        decoder: The centre.
        stacked: The same model, but with a member axis on each array in which members differ.
        members: The length of that axis, or `None` for the centre alone.
    """

    def __init__(
        self, decoder: Decoder, stacked: Decoder, members: int | None, *, linearised: bool
    ) -> None:
        self.config, self.members = decoder.config, members or 1
        parts: list[Part] = []
        for module, differing in zip(_modules(decoder), _modules(stacked), strict=True):
            (graph, shared), (_, theirs) = split(module), split(differing)
            own = {name: theirs[name] for name in shared if theirs[name].ndim > shared[name].ndim}
            if linearised:
                own = {name: value - shared[name] for name, value in own.items()}
            begun = own or (parts and parts[-1].members)
            parts.append(Part(shared, own, graph, members if begun else None, linearised))
        self.embed, *self.blocks, self.output = parts
        # A tangent cannot pass through the integers that a bfloat16 cache is held as.
        half = decoder.embed.tokens.dtype == jnp.bfloat16 and not linearised
        self._entry = jax.ShapeDtypeStruct(
            (2 * self.config.num_kv_heads, self.config.head_dim), "uint16" if half else "float32"
        )

    @property
    def bytes_per_slot(self) -> int:
        """The cache that one token takes, over all layers and members."""
        copies = sum(block.members or 1 for block in self.blocks)
        return copies * self._entry.size * self._entry.dtype.itemsize

    def new_cache(self, slots: int) -> list[PyTree]:
        """An empty cache for each block."""
        shape, dtype = (slots, *self._entry.shape), self._entry.dtype
        return [block.spread(jnp.zeros(shape, dtype)) for block in self.blocks]

    def step(self, batch: Batch, cache: list[PyTree]) -> tuple[PyTree, PyTree]:
        """The last and the middle block's outputs. Each entry of `cache` is replaced."""
        batch = jax.device_put(batch)
        x, rotation = _embed(self.embed, batch.ids, batch.positions)
        below = self.embed
        for layer, block in enumerate(self.blocks):
            x = x if below.members else block.spread(x)
            x, cache[layer] = _block(block, x, cache[layer], rotation, batch)
            below = block
            if layer == (len(self.blocks) - 1) // 2:
                middle = x
        return x if below.members else self.output.spread(x), middle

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
        return _read(self.output, x, picks, history, sampling, self.members, alternatives)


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


@jax.jit
def _embed(part: Part, ids: Array, positions: Array) -> tuple[PyTree, Rotation]:
    rotation = part.graph.merge(part.shared)(ids, positions)[1]
    return part(lambda embed: embed(ids, positions)[0]), rotation


@partial(jax.jit, donate_argnames="cache")
def _block(
    part: Part, x: PyTree, cache: PyTree, rotation: Rotation, batch: Batch
) -> tuple[PyTree, PyTree]:
    def run(block: Any, x: Array, cache: Array) -> tuple[Array, Array]:
        def attend(q: Array, k: Array, v: Array) -> Array:
            nonlocal cache
            cache = attention.write(cache, batch.slots, k, v)
            return attention.attend(q, cache, batch.layout)

        x = block(x, rotation, attend)
        return x, cache

    if part.linearised and part.members:
        (x, cache), (x_tangents, cache_tangents) = part(run, x, cache)
        return (x, x_tangents), (cache, cache_tangents)
    return part(run, x, cache)


@jax.jit
def _take(hidden: PyTree, rows: Array) -> PyTree:
    return jax.tree.map(lambda x: x[..., rows, :], hidden)


@partial(jax.jit, static_argnames=("sampling", "members", "alternatives"))
def _read(
    part: Part,
    x: PyTree,
    picks: Picks,
    history: History | None,
    sampling: Sampling,
    members: int,
    alternatives: int,
) -> Readout:
    logits = part(lambda output, x: output(x), x)
    if part.linearised and part.members:
        logits = logits[0] + logits[1]
    return read_out(
        jnp.broadcast_to(logits, (members, *logits.shape[-2:])),
        picks,
        history,
        sampling,
        alternatives,
    )
