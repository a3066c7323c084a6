"""Inputs of mixed length in padded batches of a few shapes, for a model that cannot pack them."""

from collections.abc import Iterator, Mapping

_BATCH_TOKENS, _NARROWEST = 256, 16


def padded_batches(
    lengths: Mapping[int, int], most: int
) -> Iterator[tuple[tuple[int, int], list[int]]]:
    """Each batch's shape (rows, width) and its inputs' keys, the longest inputs first.

    Examples:
        >>> list(padded_batches({0: 3, 1: 200, 2: 20}, most=512))
        [((1, 256), [1]), ((8, 32), [2, 0])]
    """
    waiting = sorted(lengths, key=lambda key: -lengths[key])
    while waiting:
        width = min(max(_NARROWEST, 1 << (lengths[waiting[0]] - 1).bit_length()), most)
        rows = max(_BATCH_TOKENS // width, 1)
        yield (rows, width), waiting[:rows]
        waiting = waiting[rows:]
