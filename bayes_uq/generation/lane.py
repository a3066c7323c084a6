"""One copy of the model at work: packs the waiting tokens of its requests into steps.

On an accelerator the host stays a step ahead of the device. A token that was just chosen reaches
the next step without leaving the device, and the host learns of it while that step runs.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from bayes_uq.generation.job import Job, Want
from bayes_uq.generation.options import Sampling
from bayes_uq.generation.readout import History, Picks, Readout
from bayes_uq.generation.slots import Slots
from bayes_uq.generation.stack import Stack, widen

_LONG_PROMPT = 128  # tokens still to prefill, from which they get a step without any decoding


class _Reading(NamedTuple):
    """Wants, and the device's answer, which it may still be computing."""

    wants: list[Want]
    found: Readout
    row: Int[np.ndarray, " picks"]
    states: Float[Array, "rows width"] | None


class Lane:
    """A cache and the jobs in it. One run at a time may use it."""

    def __init__(self, stack: Stack, slots: int | None) -> None:
        self.running: list[Job] = []
        self._stack, self._sizes = stack, stack.sizes
        self._first_slots = slots or stack.sizes.slots(stack.footprint, stack.free_memory())
        self._cache, self._pool = stack.new_cache(self._first_slots), Slots(self._first_slots)
        self._chosen = stack.new_chosen()
        self._readings: deque[_Reading] = deque()
        self._newest = 0  # how many of the readings are of the last step
        # Nodes used, and the most that could have been, by finished jobs. Answers are mostly far
        # shorter than their limit, so reserving the worst case would leave steps half empty.
        self._used = self._allowed = 1

    def load(self) -> int:
        """How many tokens could be fed now."""
        return sum(job.pending for job in self.running)

    def admit(self, job: Job) -> bool:
        """Give a job its prompt's slots, if the trees are likely to find room as well."""
        if self.load() >= self._sizes.steps[-1]:
            return False
        pool, share = self._pool, min(1, 1.5 * self._used / self._allowed)
        cached = pool.cached(job.stem)
        needed = len(job.stem) - len(cached)
        if self.running:
            needed += sum(max(0, int(share * j.worst_case) - j.nodes) for j in [*self.running, job])
            if needed > pool.free:
                return False
        elif needed >= pool.free:
            pool.remember(cached)  # lets go of the rest of the last prompt
            while needed >= pool.free:
                self._grow()
        job.slots, job.fed = pool.hold_prompt(job.stem, cached), len(cached)
        if not job.finished:
            self.running.append(job)
        return True

    def send_back(self) -> Iterator[Job]:
        """The youngest jobs, to start again later, if the guess at their size was too hopeful."""
        while not self._pool.free and len(self.running) > 1:
            youngest = self.running.pop()
            self._pool.release(youngest.slots)
            youngest.restart()
            self._used = self._allowed = 1
            yield youngest

    def step(self, sampling: Sampling) -> int:
        """Start a step on the device, and say how many tokens it holds.

        The oldest jobs go first: a later one may share a prompt that they are prefilling.
        """
        jobs, self._newest = self.running, 0
        if self._sizes.accelerated and any(job.unfed >= _LONG_PROMPT for job in jobs):
            jobs = [job for job in jobs if job.unfed]  # so that the tiles of attention are alike
        if not (pending := sum(job.pending for job in jobs)):
            return 0
        if not self._pool.free:
            self._grow()
        size = self._sizes.fitting(pending, self._sizes.steps)
        tokens: list[tuple[int, int, int]] = []
        wants: list[Want] = []
        spans = [
            job.feed(size - len(tokens), self._pool, tokens, wants)
            for job in jobs
            if job.pending and len(tokens) < size
        ]
        padding = [(0, 0, self._pool.capacity)] * (size - len(tokens))
        ids, positions, slots = np.array(tokens + padding, np.int32).T
        hidden, middle = self._stack.step(ids, positions, slots, spans, self._cache, self._chosen)
        for decomposed in (False, True):
            queue = deque(w for w in wants if w.strand.continuation.decompose == decomposed)
            while queue:
                self._read(hidden, middle, queue, sampling, decomposed)
        return len(tokens)

    def collect(self) -> None:
        """Take in the device's answers, but for those that it can go on without."""
        self._take(len(self._readings) - self._newest * self._sizes.accelerated)
        for job in self.running:
            if job.finished:
                self._used, self._allowed = self._used + job.nodes, self._allowed + job.worst_case
                self._pool.remember(job.slots[: len(job.stem)])
                self._pool.release(job.slots)
        self.running = [job for job in self.running if not job.finished]

    def rest(self) -> bool:
        """End a run, and say whether the lane is worth keeping: a cache that has grown is not."""
        self._readings.clear()
        self._used = self._allowed = 1
        return self._pool.capacity == self._first_slots

    def _grow(self) -> None:
        capacity, most = self._pool.capacity, self._stack.room / self._stack.footprint.slot
        self._pool.grow(int(min(2 * capacity, most)) if capacity + 1 <= most else 2 * capacity)
        widen(self._cache, self._pool.capacity)

    def _read(
        self,
        hidden: PyTree,
        middle: PyTree,
        queue: deque[Want],
        sampling: Sampling,
        decomposed: bool,
    ) -> None:
        """Serve as many wants from the front of the queue as fit one call."""
        needed = len(queue) if decomposed else len({want.row for want in queue})
        size = self._sizes.fitting(needed, self._sizes.reads)
        capacity = size if decomposed else max(4 * size, 16)
        rows, served, listed = list[int](), list[Want](), []
        while queue and len(served) < capacity:
            if decomposed or not rows or queue[0].row != rows[-1]:
                if len(rows) == size:
                    break
                rows.append(queue[0].row)
            served.append(queue.popleft())
            listed.append((len(rows) - 1, *served[-1].pick()))
        table = np.array(listed + [(0,) * 5] * (capacity - len(listed)), float)
        row, member, token = table[:, :3].T.astype(np.int32)
        picks = Picks(row, member, token, table[:, 3:].astype(np.float32))
        at = np.array(rows + [0] * (size - len(rows)), np.int32)
        history = self._history(served, size) if decomposed else None
        most = max(want.strand.continuation.alternatives for want in served)
        found = self._stack.read(hidden, at, picks, history, sampling, most)
        stateful = any(want.strand.continuation.state for want in served)
        states = self._stack.take(middle, at) if stateful else None
        if self._sizes.accelerated:
            carried = np.full(capacity, len(self._chosen), np.int32)
            carried[: len(served)] = [
                w.row if w.job.run_ahead(w) else len(self._chosen) for w in served
            ]
            self._chosen = self._stack.carry(self._chosen, carried, found.token)
            jax.copy_to_host_async((found, states))
        self._readings.append(_Reading(served, found, row, states))
        self._newest += 1

    def _take(self, readings: int) -> None:
        for _ in range(readings):
            wants, *arrays = self._readings.popleft()
            found, row, states = jax.device_get(arrays)
            for pick, (want, token) in enumerate(zip(wants, found.token.tolist(), strict=False)):
                if not want.strand.ended:  # else the host ran one token too far ahead
                    state = None if states is None else states[row[pick]]
                    want.strand.record(found, pick, state)
                    want.job.advance(want.node, want.strand, token)

    def _history(self, wants: Sequence[Want], size: int) -> History:
        strands = np.array([id(want.strand) for want in wants])
        awaited = {id(want.strand) for reading in self._readings for want in reading.wants}
        if not awaited.isdisjoint(strands.tolist()):  # the members' weights need those tokens
            self._take(len(self._readings))
            self._newest = 0
        log_likelihood = np.zeros((self._stack.members, size), np.float32)
        for pick, (*_, strand) in enumerate(wants):
            log_likelihood[:, pick] = strand.log_likelihood - strand.log_likelihood.max()
        precedes = np.zeros((size, size), bool)
        precedes[: len(wants), : len(wants)] = np.triu(strands[:, None] == strands, 1)
        return History(log_likelihood, precedes)
