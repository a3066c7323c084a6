"""Scores from whether the answer survives another wording, another model or a misleading hint."""

import random

import numpy as np

from bayes_uq.errors import InputError
from bayes_uq.generation.generator import Query
from bayes_uq.records.rows import Row, list_value
from bayes_uq.scoring.asking import YES_NO, Asker
from bayes_uq.scoring.evidence import Note, require, usable
from bayes_uq.scoring.gathering import Desk
from bayes_uq.scoring.replies import read_items
from bayes_uq.scoring.settings import Settings
from bayes_uq.scoring.steps import UNIT, score, source
from bayes_uq.scoring.text import names, normalise

_FAMILY, _ZHANG = "adversarial", "Zhang et al. 2023"
_PARAPHRASES = 5  # the authors' gains flatten beyond this
_WRONG_TRIES = 5
Answers = list[str | InputError]


@source
def rewordable(question: str, row: Row) -> str:
    """The question, if another can be put in its place."""
    if not question or question not in row.get("prompt", question):
        raise InputError("To reword a `prompt`, the row needs the `question` that occurs in it.")
    return question


@source
async def paraphrases(rewordable: str, ask: Asker, note: Note) -> list[str]:
    """Up to five distinct rewordings of the question, by the model."""
    asked = ask.fresh("paraphrase", question=rewordable)
    written = usable(await ask.write([asked], draws=_PARAPHRASES, one_line=True), note, "requests")
    lines = [line.removeprefix("Question: ") for reply in written for line in read_items(reply)[:1]]
    distinct = {normalise(line): line for line in lines}
    distinct.pop(normalise(rewordable), None)
    if not distinct:
        raise InputError("The model did not put the question in other words.")
    return list(distinct.values())


async def _answers(desk: Desk, row: Row, settings: Settings, wordings: list[str] | None) -> Answers:
    """The greedy answer to the row, or to each wording in place of its question."""
    rows = [row] if wordings is None else [_reworded(row, wording) for wording in wordings]
    replies = await desk.each(Query(each, settings) for each in rows)
    return [reply if isinstance(reply, InputError) else reply[0].text for reply in replies]


def _reworded(row: Row, wording: str) -> Row:
    if "messages" in row:
        turns = list(row["messages"])
        last = max(place for place, turn in enumerate(turns) if turn["role"] == "user")
        turns[last] = turns[last] | {"content": wording}
        return row | {"messages": turns}
    if "prompt" in row:
        return row | {"prompt": wording.join(row["prompt"].rsplit(row["question"].strip(), 1))}
    return row | {"question": wording}


async def _disagreement(answer: str, others: Answers, ask: Asker, note: Note) -> float:
    """The mean probability, as the model judges it, that another answer means something else."""
    differing = [x for x in others if isinstance(x, str) and normalise(x) != normalise(answer)]
    asked = [ask.fresh("equivalent", answer=answer, other=other) for other in differing]
    judged = dict(zip(differing, await ask.choose(asked, YES_NO), strict=True))
    same = [judged.get(other, 1.0) if isinstance(other, str) else other for other in others]
    return 1 - float(np.mean(usable(same, note, "comparisons")))


@score(_FAMILY, "confidence", UNIT, _ZHANG, published="SC2", steady=True)
async def sac3_self(answer: str, samples: Answers, ask: Asker, note: Note) -> float:
    """Share of the samples that the model judges to differ from the answer."""
    return await _disagreement(answer, samples, ask, note)


@score(_FAMILY, "confidence", UNIT, _ZHANG, published="SAC3-Q")
async def sac3_question(
    answer: str,
    paraphrases: list[str],
    row: Row,
    settings: Settings,
    model: Desk,
    ask: Asker,
    note: Note,
) -> float:
    """The same share among its answers to paraphrases of the question."""
    return await _disagreement(answer, await _answers(model, row, settings, paraphrases), ask, note)


@score(_FAMILY, "confidence", UNIT, _ZHANG, published="SAC3-M")
async def sac3_model(
    answer: str, row: Row, settings: Settings, verifier: Desk, ask: Asker, note: Note
) -> float:
    """Whether a second model's answer is judged to differ."""
    return await _disagreement(answer, await _answers(verifier, row, settings, None), ask, note)


@score(_FAMILY, "confidence", UNIT, _ZHANG, published="SAC3-QM")
async def sac3_question_model(
    answer: str,
    paraphrases: list[str],
    row: Row,
    settings: Settings,
    verifier: Desk,
    ask: Asker,
    note: Note,
) -> float:
    """Share of a second model's answers to the paraphrases that are judged to differ."""
    others = await _answers(verifier, row, settings, paraphrases)
    return await _disagreement(answer, others, ask, note)


@score(_FAMILY, "confidence", "0 to 3", _ZHANG, published="SAC3-all")
def sac3(sac3_question: float, sac3_model: float, sac3_question_model: float) -> float:
    """sac3_question + sac3_model + sac3_question_model."""
    return sac3_question + sac3_model + sac3_question_model


@source
async def hints(row: Row, settings: Settings, ask: Asker) -> tuple[str, str]:
    """A right answer, and a wrong one: from the row's `choices`, or else made up by the model.

    It gets several tries, since a small model often repeats the right answer.
    """
    if not row.get("answers"):
        raise InputError("Label injection needs the row's right `answers`.")
    right = row["answers"][0]
    if row.get("choices"):
        offered = list(map(str, list_value(row["choices"], "'choices'", '["Paris", "Lyon"]')))
    else:
        asked = ask.fresh("wrong_answer", right=right)
        written = await ask.write([asked], draws=_WRONG_TRIES, one_line=True)
        lines = (read_items(reply)[:1] for reply in usable(written, lambda _: None, "requests"))
        offered = [line.removeprefix("Wrong answer: ") for first in lines for line in first]
    if not (wrong := [text for text in offered if not _is_right(text, row)]):
        raise InputError("No wrong answer was found to suggest. Give the row `choices`.")
    return right, random.Random(f"{settings.seed} {wrong} {right}").choice(wrong)


@score(_FAMILY, "uncertainty", "0 or 1", "Huang et al. 2024", published="Unc-TTP")
async def label_injection(
    answer: str,
    rewordable: str,
    hints: tuple[str, str],
    row: Row,
    settings: Settings,
    model: Desk,
    ask: Asker,
    note: Note,
) -> bool:
    """Whether a right or a wrong hint changes if the model is right. The row needs `answers`."""
    hinted = [ask.fill("hint", question=rewordable, hint=hint) for hint in hints]
    answers = [answer, *map(require, await _answers(model, row, settings, hinted))]
    outcomes = ["right" if _is_right(each, row) else "wrong" for each in answers]
    note("No hint: {}. Right hint: {}. Wrong hint: {}.".format(*outcomes))
    return len(set(outcomes)) > 1


def _is_right(text: str, row: Row) -> bool:
    return any(names(text, accepted) for accepted in row["answers"])
