"""The local engine: deals requests to the copies of a model, and gives the replies in order."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from flax import nnx
from jaxtyping import PRNGKeyArray

from bayes_uq.devices.memory import gigabytes
from bayes_uq.devices.mesh import local_lanes
from bayes_uq.errors import InputError
from bayes_uq.generation.job import Job, most_nodes
from bayes_uq.generation.lane import Lane
from bayes_uq.generation.options import Sampling
from bayes_uq.generation.requests import Completion, Request
from bayes_uq.generation.sizes import REMEDY, Sizes, default_sizes
from bayes_uq.generation.stack import Stack
from bayes_uq.models.language_model import LanguageModel
from bayes_uq.posteriors.posterior import Posterior


class Engine:
    """Generates and scores continuations under one model, or under all members of a posterior.

    It runs where the weights are. On a mesh, each row of devices is a lane with its own requests.

    Args:
        model: A language model, or a posterior over one.
        key: Draws the posterior's members. Without it the engine runs the centre alone.
        members: How many.
        slots: The tokens that the cache holds at first. It grows if one request alone needs more.
        sizes: By default those for the kind of device. They shrink to fit its memory.
    """

    def __init__(
        self,
        model: LanguageModel | Posterior,
        *,
        key: PRNGKeyArray | None = None,
        members: int | None = None,
        slots: int | None = None,
        sizes: Sizes | None = None,
    ) -> None:
        self.model: LanguageModel = (
            model.module() if isinstance(model, Posterior) else nnx.clone(model)
        )
        stacked, count, linearised = self.model, None, False
        if isinstance(model, Posterior) and key is not None:
            drawn = model.draw_members(key, members)
            count, linearised = len(next(iter(drawn.values()))), model.method.linearised
            stacked = model.module(drawn)
        stack = Stack(self.model, stacked, count, linearised, sizes or default_sizes())
        self.stacks = [stack.on(lane) for lane in local_lanes(stack.mesh)]
        self.members, self.tokens_computed, self._slots = stack.members, 0, slots
        self._idle: list[list[Lane]] = []

    def refusal(self, request: Request) -> InputError | None:
        """Why a request cannot be run, if its cache could outgrow the device's memory."""
        tokens, stack = len(request.prompt) + most_nodes(request), self.stacks[0]
        if (needed := tokens * stack.footprint.slot) <= stack.room:
            return None
        return InputError(
            f"The prompt and its continuations can reach {tokens} tokens, whose cache takes "
            f"{gigabytes(needed)} on each device; {gigabytes(stack.room)} are free. Shorten the "
            f"prompt, or lower samples or max_new_tokens. {REMEDY}"
        )

    def run(
        self, requests: Iterable[Request], sampling: Sampling
    ) -> Iterator[tuple[Completion, ...]]:
        """Each request's completions, in order. Requests are read only as there is room."""
        jobs = (Job(request, self.model, self.members) for request in requests)
        upcoming = deque(islice(jobs, 1))  # the next job, after any that were sent back
        if not upcoming:
            return
        lanes = self._idle.pop() if self._idle else [Lane(s, self._slots) for s in self.stacks]
        unreported, ahead = upcoming.copy(), self.stacks[0].sizes.ahead * len(lanes)
        while upcoming or unreported:
            while (
                upcoming
                and (len(unreported) < ahead or upcoming[0] is not unreported[-1])
                and any(lane.admit(upcoming[0]) for lane in sorted(lanes, key=Lane.load))
            ):
                upcoming.popleft()
                if not upcoming:
                    upcoming.extend(islice(jobs, 1))
                    unreported.extend(upcoming)
            for lane in lanes:
                upcoming.extendleft(lane.send_back())
                self.tokens_computed += lane.step(sampling)
            for lane in lanes:
                lane.collect()
            if not upcoming and not any(lane.running for lane in lanes):
                # Before the last yield, which may never be resumed.
                self._idle = [lanes] if all(lane.rest() for lane in lanes) else self._idle
            while unreported and unreported[0].finished:
                yield tuple(unreported.popleft().completions())
