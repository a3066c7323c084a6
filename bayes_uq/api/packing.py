"""Examples of mixed length as rows of one shape: one program to compile, and little padding.

A row holds a few examples, which a mask keeps apart. For a decoder it is a tree, so a prefix that
its examples share, or the question before several choices, is computed once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from rich.console import Console
from rich.progress import track

from bayes_uq.devices.mesh import DATA, mesh_of, put, to_host
from bayes_uq.models.attention import causal_attention
from bayes_uq.models.decoder import Decoder, Rotation
from bayes_uq.models.encoder import Encoder, Rows
from bayes_uq.models.tokenizer import Encoding

_CANDIDATES = 256  # rows tried for each example
_FROZEN_TOKENS = 1024  # that pass through the frozen layers at once
_NO_CHOICE = -1e9


class Example(NamedTuple):
    """A prompt and the reply to learn; or its choices, with the right one's place as `label`."""

    prompt: tuple[int, ...]
    replies: tuple[tuple[int, ...], ...]
    label: int | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Trees:
    """A decoder's inputs, in depth-first order. Calling them on a decoder gives logits.

    Attributes:
        ends: A token is seen from its own place up to, but not at, this one.
        at: The places at which logits are computed. Choices share the one after their question.
        tokens: The replies' tokens.
        reads: For each, the entry of `at` that predicts it.
        owners: For each, `example * choices + choice` within its row; -1 for padding.
        hidden: The input of layer number `frozen`, if the layers below it have been run.
        choices: `(examples, choices)` for logits that are the mean log-probability of each
            choice's tokens. `None` gives the logits over the vocabulary at each of `at`.
    """

    ids: Int[Array, "rows width"]
    positions: Int[Array, "rows width"]
    ends: Int[Array, "rows width"]
    at: Int[Array, "rows outputs"]
    tokens: Int[Array, "rows targets"]
    reads: Int[Array, "rows targets"]
    owners: Int[Array, "rows targets"]
    hidden: Float[Array, "rows width features"] | None = None
    frozen: int = field(default=0, metadata={"static": True})
    choices: tuple[int, int] | None = field(default=None, metadata={"static": True})

    def __call__(self, decoder: Decoder) -> Float[Array, "rows outputs classes"]:
        logits = decoder.output(self.run(decoder, len(decoder.layers), self.at))
        if self.choices is None:
            return logits
        rows = jnp.arange(len(logits))[:, None]
        chosen = logits[rows, self.reads, jnp.maximum(self.tokens, 0)]
        log_probs = (chosen - jax.nn.logsumexp(logits, -1)[rows, self.reads])[..., None]
        owned = self.owners[..., None] == jnp.arange(math.prod(self.choices))[None, None]
        means = (log_probs * owned).sum(1) / jnp.maximum(owned.sum(1), 1)
        return jnp.where(owned.any(1), means, _NO_CHOICE).reshape(-1, *self.choices)

    def run(
        self, decoder: Decoder, layers: int, at: Int[Array, "rows outputs"] | None = None
    ) -> Float[Array, "rows places features"]:
        """The residual stream after this many layers, everywhere or only at some places."""
        x, rotation = _embed(decoder.embed, self.ids, self.positions)
        x = x if self.hidden is None else self.hidden
        attend, feed = decoder.stage(_attend), decoder.stage(_feed)
        for number in range(self.frozen, layers):
            x = attend(decoder.layers[number], x, rotation, self.positions, self.ends)
            x = feed(decoder.layers[number], _take(x, at) if number == layers - 1 else x)
        return _take(x, at) if self.frozen == layers else x

    def after(self, decoder: Decoder, frozen: int) -> Trees:
        """These inputs with the lowest layers already run, for training that leaves them frozen."""
        rows, width = self.ids.shape
        mesh = mesh_of(decoder)
        size = min(rows, math.ceil(_FROZEN_TOKENS / width) * (mesh.shape[DATA] if mesh else 1))
        hidden = np.empty((rows, width, decoder.config.width), np.float32)
        console = Console(stderr=True)
        shown: Any = {"console": console, "disable": not console.is_terminal, "transient": True}
        for start in track(range(0, rows, size), "Running the frozen layers", **shown):
            index = np.arange(start, start + size) % rows
            some = put(jax.tree.map(lambda a, i=index: a[i], self), mesh, data=0)
            hidden[index] = to_host(some.run(decoder, frozen))
        return replace(self, hidden=hidden, frozen=frozen)  # type: ignore[arg-type]


@jax.jit
def _embed(embed: Any, ids: Array, positions: Array) -> tuple[Array, Rotation]:
    return embed(ids, positions)


def _take(x: Array, at: Int[Array, "rows outputs"] | None) -> Array:
    return x if at is None else jnp.take_along_axis(x, at[..., None], 1)


# A block in halves, since the last one's MLP is needed only at the targets. Each is jitted so that
# alike layers are traced once.
@jax.jit
def _attend(block: Any, x: Array, rotation: Rotation, positions: Array, ends: Array) -> Array:
    return block.mix(x, rotation, partial(causal_attention, positions=positions, ends=ends))


@jax.jit
def _feed(block: Any, x: Array) -> Array:
    return block.feed(x)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Texts:
    """An encoder's inputs, end to end. Calling them on a classifier gives each text's logits."""

    rows: Rows

    def __call__(self, classifier: Encoder) -> Float[Array, "rows texts classes"]:
        relative = classifier.relative_positions(np.shape(self.rows.ids)[1])
        return classifier.run(self.rows, relative)


def pack_replies(examples: Sequence[Example], per_row: int) -> tuple[Trees, np.ndarray]:
    """Inputs and targets, negative for padding: the replies' tokens, or the choices' labels."""
    shared = _common_length(*(e.prompt for e in examples))
    targets = np.array([sum(map(len, e.replies)) for e in examples])
    fed = targets + [len(e.prompt) - shared - len(e.replies) + 1 for e in examples]
    rows = [[examples[i] for i in row] for row in deal(np.stack([fed, targets], 1), per_row)]
    choices = max(len(e.replies) for e in examples)
    ids, positions, ends, at, tokens, owners = zip(*(_tree(r, choices) for r in rows), strict=True)
    own_ends = np.arange(1, max(map(len, ids)) + 1, dtype=np.int32)  # padding sees itself alone
    reads: Sequence[Any] = [range(len(places)) for places in at]
    if examples[0].label is not None:
        at, reads = zip(*(np.unique(places, return_inverse=True) for places in at), strict=True)
    trees = Trees(
        *(_pad(ids, 0), _pad(positions, 0), np.maximum(_pad(ends, 0), own_ends)),
        *(_pad(at, 0), _pad(tokens, -1), _pad(reads, 0), _pad(owners, -1)),
    )
    if examples[0].label is None:
        return trees, np.asarray(trees.tokens)
    labels = _pad([[e.label for e in row] for row in rows], -1)
    return replace(trees, choices=(labels.shape[1], choices)), labels


def _tree(row: Sequence[Example], choices: int) -> tuple[list[int], ...]:
    """One row of `Trees`, with a place for each target. Sorted sequences are depth-first."""
    ids, positions, ends, at, tokens, owners = (list[int]() for _ in range(6))
    sequences = sorted(
        (example.prompt + reply[:-1], reply, number * choices + choice)
        for number, example in enumerate(row)
        for choice, reply in enumerate(example.replies)
    )
    path: list[int] = []
    for fed, reply, owner in sequences:
        known = _common_length([ids[place] for place in path], fed)
        path[known:] = range(len(ids), len(ids) + len(fed) - known)
        ids += fed[known:]
        positions += range(known, len(fed))
        ends += [0] * (len(fed) - known)
        for place in path:
            ends[place] = len(ids)
        at += path[-len(reply) :]
        tokens += reply
        owners += [owner] * len(reply)
    return ids, positions, ends, at, tokens, owners


def pack_texts(
    texts: Sequence[Encoding], labels: Sequence[int], per_row: int
) -> tuple[Texts, np.ndarray]:
    """Inputs, and each text's label, negative for padding."""
    lengths = np.array([len(text.ids) for text in texts])
    rows = deal(np.stack([lengths, np.ones_like(lengths)], 1), per_row)
    packed = Rows(
        ids=_pad([[t for i in row for t in texts[i].ids] for row in rows], 0),
        type_ids=_pad([[t for i in row for t in texts[i].type_ids] for row in rows], 0),
        positions=_pad([[p for i in row for p in range(lengths[i])] for row in rows], 0),
        segments=_pad([np.repeat(row, lengths[row]) for row in rows], -1),
        starts=_pad([np.cumsum(lengths[row]) - lengths[row] for row in rows], 0),
    )
    return Texts(packed), _pad([[labels[i] for i in row] for row in rows], -1)


def deal(sizes: Int[np.ndarray, "examples measures"], per_row: int) -> list[list[int]]:
    """Examples by row, so that rows are nearly equal in every measure of size.

    A row has about `per_row` examples, or as many as it takes to match the largest example. Large
    examples go first, each to the row that it leaves least full.

    Examples:
        >>> sorted(map(sorted, deal(np.array([[4], [1], [3], [2]]), 2)))
        [[0, 1], [2, 3]]
    """
    count = min(math.ceil(len(sizes) / per_row), *(sizes.sum(0) // sizes.max(0)))
    shares, random = sizes / sizes.sum(0), np.random.default_rng(0)
    order = random.permutation(len(sizes))  # else a sorted file would fill rows with one label
    rows: list[list[int]] = [[] for _ in range(count)]
    loads = np.zeros((count, sizes.shape[1]))
    for example in order[np.argsort(-shares[order].max(1), stable=True)]:
        tried = random.choice(count, min(count, _CANDIDATES), replace=False)
        row = tried[(loads[tried] + shares[example]).max(1).argmin()]
        loads[row] += shares[example]
        rows[row].append(int(example))
    return [row for row in rows if row]


def _common_length(*sequences: Sequence[int]) -> int:
    return len([*takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))])


def _pad(rows: Sequence[Any], value: int) -> Any:
    padded = np.full((len(rows), max(map(len, rows))), value, np.int32)
    for number, row in enumerate(rows):
        padded[number, : len(row)] = row
    return padded
