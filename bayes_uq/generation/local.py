"""The local engine as a generator."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, tee
from typing import get_args

from bayes_uq.errors import InputError
from bayes_uq.generation.engine import Engine
from bayes_uq.generation.generator import Ability, Query, Reply
from bayes_uq.generation.options import Sampling
from bayes_uq.generation.prompts import make_prompt
from bayes_uq.generation.requests import Continuation, Request


class Local:
    """A model whose weights are at hand, so that it has every ability."""

    abilities: frozenset[Ability] = frozenset(get_args(Ability))

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def complete(self, queries: Iterable[Query]) -> Iterator[Reply]:
        """Each query's reply, in order."""
        for sampling, alike in groupby(queries, lambda query: query.options.sampling):
            yield from run_each(self.engine, map(self._request, alike), sampling)

    def unprompted(self, answers: Sequence[tuple[int, ...]]) -> Iterator[Reply]:
        """Each answer's ids, scored as the beginning of a document."""
        start = self.engine.model.start_ids
        lacking = InputError("The model has no token that starts or ends a text.")
        asked = (Request(start, (Continuation(ids),)) if start else lacking for ids in answers)
        return run_each(self.engine, asked, Sampling())

    def _request(self, query: Query) -> Request | InputError:
        if not (query.greedy or query.given or query.draws):
            return Request()
        try:
            prompt = make_prompt(self.engine.model, query.row, query.options)
            given = [prompt.given(text, ended=query.ended) for text in query.given]
        except InputError as error:
            return error
        asked = [*[Continuation()] * query.greedy, *given, *prompt.draws(query.draws)]
        asked[0] = asked[0]._replace(alternatives=query.alternatives)
        return prompt.request(*(each._replace(state=query.states) for each in asked))


def run_each(
    engine: Engine, requests: Iterable[Request | InputError], sampling: Sampling
) -> Iterator[Reply]:
    """`engine.run`, with each error passed on in its place."""
    ahead, behind = tee(
        r if isinstance(r, InputError) else engine.refusal(r) or r for r in requests
    )
    possible = (Request() if isinstance(asked, InputError) else asked for asked in ahead)
    for asked, completions in zip(behind, engine.run(possible, sampling), strict=True):
        yield asked if isinstance(asked, InputError) else completions
