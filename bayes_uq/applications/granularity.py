"""Answers only as specific as the model is sure of, and their marking (Yona et al. 2024)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from bayes_uq.api.tools import desk_for
from bayes_uq.applications import files
from bayes_uq.checks import check_count, check_share, parse_options
from bayes_uq.errors import InputError
from bayes_uq.evaluation.correctness import declines, token_f1
from bayes_uq.generation.generator import Query
from bayes_uq.generation.options import Options
from bayes_uq.records.frames import Records
from bayes_uq.records.rows import Row, Rows
from bayes_uq.scoring.evidence import Evidence
from bayes_uq.scoring.gathering import Desk, gather
from bayes_uq.scoring.meanings import question
from bayes_uq.scoring.replies import clean
from bayes_uq.scoring.steps import source
from bayes_uq.scoring.templates import check_templates, filled
from bayes_uq.scoring.text import normalise


class Granola(NamedTuple):
    """Means over all answers. One that abstains counts as 0 in the first two."""

    accuracy: float
    informativeness: float
    abstentions: float


def drag(
    model: Any,
    rows: Rows,
    *,
    aggregator: Any = None,
    samples: int = 5,
    templates: Mapping[str, str] | None = None,
    **options: Any,
) -> Records:
    """Decoding with response aggregation: the most specific `answer` that fits all `samples`.

    Samples that all agree are the answer, with no further request. Each row also gets `abstain`,
    and `scores.distinct_share`, the distinct samples as a share of all.

    Args:
        model: Anything that `score` takes, as is the `aggregator`, by default the same.
        templates: A replacement for the prompt "aggregate".
        **options: Of generation, such as `temperature` and `seed`.
    """
    check_count("samples", samples, 2, 100)
    tools: dict[str, Any] = {"options": parse_options(Options, options | {"samples": samples})}
    tools |= {"templates": check_templates(templates or {}), "model": desk_for(model)}
    tools["aggregator"] = tools["model"] if aggregator is None else desk_for(aggregator)
    stream, records = map(Evidence, files.read(rows, "answers").rows), Records()
    for evidence in gather(stream, [question, aggregated], tools, first_batch=32):
        answer, drawn = evidence.found.get("aggregated", (None, []))
        scores = {"distinct_share": len(set(map(normalise, drawn))) / samples if drawn else None}
        fields = {"answer": answer, "samples": drawn, "abstain": declines(answer or "")}
        records += [
            files.annotated(evidence.row, scores, evidence.missing.get("aggregated"), **fields)
        ]
    return records


@source
async def aggregated(
    row: Row, question: str, model: Desk, aggregator: Desk, options: Options, templates: dict
) -> tuple[str, list[str]]:
    """The answer, and the samples that it sums up."""
    [reply] = await model([Query(row, options, greedy=False, draws=range(options.samples or 0))])
    drawn = [completion.text for completion in reply]
    if len(set(map(normalise, drawn))) == 1:
        return drawn[0], drawn
    listed = "; ".join(" ".join(text.split()) for text in drawn)
    text = filled("aggregate", templates, question=question or row["prompt"], samples=listed)
    [(summary,)] = await aggregator([Query({"question": text}, replace(options, system=""))])
    return clean(summary.text).strip().partition("\n")[0].removeprefix("Answer:").strip(), drawn


def granola(
    answers: Sequence[str | None],
    levels: Sequence[Sequence[str | Sequence[str]]],
    *,
    least_f1: float = 0.8,
    decay: float = math.log(2),
) -> Granola:
    """GRANOLA accuracy and informativeness, with the share of abstentions.

    Args:
        levels: For each answer, the right ones from finest to coarsest. A level may list aliases.
        least_f1: The token F1 from which an answer matches.
        decay: λ. An answer that first matches level i, from 0, is `exp(-λ i)` informative.

    Examples:
        >>> granola(["Ulm", "Germany", "Rome", "I don't know"], [["Ulm", "Germany"]] * 4)
        Granola(accuracy=0.5, informativeness=0.375, abstentions=0.25)
    """
    check_share("least_f1", least_f1, whole=True)
    if not 0 < len(answers) == len(levels) or any(isinstance(each, str) for each in levels):
        raise InputError("Give a list of right answers, the finest first, for each answer.")
    if not decay >= 0:
        raise InputError(f"decay must be 0 or more, not {decay!r}.")
    given = [(a, each) for a, each in zip(answers, levels, strict=True) if a and not declines(a)]
    matched = [n for pair in given if (n := _finest(*pair, least_f1)) is not None]
    sums = len(matched), sum(math.exp(-decay * n) for n in matched), len(answers) - len(given)
    return Granola(*(total / len(answers) for total in sums))


def _finest(answer: str, levels: Sequence[str | Sequence[str]], least: float) -> int | None:
    for number, level in enumerate(levels):
        aliases = [level] if isinstance(level, str) else level
        if any(token_f1(answer, alias) >= least for alias in aliases):
            return number
    return None
