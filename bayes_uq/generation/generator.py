"""What the scores ask of anything that writes answers: a local model, an endpoint or a function."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, Protocol

from bayes_uq.errors import InputError
from bayes_uq.generation.options import Options
from bayes_uq.generation.requests import Completion
from bayes_uq.records.rows import Row

Ability = Literal[
    "text",  # writes completions
    "log_probs",  # gives their `pieces` and `log_probs`
    "alternatives",  # gives the likeliest tokens at each position
    "weights",  # scores given text, and gives entropies and hidden states
]


class Query(NamedTuple):
    """A row to continue. Its completions come back in the order of these fields.

    Attributes:
        row: Has a `question`, `messages` or a `prompt`.
        greedy: Whether to give the likeliest answer.
        given: Texts to score. It takes "weights".
        draws: Which samples. The same seed, row and number name the same sample.
        ended: Whether the given texts are whole answers, so that their end is scored too.
        alternatives: How many of the likeliest tokens to give at each position of the first.
        states: Whether to give each completion's hidden state. It takes "weights".
    """

    row: Row
    options: Options
    greedy: bool = True
    given: tuple[str, ...] = ()
    draws: range = range(0)
    ended: bool = True
    alternatives: int = 0
    states: bool = False


# A failure that costs one query alone is given in its place, not raised.
Reply = tuple[Completion, ...] | InputError


class Generator(Protocol):
    """Anything that continues rows."""

    @property
    def abilities(self) -> frozenset[Ability]:
        """What its completions can hold."""

    def complete(self, queries: Iterable[Query]) -> Iterator[Reply]:
        """Each query's reply, in order, reading only a bounded number of queries ahead.

        A query that asks for nothing gets `()`. Several of these streams can be open at once, one
        feeding the next. A failure that every query would meet is raised.
        """
