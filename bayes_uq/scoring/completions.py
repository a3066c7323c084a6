"""The stages that get each row's answer and samples. Each takes and gives a stream of rows."""

from collections.abc import Collection, Iterable, Iterator
from itertools import tee

from bayes_uq.errors import InputError
from bayes_uq.generation.engine import Engine
from bayes_uq.generation.generator import Generator, Query, Reply
from bayes_uq.generation.local import run_each
from bayes_uq.generation.options import Options, Sampling
from bayes_uq.generation.prompts import make_prompt
from bayes_uq.generation.requests import Continuation, Request
from bayes_uq.records.rows import Row
from bayes_uq.scoring.evidence import Evidence, require
from bayes_uq.scoring.settings import STATE

ALTERNATIVES = 10
_UNFORCED = "The probabilities of text that a row brings can only come from a local model."


def add_answers(
    stream: Iterable[Evidence],
    generator: Generator | None,
    options: Options,
    needs: Collection[str],
    *,
    draws: int,
) -> Iterator[Evidence]:
    """The texts `answer` and `samples`, and their completions `completion` and `draws`.

    Text that a row brings is kept, and is teacher-forced if its probabilities are needed.
    """
    can_force = generator is not None and "weights" in generator.abilities
    alternatives = ALTERNATIVES * ("alternatives" in needs)
    states = "states" in needs or STATE in needs

    def queries(row: Row) -> list[tuple[Query, bool, bool]]:
        """Each with whether it gives the answer, and whether the samples."""
        answered, sampled = "answer" in row, bool(row.get("samples"))
        nothing = Query(row, options, greedy=False, states=states)
        new = nothing if answered else nothing._replace(greedy=True, alternatives=alternatives)
        listed = [(new._replace(draws=range(0 if sampled else draws)), not answered, not sampled)]
        if can_force and answered and "completion" in needs:
            given = nothing._replace(given=(row["answer"],), alternatives=alternatives)
            listed.append((given._replace(ended=row.get("truncated") is not True), True, False))
        if can_force and sampled and "draws" in needs:
            listed.append((nothing._replace(given=tuple(row["samples"])), False, True))
        return listed

    ahead, behind = tee((evidence, queries(evidence.row)) for evidence in stream)
    flat = (query for _, listed in ahead for query, *_ in listed)
    replies = map(_unanswered, flat) if generator is None else generator.complete(flat)
    for evidence, listed in behind:
        if "answer" in evidence.row:
            evidence.found["answer"] = evidence.row["answer"].strip()
        if evidence.row.get("samples"):
            evidence.found["samples"] = [text.strip() for text in evidence.row["samples"]]
        for _, has_answer, has_samples in listed:
            _keep(evidence, next(replies), has_answer, has_samples)
        for need in {"completion", "draws"} - evidence.found.keys():
            evidence.missing.setdefault(need, _UNFORCED)
        yield evidence


def add_members(
    stream: Iterable[Evidence],
    engine: Engine,
    options: Options,
    *,
    with_answer: bool,
    draws: int,
    sampling: Sampling,
    keep_given: bool = False,
) -> Iterator[Evidence]:
    """`member_answer` and `member_samples`: the answer and `draws` new samples, under each member.

    With `keep_given`, a row's own samples are scored in place of new ones.
    """

    def request(evidence: Evidence) -> Request | InputError:
        try:
            prompt = make_prompt(engine.model, evidence.row, options)
            asked = prompt.draws(range(draws), members=engine.members)
            if keep_given and evidence.row.get("samples"):
                asked = [prompt.given(text) for text in evidence.row["samples"]]
            if with_answer:
                asked.insert(0, Continuation(given=evidence["completion"].ids, decompose=True))
            return prompt.request(*asked)
        except InputError as error:
            return error

    ahead, behind = tee(stream)
    for evidence, reply in zip(
        behind, run_each(engine, map(request, ahead), sampling), strict=True
    ):
        with evidence.gathering("member_answer", "member_samples"):
            completions = require(reply)
            evidence.found["member_samples"] = completions[with_answer:]
            if with_answer:
                evidence.found["member_answer"] = completions[0]
        yield evidence


def _unanswered(query: Query) -> Reply:
    lacks = "answer" if query.greedy else "samples"
    asks = query.greedy or query.draws
    return InputError(f"The row has no {lacks!r}, and there is no model to ask.") if asks else ()


def _keep(evidence: Evidence, reply: Reply, has_answer: bool, has_samples: bool) -> None:
    found = evidence.found
    with evidence.gathering(
        *["answer", "completion"] * has_answer, *["samples", "draws"] * has_samples
    ):
        completions = list(require(reply))
        if has_answer:
            found["completion"] = completions.pop(0)
            found.setdefault("answer", found["completion"].text)
        if has_samples:
            found["draws"] = completions
            found.setdefault("samples", [completion.text for completion in completions])
