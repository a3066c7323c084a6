"""Run steps over a stream of rows, so that many rows share each call of a model.

Steps are coroutines, but there is no event loop: one step advances for a whole batch of rows until
each waits at a desk, and each desk then serves all of them at once.
"""

import inspect
import math
import types
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

from bayes_uq.errors import InputError
from bayes_uq.scoring.evidence import Evidence, require
from bayes_uq.scoring.steps import Step

_BATCH_ROWS = 32
_BATCH_PAIRS = 4096  # of samples, which bounds what a batch keeps


class Desk:
    """Where steps hand work to a model.

    Args:
        serve: Gives each item's result, or the `InputError` that cost it that.
        abilities: Those of the generator behind it, if there is one.
        remember: Whether to serve each distinct item once for a batch of rows.
    """

    def __init__(
        self,
        serve: Callable[[list[Any]], Iterable[Any]],
        *,
        abilities: frozenset[str] = frozenset(),
        remember: bool = False,
    ) -> None:
        self._serve, self.abilities, self._remember = serve, abilities, remember
        self.known: dict[Any, Any] = {}

    async def __call__(self, items: Iterable[Any]) -> list[Any]:
        """Each item's result. Any failure is raised."""
        return [require(result) for result in await self.each(items)]

    @types.coroutine
    def each(self, items: Iterable[Any]) -> Generator[Any, Any, list[Any]]:
        """Each item's result, or its `InputError`."""
        return (yield self, list(items))

    def serve(self, items: list[Any]) -> Iterator[Any]:
        """Do the work."""
        if not self._remember:
            return iter(list(self._serve(items)))
        new = [item for item in dict.fromkeys(items) if item not in self.known]
        self.known.update(zip(new, self._serve(new), strict=True))
        return map(self.known.__getitem__, items)


def gather(
    stream: Iterable[Evidence], plan: Sequence[Step], tools: Mapping[str, Any], *, first_batch: int
) -> Iterator[Evidence]:
    """Run each step of the plan for each row. `tools` is the evidence that all rows share.

    Batches start at `first_batch` rows, so that results can show early, and then grow.
    """
    waits = any(inspect.iscoroutinefunction(step.compute) for step in plan)
    for batch in _batches(stream, first_batch) if waits else ([row] for row in stream):
        for step in plan:
            _run(step, batch, tools)
        for tool in tools.values():
            if isinstance(tool, Desk):
                tool.known.clear()
        yield from batch


def _batches(stream: Iterable[Evidence], size: int) -> Iterator[list[Evidence]]:
    batch: list[Evidence] = []
    pairs = 0
    for evidence in stream:
        batch.append(evidence)
        pairs += len(evidence.found.get("samples") or evidence.found.get("member_samples", ())) ** 2
        if len(batch) >= size or pairs >= _BATCH_PAIRS:
            yield batch
            batch, size, pairs = [], max(size, min(2 * size, _BATCH_ROWS)), 0
    if batch:
        yield batch


def _run(step: Step, batch: Sequence[Evidence], tools: Mapping[str, Any]) -> None:
    running = {row: _compute(step, row, tools) for row in batch if step.name not in row.found}
    replies: dict[Evidence, Any] = dict.fromkeys(running)
    while replies:
        queues: dict[Desk, dict[Evidence, list[Any]]] = defaultdict(dict)
        for evidence, reply in replies.items():
            try:
                desk, items = running[evidence].send(reply)
            except StopIteration:
                continue
            queues[desk][evidence] = items
        replies = {}
        for desk, queue in queues.items():
            served = desk.serve(list(chain(*queue.values())))
            replies |= {row: list(islice(served, len(items))) for row, items in queue.items()}


async def _compute(step: Step, evidence: Evidence, tools: Mapping[str, Any]) -> None:
    note = partial(evidence.notes.__setitem__, step.name)
    given = {"row": evidence.row, "evidence": evidence, "note": note, **tools}
    with evidence.gathering(step.name):
        value = step.compute(*(given[n] if n in given else evidence[n] for n in step.needs))
        value = await value if inspect.isawaitable(value) else value
        if step.family and not math.isfinite(value := float(value) + 0.0):  # and never -0.0
            raise InputError("The result was not finite. With a local model, try float32.")
        evidence.found[step.name] = value
