"""The local engine: packs the waiting tokens of many requests into steps of a few fixed sizes."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import jax
import numpy as np
from flax import nnx
from jaxtyping import PRNGKeyArray, PyTree

from bayes_uq.generation.attention import lay_out
from bayes_uq.generation.job import Job, Want
from bayes_uq.generation.options import Sampling
from bayes_uq.generation.readout import History, Picks
from bayes_uq.generation.requests import Completion, Request
from bayes_uq.generation.slots import Slots
from bayes_uq.generation.stack import Batch, Stack, widen
from bayes_uq.models.language_model import LanguageModel
from bayes_uq.posteriors.posterior import Posterior

STEP_SIZES = (4, 16, 32, 64, 256, 512)
READ_SIZES = (2, 16, 64)
_STEP_ROWS, _READ_ROWS = 2048, 128  # tokens times members: this bounds the scratch memory
_CACHE_BYTES = 320 * 2**20
_CACHE_SIZES = (512, 1024, 2048, 4096)  # few, so that centre and members can share programs
_FIXED_COST = 40  # reading the weights takes as long as multiplying them with this many tokens
_MAX_AHEAD = 512  # finished requests that may wait for an earlier one


@dataclass
class _Memory:
    """A cache and its bookkeeping, which one run at a time may use."""

    cache: list[PyTree]
    pool: Slots


class Engine:
    """Generates and scores continuations under one model, or under all members of a posterior.

    Args:
        model: A language model, or a posterior over one.
        key: Draws the posterior's members. Without it the engine runs the centre alone.
        members: How many.
        slots: The tokens that the cache holds at first. It grows if one request alone needs more.
    """

    def __init__(
        self,
        model: LanguageModel | Posterior,
        *,
        key: PRNGKeyArray | None = None,
        members: int | None = None,
        slots: int | None = None,
    ) -> None:
        self.model: LanguageModel = (
            model.module() if isinstance(model, Posterior) else nnx.clone(model)
        )
        if isinstance(model, Posterior) and key is not None:
            drawn = model.draw_members(key, members)
            count, linearised = len(next(iter(drawn.values()))), model.method.linearised
            self._stack = Stack(self.model, model.module(drawn), count, linearised=linearised)
        else:
            self._stack = Stack(self.model, self.model, None, linearised=False)
        self.members = self._stack.members
        self._step_sizes = _up_to(STEP_SIZES, _STEP_ROWS // self.members)
        self._read_sizes = _up_to(READ_SIZES, _READ_ROWS // self.members)
        self._slots = slots or _up_to(_CACHE_SIZES, _CACHE_BYTES // self._stack.bytes_per_slot)[-1]
        self._idle: list[_Memory] = []
        self.tokens_computed = 0

    def run(
        self, requests: Iterable[Request], sampling: Sampling
    ) -> Iterator[tuple[Completion, ...]]:
        """Each request's completions, in order. Requests are read only as there is room."""
        jobs = (Job(request, self.model, self.members) for request in requests)
        upcoming = deque(islice(jobs, 1))  # the next job, after any that were sent back
        if not upcoming:
            return
        memory = self._idle.pop() if self._idle else self._new_memory()
        unreported = upcoming.copy()
        running: list[Job] = []
        # Nodes used, and the most that could have been, by finished jobs. Answers are mostly far
        # shorter than their limit, so reserving the worst case would leave steps half empty.
        used = allowed = 1
        while upcoming or unreported:
            while (
                upcoming
                and (len(unreported) < _MAX_AHEAD or upcoming[0] is not unreported[-1])
                and sum(job.pending for job in running) < self._step_sizes[-1]
                and self._admit(upcoming[0], running, memory, min(1, 1.5 * used / allowed))
            ):
                if (job := upcoming.popleft()).pending:
                    running.append(job)
                if not upcoming:
                    upcoming.extend(islice(jobs, 1))
                    unreported.extend(upcoming)
            while not memory.pool.free and len(running) > 1:  # the guess was too hopeful
                upcoming.appendleft(youngest := running.pop())
                memory.pool.release(youngest.slots)
                youngest.restart()
                used = allowed = 1
            if running:
                self._step(running, memory, sampling)
            for job in running:
                if not job.pending:
                    used, allowed = used + job.nodes, allowed + job.worst_case
                    memory.pool.remember(job.slots[: len(job.stem)])
                    memory.pool.release(job.slots)
            running = [job for job in running if job.pending]
            if not (running or upcoming) and memory.pool.capacity == self._slots:
                self._idle = [memory]  # before the last yield, which may never be resumed
            while unreported and not unreported[0].pending:
                yield tuple(unreported.popleft().completions())

    def _new_memory(self) -> _Memory:
        return _Memory(self._stack.new_cache(self._slots), Slots(self._slots))

    def _admit(self, job: Job, running: Sequence[Job], memory: _Memory, share: float) -> bool:
        """Give a job its prompt's slots, if the trees are likely to find room as well."""
        pool = memory.pool
        cached = pool.cached(job.stem)
        needed = len(job.stem) - len(cached)
        if running:
            needed += sum(max(0, int(share * j.worst_case) - j.nodes) for j in [*running, job])
            if needed > pool.free:
                return False
        elif needed >= pool.free:
            pool.remember(cached)  # lets go of the rest of the last prompt
            while needed >= pool.free:
                self._grow(memory)
        job.slots, job.fed = pool.hold_prompt(job.stem, cached), len(cached)
        return True

    def _grow(self, memory: _Memory) -> None:
        memory.pool.grow(2 * memory.pool.capacity)
        widen(memory.cache, memory.pool.capacity)

    def _step(self, running: Sequence[Job], memory: _Memory, sampling: Sampling) -> None:
        """Feed the oldest jobs first: a later one may share a prompt that they are prefilling."""
        if not memory.pool.free:
            self._grow(memory)
        size = _fitting_size(sum(job.pending for job in running), self._step_sizes)
        tokens: list[tuple[int, int, int]] = []
        wants: list[Want] = []
        spans = [job.feed(size - len(tokens), memory.pool, tokens, wants) for job in running]
        self.tokens_computed += len(tokens)
        padding = [(0, 0, memory.pool.capacity)] * (size - len(tokens))
        ids, positions, slots = np.array(tokens + padding, np.int32).T
        batch = Batch(ids, positions, slots, lay_out(spans, size))
        hidden, middle = self._stack.step(batch, memory.cache)
        for want in wants:
            if want.strand.continuation.state:  # a strand's later wants replace this
                want.strand.state = np.asarray(middle)[want.row].astype(np.float32)
        for decomposed in (False, True):
            queue = deque(w for w in wants if w.strand.continuation.decompose == decomposed)
            while queue:
                self._read(hidden, queue, sampling, decomposed)

    def _read(
        self, hidden: PyTree, queue: deque[Want], sampling: Sampling, decomposed: bool
    ) -> None:
        """Serve as many wants from the front of the queue as fit one call."""
        needed = len(queue) if decomposed else len({want.row for want in queue})
        size = _fitting_size(needed, self._read_sizes)
        capacity = size if decomposed else max(4 * size, 16)
        rows, served = np.zeros(size, np.int32), list[Want]()
        row, member, token = np.zeros((3, capacity), np.int32)
        uniforms, last = np.zeros((capacity, 2), np.float32), -1
        while queue and len(served) < capacity:
            last += decomposed or not served or queue[0].row != served[-1].row
            if last == size:
                break
            pick, want = len(served), queue.popleft()
            rows[last], row[pick] = want.row, last
            member[pick], token[pick], uniforms[pick] = want.pick()
            served.append(want)
        history = self._history(served, size) if decomposed else None
        picks = Picks(row, member, token, uniforms)
        most = max(want.strand.continuation.alternatives for want in served)
        found = jax.device_get(self._stack.read(hidden, rows, picks, history, sampling, most))
        for pick, (_, job, node, strand) in enumerate(served):
            strand.log_probs.append(found.log_probs[pick])
            strand.entropies.append(found.entropy[pick])
            if found.uncertainty is not None:
                strand.uncertainty.append(found.uncertainty[pick])
                strand.log_likelihood += found.log_probs[pick]
            if count := strand.continuation.alternatives:
                values, ids = (part[pick, :count].tolist() for part in found.top)
                strand.alternatives.append(dict(zip(ids, values, strict=True)))
            job.advance(node, strand, int(found.token[pick]))

    def _history(self, wants: Sequence[Want], size: int) -> History:
        log_likelihood = np.zeros((self.members, size), np.float32)
        precedes = np.zeros((size, size), bool)
        for pick, (*_, strand) in enumerate(wants):
            log_likelihood[:, pick] = strand.log_likelihood - strand.log_likelihood.max()
            precedes[:pick, pick] = [earlier.strand is strand for earlier in wants[:pick]]
        return History(log_likelihood, precedes)


def _up_to(sizes: Sequence[int], limit: int) -> Sequence[int]:
    return [size for size in sizes if size <= limit] or sizes[:1]


def _fitting_size(count: int, sizes: Sequence[int]) -> int:
    """The smallest size that holds `count`, or the one below if that wastes less on padding."""
    index = min(bisect_left(sizes, count), len(sizes) - 1)
    too_empty = count + _FIXED_COST < 0.6 * (sizes[index] + _FIXED_COST)
    return sizes[index - 1] if index and too_empty else sizes[index]
