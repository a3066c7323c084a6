"""The stages that get evidence from the language model. Each takes and gives a stream of rows."""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import tee

from bayes_uq.generation.engine import Engine
from bayes_uq.generation.options import DEFAULT_SAMPLES, Options, Sampling
from bayes_uq.generation.prompts import make_prompt
from bayes_uq.generation.requests import Completion, Continuation, Request
from bayes_uq.scoring.evidence import Evidence, Need


def add_centre(
    stream: Iterable[Evidence], engine: Engine, options: Options, *, with_samples: bool
) -> Iterator[Evidence]:
    """The answer and the samples: generated, or teacher-forced where the row brings them."""
    count = DEFAULT_SAMPLES if options.samples is None else options.samples

    def ask(evidence: Evidence) -> Request:
        row = evidence.row
        if row.get("samples"):
            evidence.found["texts"] = [text.strip() for text in row["samples"]]
        with evidence.gathering("prompt", "answer", "samples", "texts"):
            prompt = evidence.found["prompt"] = make_prompt(engine.model, row, options)
            answer = Continuation()
            if "answer" in row:
                answer = prompt.given(row["answer"], ended=row.get("truncated") is not True)
            with evidence.gathering("samples"):
                if not with_samples:
                    return prompt.request(answer)
                if row.get("samples"):
                    return prompt.request(answer, *map(prompt.given, row["samples"]))
                return prompt.request(answer, *prompt.draws(count))
            return prompt.request(answer)
        return Request()

    for evidence, completions in _complete(stream, ask, engine, options.sampling):
        if completions:
            evidence.found["answer"], *evidence.found["samples"] = completions
            evidence.found.setdefault("texts", [sample.text for sample in completions[1:]])
        yield evidence


def add_members(
    stream: Iterable[Evidence],
    engine: Engine,
    needs: Collection[Need],
    *,
    draws: int,
    sampling: Sampling,
    keep_given: bool = False,
) -> Iterator[Evidence]:
    """Every member's probabilities of the centre's answer, and of `draws` samples of theirs.

    With `keep_given`, a row's own samples are scored in place of new ones.
    """
    decomposed = "member_answer" in needs

    def ask(evidence: Evidence) -> Request:
        with evidence.gathering("member_answer", "member_samples"):
            answer = Continuation(given=evidence["answer"].ids, decompose=True)
            prompt = evidence["prompt"]
            samples = prompt.draws(draws, members=engine.members)
            if keep_given and evidence.row.get("samples"):
                samples = [prompt.given(text) for text in evidence.row["samples"]]
            return prompt.request(*[answer] * decomposed, *samples)
        return Request()

    for evidence, completions in _complete(stream, ask, engine, sampling):
        if completions and decomposed:
            evidence.found["member_answer"] = completions[0]
        evidence.found["member_samples"] = completions[decomposed:]
        yield evidence


def _complete(
    stream: Iterable[Evidence],
    ask: Callable[[Evidence], Request],
    engine: Engine,
    sampling: Sampling,
) -> Iterator[tuple[Evidence, tuple[Completion, ...]]]:
    ahead, behind = tee(stream)
    return zip(behind, engine.run(map(ask, ahead), sampling), strict=True)
