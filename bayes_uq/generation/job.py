"""A request in progress: its prompt, and the tree of its continuations.

Continuations that are still identical sit on one node, so each distinct token is computed once.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from bayes_uq.generation.attention import Span
from bayes_uq.generation.readout import GREEDY, SAMPLE, Readout
from bayes_uq.generation.requests import Completion, Continuation, Request
from bayes_uq.generation.slots import Slots
from bayes_uq.models.language_model import LanguageModel


class Strand:
    """One continuation, and what is known so far of its tokens."""

    def __init__(self, continuation: Continuation, members: int) -> None:
        self.continuation = continuation
        self.ids: list[int] = []
        self.log_probs: list[Float[np.ndarray, " members"]] = []
        self.entropies: list[float] = []
        self.uncertainty: list[Float[np.ndarray, "3"]] = []
        self.alternatives: list[dict[int, float]] = []
        self.state: Float[np.ndarray, " width"] | None = None
        self.log_likelihood = np.zeros(members)
        self.truncated = self.ended = False
        self.random = (
            None if continuation.seed is None else np.random.default_rng(continuation.seed)
        )

    def record(self, found: Readout, pick: int, state: Float[np.ndarray, " width"] | None) -> None:
        """Keep the statistics of the next token, from a readout that is on the host."""
        self.log_probs.append(found.log_probs[pick])  # type: ignore[arg-type]
        self.entropies.append(found.entropy[pick])  # type: ignore[arg-type]
        if found.uncertainty is not None:
            self.uncertainty.append(found.uncertainty[pick])  # type: ignore[arg-type]
            self.log_likelihood += found.log_probs[pick]
        if found.top is not None and (count := self.continuation.alternatives):
            values, ids = (part[pick, :count].tolist() for part in found.top)
            self.alternatives.append(dict(zip(ids, values, strict=True)))
        if state is not None and self.continuation.state:
            self.state = state.astype(np.float32)


@dataclass(slots=True)
class Node:
    """A token to feed to the model, and the strands that need what the model says after it.

    Attributes:
        token: While the host does not know it, `~row`: the device chose it after that row.
        ahead: The node that was queued for the next token, before that was known.
    """

    token: int
    parent: Node | None
    strands: list[Strand] = field(default_factory=list)
    children: dict[int, Node] = field(default_factory=dict)
    lineage: tuple[int, ...] = ()  # where it and its ancestors stand in `Job.slots`, once fed
    ahead: Node | None = None


class Want(NamedTuple):
    """A strand's need for the token after a node, which is at `row` of the current step."""

    row: int
    job: Job
    node: Node
    strand: Strand

    def pick(self) -> tuple[int, int, float, float]:
        """The member, token and uniforms of `Picks`. It uses up the strand's random numbers."""
        continuation, random = self.strand.continuation, self.strand.random
        if continuation.given is not None:
            return continuation.member, continuation.given[len(self.node.lineage) - 1], 0, 0
        if random is None:
            return continuation.member, GREEDY, 0, 0
        return continuation.member, SAMPLE, random.random(), random.random()


def most_nodes(request: Request) -> int:
    """The most nodes that a request's tree can come to have."""
    return sum(len(each.given or ()) or request.max_new_tokens for each in request.continuations)


class Job:
    """The tree's root is the prompt's last token, since its output starts every continuation.

    Attributes:
        slots: Those of the prompt before the root, then those of the nodes fed so far.
        fed: How much of the prompt before the root is in the cache.
        worst_case: The most nodes that the tree can come to have.
    """

    def __init__(self, request: Request, model: LanguageModel, members: int) -> None:
        self.request, self._model, self._members = request, model, members
        self.stem = request.prompt[:-1] if request.continuations else ()
        self.worst_case = most_nodes(request)
        self.strands: list[Strand] = []
        self.restart()

    def restart(self) -> None:
        """Forget all progress. The seeds bring the same tokens back."""
        for strand in self.strands:
            strand.ended = True  # so that what the device still owes it is dropped
        self.strands = [Strand(each, self._members) for each in self.request.continuations]
        self.slots: list[int] = []
        self.fed, self._unended = 0, len(self.strands)
        self.waiting: deque[Node] = deque()
        if self.strands:
            root = Node(self.request.prompt[-1], None, list(self.strands))
            self.waiting.append(root)
            for strand in self.strands:  # given tokens need not wait for one another
                node = root
                for token in (strand.continuation.given or ())[:-1]:
                    node = self._extend(node, token, strand)

    @property
    def nodes(self) -> int:
        """How many nodes have been fed."""
        return len(self.slots) - len(self.stem)

    @property
    def unfed(self) -> int:
        """How much of the prompt is still to prefill."""
        return len(self.stem) - self.fed

    @property
    def pending(self) -> int:
        """How many tokens could be fed now."""
        return len(self.stem) - self.fed + len(self.waiting)

    @property
    def finished(self) -> bool:
        """Whether every continuation has ended."""
        return not self._unended

    def feed(
        self, room: int, pool: Slots, tokens: list[tuple[int, int, int]], wants: list[Want]
    ) -> Span:
        """Add up to `room` of (id, position, slot) to a step's `tokens`, and their `wants`."""
        stem, start = len(self.stem), self.fed
        self.fed = min(stem, start + room)
        tokens += [(self.stem[i], i, self.slots[i]) for i in range(start, self.fed)]
        prefilled = self.fed - start
        count = min(room - prefilled, len(self.waiting), pool.free)
        visible = np.zeros((prefilled + count, len(self.slots) + count), bool)
        visible[:prefilled, :stem] = np.arange(stem) <= np.arange(start, self.fed)[:, None]
        visible[prefilled:, :stem] = True
        for sees in visible[prefilled:]:
            node = self.waiting.popleft()
            node.lineage = (*(node.parent.lineage if node.parent else ()), len(self.slots))
            sees[list(node.lineage)] = True
            self.slots.append(pool.take())
            wants += [Want(len(tokens), self, node, strand) for strand in node.strands]
            tokens.append((node.token, stem + len(node.lineage) - 1, self.slots[-1]))
        return Span(np.array(self.slots, np.int32), visible)

    def run_ahead(self, want: Want) -> bool:
        """Queue the token that the device is choosing, unless another strand might share it."""
        row, _, node, strand = want
        if strand.ended or strand.continuation.given is not None or len(node.strands) > 1:
            return False
        if len(node.lineage) < self.request.max_new_tokens:
            node.ahead = Node(~row, node, [strand])
            self.waiting.append(node.ahead)
        return node.ahead is not None

    def advance(self, node: Node, strand: Strand, token: int) -> None:
        """Append the token that a strand got after `node`, and queue it unless that ends it."""
        strand.ids.append(token)
        if (given := strand.continuation.given) is not None:
            strand.ended = len(strand.ids) == len(given)
        elif self._ends(strand.ids):
            strand.ended = True
        elif len(strand.ids) >= self.request.max_new_tokens:
            strand.ended = strand.truncated = True
        elif node.ahead is None:
            self._extend(node, token, strand)
        else:
            node.ahead.token = token
        self._unended -= strand.ended
        if strand.ended and node.ahead is not None:
            self.waiting = deque(each for each in self.waiting if strand not in each.strands)

    def completions(self) -> Iterator[Completion]:
        """The finished continuations, in the request's order."""
        for strand in self.strands:
            ids = tuple(strand.ids)
            text = self._model.tokenizer.decode(ids[: len(ids) - (ids[-1] in self._model.end_ids)])
            cut = min((text.find(stop) for stop in self.request.stop if stop in text), default=None)
            pieces, alternatives = _spell(self._model.tokenizer.decode, ids, strand.alternatives)
            yield Completion(
                text[:cut].strip(),
                ids,
                np.stack(strand.log_probs, -1),
                np.array(strand.entropies, np.float32),
                strand.truncated,
                np.stack(strand.uncertainty, -1) if strand.continuation.decompose else None,
                pieces,
                alternatives or None,
                strand.state,
            )

    def _extend(self, node: Node, token: int, strand: Strand) -> Node:
        child = node.children.get(token)
        if child is None or child.lineage:  # one that was fed already has no output to share
            child = node.children[token] = Node(token, node)
            self.waiting.append(child)
        child.strands.append(strand)
        return child

    def _ends(self, ids: list[int]) -> bool:
        if ids[-1] in self._model.end_ids:
            return True
        if not self.request.stop:
            return False
        text = self._model.tokenizer.decode(ids)  # all of it: a tail may start inside a character
        return any(stop in text for stop in self.request.stop)


def _spell(
    decode: Callable[[Sequence[int]], str],
    ids: Sequence[int],
    alternatives: Sequence[dict[int, float]],
) -> tuple[tuple[str, ...], tuple[tuple[tuple[str, float], ...], ...]]:
    """The text that each token adds, and that each of its alternatives would have added.

    A token's text depends on the one before it. A character that spans several tokens goes to the
    last of them, and the others are empty.
    """
    pieces, others, start, done = [], [], 0, 0
    for at, token in enumerate(ids):
        known = len(decode(ids[start:done]))
        piece = decode(ids[start : at + 1])[known:]
        unfinished = piece.endswith("\ufffd") and at - done < 3 and at + 1 < len(ids)
        pieces.append("" if unfinished else piece)
        if alternatives:
            others.append(
                tuple(
                    (pieces[-1] if i == token else decode([*ids[start:at], i])[known:], log_prob)
                    for i, log_prob in alternatives[at].items()
                )
            )
        if not unfinished:
            start, done = done, at + 1
    return tuple(pieces), tuple(others)
