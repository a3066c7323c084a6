"""Several processes, joined by `jax.distributed`: who does which rows, and who writes.

Every process must call these functions in the same order. Alone, a process skips all exchange.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, zip_longest
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh

from bayes_uq.errors import InputError, RunError

_ROUND = 32  # the most rows of each share between two exchanges


def join() -> None:
    """Join the other processes of this Slurm step, Open MPI job or TPU slice."""
    try:
        jax.distributed.initialize()
    except ValueError as error:
        raise InputError(
            f"JAX found no job of several processes ({error}) Start the command with srun or "
            "mpirun, or on every host of a TPU slice."
        ) from None
    exchange(lambda: None)  # connects now: later, one process may be minutes ahead of another


def is_first() -> bool:
    """Whether this is the process that writes files and shows progress."""
    return jax.process_index() == 0


def exchange[T](compute: Callable[[], T]) -> list[T]:
    """What `compute` gives on each process, by way of JSON. All raise the `InputError` of any."""
    if jax.process_count() == 1:
        return [compute()]
    try:
        outcome: dict[str, Any] = {"value": compute()}
    except InputError as error:
        outcome = {"error": str(error), "of_run": isinstance(error, RunError)}
    text = json.dumps(outcome).encode()
    longest = int(process_allgather(np.int32(len(text))).max())
    padded = text.ljust(max(4096, 1 << longest.bit_length()))  # each length compiles
    texts = process_allgather(np.frombuffer(padded, np.uint8))
    outcomes = [json.loads(each.tobytes()) for each in texts]
    for each in outcomes:
        if "error" in each:
            raise (RunError if each["of_run"] else InputError)(each["error"])
    return [each["value"] for each in outcomes]


def on_first[T](compute: Callable[[], T]) -> T:
    """Run `compute` on the first process alone. The others wait, and get its result."""
    return exchange(lambda: compute() if is_first() else None)[0]  # type: ignore[return-value]


def share_out[T](
    work: Callable[[Iterable[T]], Iterator[T]], rows: Iterable[T], mesh: Mesh | None
) -> Iterator[T]:
    """`work(rows)`, of which each process does a share and gets all results, in order.

    Processes that hold parts of one model, in a row of `mesh`, have the same share.
    """
    if jax.process_count() == 1:
        return work(rows)
    together = 1 if mesh is None else len({device.process_index for device in mesh.devices[0]})
    share, shares = jax.process_index() // together, jax.process_count() // together
    return _merge(work(islice(rows, share, None, shares)), together)


def _merge[T](results: Iterator[T], together: int) -> Iterator[T]:
    size = 1  # so that the first results show early
    while any(parts := exchange(lambda n=size: list(islice(results, n)))[::together]):  # type: ignore[misc]
        yield from (result for result in chain(*zip_longest(*parts)) if result is not None)
        size = min(2 * size, _ROUND)
