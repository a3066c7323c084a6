"""Training data, as arrays or as an iterable of batches."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from bayes_uq.errors import InputError
from bayes_uq.posteriors.likelihoods import Likelihood, next_token


def count(loss: Any, batch: PyTree) -> int:
    """How many terms the batch's mean loss has: target tokens, or else examples."""
    if not isinstance(loss, Likelihood):
        return len(jax.tree.leaves(batch)[0])
    if not isinstance(batch, tuple | list) or len(batch) != 2 or not hasattr(batch[1], "shape"):
        raise InputError(
            "Give the data as a tuple (inputs, targets) of arrays, or as a list or other iterable "
            "of such tuples."
        )
    return int(loss.count(np.asarray(batch[1])))


class Arrays:
    """Examples along the first axis of every array. Iterating gives each once, in order."""

    def __init__(self, data: PyTree, batch_size: int, loss: Any) -> None:
        leaves = jax.tree.leaves_with_path(data)
        if not all(getattr(leaf, "ndim", 0) for _, leaf in leaves):
            raise InputError("The data must be arrays of examples. Convert lists with np.asarray.")
        self.data = jax.tree.map(np.asarray, data)
        lengths = [len(leaf) for _, leaf in leaves]
        if len(set(lengths)) != 1 or not lengths[0]:
            raise InputError(f"Every array needs one row per example, but they have {lengths}.")
        for path, leaf in jax.tree.leaves_with_path(self.data):
            name = f"data{jax.tree_util.keystr(path)}"
            if leaf.dtype.kind in "OSU":
                raise InputError(f"{name} holds text or objects. Encode them as numbers.")
            if len(bad := np.argwhere(~np.isfinite(leaf))):
                raise InputError(f"{name} is NaN or infinite in row {bad[0, 0]}. Fill or drop it.")
        self.rows, self.batch_size = lengths[0], min(batch_size, lengths[0])
        self.size = count(loss, self.data)

    def __iter__(self) -> Iterator[PyTree]:
        for start in range(0, self.rows, self.batch_size):
            yield select_rows(self.data, slice(start, start + self.batch_size))

    def steps_in(self, epochs: int) -> int:
        return math.ceil(epochs * self.rows / self.batch_size)

    def indices(
        self, seed: list[int], start: int, steps: int, *, bagging: bool
    ) -> Int[np.ndarray, "steps batch"]:
        """The rows of some steps' batches, from shuffled epochs laid end to end.

        They depend on the seed and the step alone, so a resumed run meets the same batches.
        """
        rows, size = self.rows, self.batch_size
        pool = np.random.default_rng(seed).integers(rows, size=rows) if bagging else np.arange(rows)
        block = rows * math.ceil(4096 / rows)  # seeding is slow, so short epochs share a generator
        first, offset = divmod(start * size, block)
        blocks = [
            np.random.default_rng([*seed, number + 1]).permuted(
                np.tile(pool, (block // rows, 1)), axis=1
            )
            for number in range(first, first + math.ceil((offset + steps * size) / block))
        ]
        return np.concatenate(blocks, axis=None)[offset : offset + steps * size].reshape(
            steps, size
        )


class Stream:
    """An iterable of batches, started again whenever it ends. Each goes through `prepare`."""

    def __init__(
        self, batches: Iterable[PyTree], loss: Any, prepare: Callable[[PyTree], PyTree]
    ) -> None:
        if not isinstance(batches, Iterable) or hasattr(batches, "shape"):
            raise InputError("Give the data as (inputs, targets), or as an iterable of batches.")
        self.batches, self.loss, self.prepare = batches, loss, prepare

    def __iter__(self) -> Iterator[PyTree]:
        if isinstance(self.batches, Iterator):
            raise InputError(
                "An iterator gives its batches only once. Pass a list or other iterable that can "
                "start again; or give steps= and size=, with a method that needs no second pass."
            )
        return map(self.prepare, self.batches)

    @cached_property
    def _counts(self) -> list[int]:
        return [count(self.loss, batch) for batch in self]

    @property
    def size(self) -> int:
        return sum(self._counts)

    def steps_in(self, epochs: int) -> int:
        return epochs * len(self._counts)

    def forever(self) -> Iterator[PyTree]:
        """The batches, epoch after epoch."""
        while True:
            empty = True
            for batch in map(self.prepare, self.batches):
                empty = False
                count(self.loss, batch)
                yield batch
            if empty:
                raise InputError("The batches ran out. Ask for fewer steps, or pass a list.")


def as_batches(data: Any, batch_size: int, loss: Any, *, narrow: bool = False) -> Arrays | Stream:
    """A tuple or dictionary holds arrays of examples; any other iterable holds batches.

    With `narrow`, data for `next_token` becomes data for `token_tags`, with `AtTargets` as inputs.
    """
    if isinstance(data, tuple | dict):
        return Arrays(_narrow(data) if narrow else data, batch_size, loss)
    return Stream(data, loss, lambda batch: _narrow(batch, rounded=True) if narrow else batch)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AtTargets:
    """Inputs that run a decoder's head, a vocabulary wide, only at some positions."""

    ids: Int[ArrayLike, "batch length"]
    at: Int[ArrayLike, "batch targets"]

    def __call__(self, decoder: Any) -> Float[Array, "batch targets vocabulary"]:
        at = jnp.expand_dims(self.at, -1)
        return decoder.output(jnp.take_along_axis(decoder.features(self.ids), at, 1))

    @staticmethod
    def can_run(model: Any) -> bool:
        """Whether the model is laid out as our decoder is: `output(features(ids))`."""
        return hasattr(model, "features") and hasattr(getattr(model, "output", None), "lm_head")


def _narrow(batch: PyTree, *, rounded: bool = False) -> PyTree:
    """Each row's targets, moved to the front. Rounding their number keeps the shapes few."""
    count(next_token(), batch)
    ids, targets = batch[0], np.asarray(batch[1])
    if getattr(ids, "shape", None) != targets.shape or targets.ndim != 2:
        raise InputError(
            "next_token takes an array of ids [batch, length] and targets of the same shape, but "
            f"the targets have shape {targets.shape}."
        )
    most = max(int((targets[:, 1:] >= 0).sum(1).max(initial=0)), 1)
    most = max(8, 1 << (most - 1).bit_length()) if rounded else most
    at = np.argsort(targets[:, 1:] < 0, axis=1, stable=True)[:, :most]
    return AtTargets(ids, at), np.take_along_axis(targets, at + 1, 1)


def select_rows(data: PyTree, rows: Any) -> PyTree:
    """These rows of every array."""
    return jax.tree.map(lambda array: array[rows], data)
