"""Many waits at once, behind an ordinary iterator.

The work runs on an event loop in a thread of its own. So it needs nothing of the caller's loop, if
there is one, as in a notebook; and Ctrl-C meets only a thread that is waiting.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import cache
from typing import Any

MAX_CONCURRENCY = 1000  # the size of the HTTP client's pool
# In multiples of the concurrency: how many items are kept under way, and how many may be read
# while a slow one holds up their results.
_UNDER_WAY, _AHEAD = 4, 64


def submit[Result](work: Coroutine[Any, Any, Result]) -> Future[Result]:
    """Start a coroutine on the background loop."""
    return asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))


def ordered_map[Item, Result](
    function: Callable[[Item], Coroutine[Any, Any, Result]], items: Iterable[Item], concurrency: int
) -> Iterator[Result]:
    """`function` of each item, in order. Closing the iterator cancels what is under way.

    Items are read in the caller's thread, so they may come from another such map. `function` must
    enforce `concurrency` itself, which lets several maps share one limit.
    """
    pending: deque[Future[Result]] = deque()
    running: set[Future[Result]] = set()
    least, most = _UNDER_WAY * concurrency, _AHEAD * concurrency
    try:
        for item in items:
            pending.append(submit(function(item)))
            running.add(pending[-1])
            while len(pending) >= least:
                if pending[0].done() or len(pending) >= most:
                    running.discard(pending[0])
                    yield pending[0].result()
                    pending.popleft()
                elif len(running) >= least:
                    running = wait(running, return_when=FIRST_COMPLETED).not_done
                else:
                    break
        while pending:
            yield pending[0].result()
            pending.popleft()
    finally:
        for future in reversed(pending):  # the last first, or it would take a freed slot
            future.cancel()


async def all_of[Result](works: Iterable[Awaitable[Result]]) -> list[Result]:
    """Every result. A failure is raised only once the rest, which may be paid for, has finished."""
    results = []
    for result in await asyncio.gather(*works, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One for each process, since a thread does not survive a fork."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="bayes_uq", daemon=True).start()
    return loop
