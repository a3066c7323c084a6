"""Attention over a shared pool of cached tokens, in tiles that the host lays out.

The matrix products of a step see its tokens packed, without padding. Attention alone regroups
them: a tile is a few tokens of one prompt, with the slots that they can see.

On a CPU, `Tiles` are taken one by one and read their slots in chunks, with a running softmax
(Milakov and Gimelshein 2018). Both loops have a run-time length, so the compiled program depends on
neither the number of prompts nor their lengths. A GPU would wait for the host at each turn of such
a loop, so on an accelerator the tiles are padded to one `Grid`, which attends all at once.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped

from bayes_uq.layers.product import precision_of
from bayes_uq.models.attention import MASKED, masked_attention, soft_cap

# Wide tiles amortise reading the cache in prefill; narrow ones waste little in decoding.
TILE_WIDTHS = (32, 4)
GRID_WIDTHS = (128, 16)
CHUNK = 128
_MIN_CHUNKS = 512
_MIN_KEYS = 256
_UNCHECKED = {"mode": "promise_in_bounds", "wrap_negative_indices": False}

Cache = Shaped[Array, "slots 2*kv_heads head_dim"]


class Span(NamedTuple):
    """Consecutive tokens of a step that belong to one prompt, and the slots that each can see."""

    slots: Int[np.ndarray, " keys"]
    visible: Bool[np.ndarray, "tokens keys"]

    def within(self, window: int | None) -> Span:
        """The same under a sliding window. The slots that a token sees are in the text's order."""
        if window is None or len(self.slots) <= window:
            return self
        seen = self.visible.cumsum(1, dtype=np.int32)
        return Span(self.slots, self.visible & (seen > seen[:, -1:] - window))


class Tiles(NamedTuple):
    """Tiles of one width. Tile `i` owns the chunks from `starts[i]` to `starts[i + 1]`."""

    used: Int[np.ndarray, ""]
    rows: Int[np.ndarray, "tiles width"]
    starts: Int[np.ndarray, " tiles+1"]
    slots: Int[np.ndarray, "chunks chunk"]
    visible: Bool[np.ndarray, "chunks width chunk"]


class Grid(NamedTuple):
    """Tiles of one shape. `places` finds each of the step's tokens in the flattened `rows`."""

    rows: Int[np.ndarray, "tiles width"]
    places: Int[np.ndarray, " tokens"]
    slots: Int[np.ndarray, "tiles keys"]
    visible: Bool[np.ndarray, "tiles width keys"]


Layout = tuple[Tiles, ...] | Grid


def _cut(spans: Sequence[Span], wide: int, narrow: int) -> Iterator[tuple[int, int, Span]]:
    """Each tile's width, its first row in the step, and what it sees."""
    row = 0
    for slots, visible in spans:
        while len(visible):
            width = wide if len(visible) > wide // 2 else narrow
            tile, visible = visible[:width], visible[width:]
            seen = tile.any(0)
            yield (
                width,
                row,
                Span(slots, tile) if seen.all() else Span(slots[seen], tile.compress(seen, 1)),
            )
            row += len(tile)


def lay_out_tiles(spans: Sequence[Span], size: int) -> tuple[Tiles, ...]:
    """Cover the spans of a step of `size` tokens with wide and narrow tiles."""
    pieces: dict[int, list[tuple[int, Span]]] = {width: [] for width in TILE_WIDTHS}
    for width, row, span in _cut(spans, *TILE_WIDTHS):
        pieces[width].append((row, span))
    return tuple(_pad(pieces[width], width, size) for width in TILE_WIDTHS)


def lay_out_grid(spans: Sequence[Span], size: int) -> Grid:
    """Cover the spans with one grid. Its sides are rounded up, since each new shape compiles."""
    wide, narrow = GRID_WIDTHS
    lengths = [len(span.visible) for span in spans if len(span.visible)]
    width = wide if sum(lengths) >= wide // 2 * len(lengths) else narrow
    pieces = list(_cut(spans, width, width))
    tiles = max(3 * size // (2 * width), 1)
    while tiles < len(pieces):
        tiles = min(2 * tiles, size)
    keys = round_up(max(_MIN_KEYS, *(len(span.slots) for *_, span in pieces)))
    rows, slots = np.zeros((tiles, width), np.int32), np.zeros((tiles, keys), np.int32)
    places, visible = np.zeros(size, np.int32), np.zeros((tiles, width, keys), bool)
    visible[..., 0] = True  # padding must see something
    for tile, (_, row, span) in enumerate(pieces):
        tokens, seen = span.visible.shape
        rows[tile, :tokens] = range(row, row + tokens)
        places[row : row + tokens] = range(tile * width, tile * width + tokens)
        slots[tile, :seen], visible[tile, :tokens, :seen] = span
    return Grid(rows, places, slots, visible)


def round_up(count: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on.

    Examples:
        >>> round_up(512), round_up(513), round_up(769)
        (512, 768, 1024)
    """
    unit = 1 << max((count - 1).bit_length() - 2, 0)
    return -(-count // unit) * unit


def _pad(pieces: Sequence[tuple[int, Span]], width: int, size: int) -> Tiles:
    starts = np.zeros(size + 1, np.int32)
    starts[1 : len(pieces) + 1] = np.cumsum([-(-len(span.slots) // CHUNK) for _, span in pieces])
    chunks = _MIN_CHUNKS // width
    while chunks < max(int(starts.max()), size):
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

    A CPU holds a bfloat16 cache as uint16: its scatter would convert all of it on every write.
    """
    entries = jnp.concatenate([k, v], axis=1)
    if cache.dtype == jnp.uint16:
        entries = jax.lax.bitcast_convert_type(entries.astype(jnp.bfloat16), jnp.uint16)
    return cache.at[slots].set(entries.astype(cache.dtype), mode="drop")


def _read(cache: Cache, slots: Int[Array, " chunk"], heads: Array) -> Float[Array, "h chunk dim"]:
    rows = slots * cache.shape[1] + heads[:, None]
    entries = cache.reshape(-1, cache.shape[-1]).at[rows].get(**_UNCHECKED)  # type: ignore[arg-type]
    if cache.dtype == jnp.uint16:
        entries = jax.lax.bitcast_convert_type(entries, jnp.bfloat16)
    # Fused with the transpose that follows, the gather would copy entry by entry, not by rows.
    return jax.lax.optimization_barrier(entries)


def _product(subscripts: str, x: Array, entries: Array) -> Array:
    x, precision = x.astype(entries.dtype), precision_of(entries)
    return jnp.einsum(subscripts, x, entries, precision=precision, preferred_element_type="float32")


def attend(
    q: Float[Array, "tokens heads head_dim"],
    cache: Cache,
    layout: Layout,
    cap: float | None,
    budget: int,
) -> Float[Array, "tokens heads head_dim"]:
    """Softmax attention of each token over the slots that it can see; anything for padding.

    A grid whose gathered keys and scores exceed `budget` bytes is taken in parts.
    """
    tokens, _, head_dim = q.shape
    grouped = q.reshape(tokens, cache.shape[1] // 2, -1, head_dim)
    if isinstance(layout, Grid):
        return _attend_grid(grouped, cache, layout, cap, budget).reshape(q.shape)
    mixed = [_attend_tiles(grouped * head_dim**-0.5, cache, tiles, cap) for tiles in layout]
    return sum(mixed[1:], mixed[0]).reshape(q.shape)


def _attend_grid(
    q: Float[Array, "tokens kv_heads group head_dim"],
    cache: Cache,
    grid: Grid,
    cap: float | None,
    budget: int,
) -> Float[Array, "tokens kv_heads group head_dim"]:
    _, heads, group, head_dim = q.shape
    tiles, width, keys = grid.visible.shape
    # The heads that share a key count as more queries of one head, which then reads it once.
    queries = q.astype(cache.dtype).swapaxes(1, 2)

    def some(rows: Array, slots: Array, visible: Array) -> Array:
        k, v = (cache.at[slots, half].get(**_UNCHECKED) for half in np.s_[:heads, heads:])  # type: ignore[arg-type]
        asking = jax.lax.collapse(queries.at[rows].get(**_UNCHECKED), 1, 3)  # type: ignore[arg-type]
        return masked_attention(asking, k, v, visible.repeat(group, axis=1), cap)

    tile_bytes = keys * heads * (2 * head_dim + 2 * width * group) * cache.dtype.itemsize
    enough = (n for n in range(1, tiles) if tiles % n == 0 and tiles * tile_bytes <= n * budget)
    parts = next(enough, tiles)
    split = [x.reshape(parts, -1, *x.shape[1:]) for x in (grid.rows, grid.slots, grid.visible)]
    mixed = jax.lax.map(lambda part: some(*part), split).reshape(-1, group, heads, head_dim)
    return mixed.at[grid.places].get(**_UNCHECKED).swapaxes(1, 2).astype(q.dtype)  # type: ignore[arg-type]


def _attend_tiles(
    q: Float[Array, "tokens kv_heads group head_dim"], cache: Cache, tiles: Tiles, cap: float | None
) -> Float[Array, "tokens kv_heads group head_dim"]:
    heads = jnp.arange(q.shape[1])

    def tile(index: Array, out: Array) -> Array:
        rows = tiles.rows[index]
        queries = q.at[rows].get(mode="clip").transpose(1, 2, 0, 3)

        def chunk(number: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, mixed = running
            slots = tiles.slots[number]
            k, v = _read(cache, slots, heads), _read(cache, slots, heads + len(heads))
            scores = soft_cap(_product("hgqd,hkd->hgqk", queries, k), cap)
            scores = jnp.where(tiles.visible[number], scores, MASKED)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            total = decay * total + weights.sum(-1, keepdims=True)
            return new_peak, total, decay * mixed + _product("hgqk,hkd->hgqd", weights, v)

        zero = jnp.zeros_like(queries[..., :1])
        empty = zero + MASKED, zero, jnp.zeros_like(queries)
        _, total, mixed = jax.lax.fori_loop(
            tiles.starts[index], tiles.starts[index + 1], chunk, empty
        )
        return out.at[rows].set((mixed / total).transpose(2, 0, 1, 3), mode="drop")

    return jax.lax.fori_loop(0, tiles.used, tile, jnp.zeros_like(q))
