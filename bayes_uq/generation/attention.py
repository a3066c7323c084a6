"""Attention over a shared pool of cached tokens, in small tiles that the host lays out.

The matrix products of a step see its tokens packed, without padding. Attention alone regroups
them: a tile is a few tokens of one prompt, and it reads the slots that they can see in chunks,
with a running softmax (Milakov and Gimelshein 2018). Both loops have a run-time length, so the
compiled program depends on neither the number of prompts nor their lengths.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

# Wide tiles amortise reading the cache in prefill; narrow ones waste little in decoding.
TILE_WIDTHS = (32, 4)
CHUNK = 128
_MIN_CHUNKS = 512
_MASKED = -1e30
_UNCHECKED = {"mode": "promise_in_bounds", "wrap_negative_indices": False}

Cache = Shaped[Array, "slots 2*kv_heads head_dim"]


class Span(NamedTuple):
    """Consecutive tokens of a step that belong to one prompt, and the slots that each can see."""

    slots: Int[np.ndarray, " keys"]
    visible: Bool[np.ndarray, "tokens keys"]


class Tiles(NamedTuple):
    """Tiles of one width. Tile `i` owns the chunks from `starts[i]` to `starts[i + 1]`."""

    used: Int[np.ndarray, ""]
    rows: Int[np.ndarray, "tiles width"]
    starts: Int[np.ndarray, " tiles+1"]
    slots: Int[np.ndarray, "chunks chunk"]
    visible: Bool[np.ndarray, "chunks width chunk"]


def lay_out(spans: Sequence[Span], size: int) -> tuple[Tiles, ...]:
    """Cover the spans of a step of `size` tokens with tiles."""
    wide, narrow = TILE_WIDTHS
    pieces: dict[int, list[tuple[int, Span]]] = {wide: [], narrow: []}
    row = 0
    for slots, visible in spans:
        while len(visible):
            width = wide if len(visible) > wide // 2 else narrow
            tile, visible = visible[:width], visible[width:]
            seen = tile.any(0)
            pieces[width].append((row, Span(slots[seen], tile[:, seen])))
            row += len(tile)
    return tuple(_pad(pieces[width], width, size) for width in TILE_WIDTHS)


def _pad(pieces: Sequence[tuple[int, Span]], width: int, size: int) -> Tiles:
    starts = np.zeros(size + 1, np.int32)
    starts[1 : len(pieces) + 1] = np.cumsum([-(-len(span.slots) // CHUNK) for _, span in pieces])
    chunks = _MIN_CHUNKS // width
    while chunks < max(starts.max(), size):
        chunks *= 8  # a new shape compiles, so make them rare
    rows = np.full((size, width), size, np.int32)
    slots, visible = np.zeros(chunks * CHUNK, np.int32), np.zeros((chunks, width, CHUNK), bool)
    for tile, (row, span) in enumerate(pieces):
        (tokens, keys), first, last = span.visible.shape, starts[tile], starts[tile + 1]
        rows[tile, :tokens] = np.arange(row, row + tokens)
        slots[first * CHUNK :][:keys] = span.slots
        padded = np.zeros((tokens, (last - first) * CHUNK), bool)
        padded[:, :keys] = span.visible
        visible[first:last, :tokens] = padded.reshape(tokens, -1, CHUNK).swapaxes(0, 1)
    return Tiles(np.array(len(pieces), np.int32), rows, starts, slots.reshape(-1, CHUNK), visible)


def write(
    cache: Cache,
    slots: Int[Array, " tokens"],
    k: Float[Array, "tokens kv_heads head_dim"],
    v: Float[Array, "tokens kv_heads head_dim"],
) -> Cache:
    """Store a step's keys and values. Padding has a slot past the end, and is dropped.

    A bfloat16 cache is held as uint16: XLA's CPU scatter would convert all of it on every write.
    """
    entries = jnp.concatenate([k, v], axis=1)
    if cache.dtype == jnp.uint16:
        entries = jax.lax.bitcast_convert_type(entries.astype(jnp.bfloat16), jnp.uint16)
    return cache.at[slots].set(entries, mode="drop")


def _read(cache: Cache, slots: Int[Array, " chunk"], heads: Array) -> Float[Array, "h chunk dim"]:
    rows = slots * cache.shape[1] + heads[:, None]
    entries = cache.reshape(-1, cache.shape[-1]).at[rows].get(**_UNCHECKED)  # type: ignore[arg-type]
    if cache.dtype == jnp.uint16:
        entries = jax.lax.bitcast_convert_type(entries, jnp.bfloat16)
    # Fused with the transpose that follows, the gather would copy entry by entry, not by rows.
    return jax.lax.optimization_barrier(entries)


def _product(subscripts: str, x: Array, entries: Array) -> Array:
    return jnp.einsum(
        subscripts, x.astype(entries.dtype), entries, preferred_element_type="float32"
    )


def attend(
    q: Float[Array, "tokens heads head_dim"], cache: Cache, layout: tuple[Tiles, ...]
) -> Float[Array, "tokens heads head_dim"]:
    """Softmax attention of each token over the slots that it can see; 0 for padding."""
    tokens, _, head_dim = q.shape
    grouped = q.reshape(tokens, cache.shape[1] // 2, -1, head_dim) * head_dim**-0.5
    mixed = [_attend_tiles(grouped, cache, tiles) for tiles in layout]
    return sum(mixed[1:], mixed[0]).reshape(q.shape)


def _attend_tiles(
    q: Float[Array, "tokens kv_heads group head_dim"], cache: Cache, tiles: Tiles
) -> Float[Array, "tokens kv_heads group head_dim"]:
    heads = jnp.arange(q.shape[1])

    def tile(index: Array, out: Array) -> Array:
        rows = tiles.rows[index]
        queries = q.at[rows].get(mode="clip").transpose(1, 2, 0, 3)

        def chunk(number: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, mixed = running
            slots = tiles.slots[number]
            k, v = _read(cache, slots, heads), _read(cache, slots, heads + len(heads))
            scores = _product("hgqd,hkd->hgqk", queries, k)
            scores = jnp.where(tiles.visible[number], scores, _MASKED)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            total = decay * total + weights.sum(-1, keepdims=True)
            return new_peak, total, decay * mixed + _product("hgqk,hkd->hgqd", weights, v)

        zero = jnp.zeros_like(queries[..., :1])
        empty = zero + _MASKED, zero, jnp.zeros_like(queries)
        _, total, mixed = jax.lax.fori_loop(
            tiles.starts[index], tiles.starts[index + 1], chunk, empty
        )
        return out.at[rows].set((mixed / total).transpose(2, 0, 1, 3), mode="drop")

    return jax.lax.fori_loop(0, tiles.used, tile, jnp.zeros_like(q))
