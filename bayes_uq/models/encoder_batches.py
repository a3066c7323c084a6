"""A frozen encoder over many inputs of mixed length, with almost no work spent on padding.

Inputs are packed end to end into rows, where a segment mask keeps them apart. Batches come in a few
fixed shapes, and all layers share one compiled block, so there is little to trace or compile.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import jax
import numpy as np

from bayes_uq.errors import InputError
from bayes_uq.models.encoder import Encoder, Rows
from bayes_uq.models.tokenizer import Encoding

# Attention costs more in wider rows, so a batch takes the narrowest that fits its longest input.
# These sizes keep XLA's scratch space under 32 MB in a base-sized model. Past that, glibc maps
# fresh pages for every call, which is much slower.
_ROWS_BY_WIDTH = {32: 32, 128: 6}  # longer inputs get a single row, a power of two wide
_SMALL_SHAPE = (1, 128)  # for what would leave most of a batch empty
_TOKENS_PER_INPUT = 8  # a row holds at most width / 8 inputs, which bounds the last layer's work


def compile_encoder(encoder: Encoder) -> Callable[[Sequence[Encoding]], np.ndarray]:
    """A function from encodings to the encoder's float32 outputs, in input order.

    The result is `[inputs, labels]`, or `[inputs, hidden]` if pooled. With a token head it is
    `[tokens, labels]`, one input after another. The encoder must not change afterwards.

    Examples:
        >>> from bayes_uq.models.checkpoint import open_checkpoint
        >>> from bayes_uq.models.encoder_families import load_encoder
        >>> from bayes_uq.models.tokenizer import load_tokenizer
        >>> checkpoint = open_checkpoint("tests/data/checkpoints/deberta-v3")
        >>> pairs = load_tokenizer(checkpoint).encode_pairs([("Paris", "Rome"), ("yes", "no")])
        >>> compile_encoder(load_encoder(checkpoint))(pairs).shape
        (2, 3)
    """
    relative_positions = cache(partial(encoder.relative_positions, stage=jax.jit))
    per_token = encoder.config.head == "token"

    def run(encodings: Sequence[Encoding]) -> np.ndarray:
        lengths = [len(encoding.ids) for encoding in encodings]
        if not lengths:
            return np.empty((0, len(encoder.labels) or encoder.config.hidden_size), np.float32)
        encoder.check_length(max(lengths))
        if min(lengths) == 0:
            raise InputError(f"Input {lengths.index(0)} has no tokens.")
        outputs: dict[int, np.ndarray] = {}
        for shape, packed in _plan(lengths):
            rows = _lay_out(encodings, packed, shape)
            result = np.asarray(encoder.run(rows, relative_positions(shape[1]), stage=jax.jit))
            for row, indices in zip(result, packed, strict=False):
                sizes = [lengths[index] if per_token else 1 for index in indices]
                outputs.update(zip(indices, np.split(row, np.cumsum(sizes)), strict=False))
        return np.concatenate([outputs[index] for index in range(len(lengths))])

    return run


def _plan(lengths: Sequence[int]) -> Iterator[tuple[tuple[int, int], list[list[int]]]]:
    """Batches, each as its shape (rows, width) and the indices of the inputs in every row."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__)
    tokens_left = sum(lengths)
    while waiting:
        longest = lengths[waiting[-1]]
        fitting = [width for width in _ROWS_BY_WIDTH if width >= longest]
        width = min(fitting, default=1 << (longest - 1).bit_length())
        count = _ROWS_BY_WIDTH.get(width, 1)
        if width <= _SMALL_SHAPE[1] and tokens_left < count * width / 2:
            count, width = _SMALL_SHAPE
        packed: list[list[int]] = []
        while waiting and len(packed) < count:
            packed.append(_fill_row(waiting, lengths, width))
        tokens_left -= sum(lengths[index] for row in packed for index in row)
        yield (count, width), packed


def _fill_row(waiting: list[int], lengths: Sequence[int], width: int) -> list[int]:
    """Take the longest waiting input that still fits, again and again."""
    row: list[int] = []
    room = width
    while len(row) < width // _TOKENS_PER_INPUT and (
        fitting := bisect_right(waiting, room, key=lengths.__getitem__)
    ):
        row.append(waiting.pop(fitting - 1))
        room -= lengths[row[-1]]
    return row


def _lay_out(
    encodings: Sequence[Encoding], packed: Sequence[Sequence[int]], shape: tuple[int, int]
) -> Rows:
    ids, type_ids, positions, segments = np.zeros((4, *shape), np.int32)
    starts = np.zeros((shape[0], shape[1] // _TOKENS_PER_INPUT), np.int32)
    for row, indices in enumerate(packed):
        start = 0
        for slot, index in enumerate(indices):
            length = len(encodings[index].ids)
            span = row, slice(start, start + length)
            ids[span], type_ids[span] = encodings[index]
            positions[span], segments[span], starts[row, slot] = np.arange(length), slot + 1, start
            start += length
    return Rows(ids, type_ids, positions, segments, starts)
