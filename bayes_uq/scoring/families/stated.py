"""Scores from the confidence that the model puts into words.

Where a prompt has the model answer anew, the score is still about the row's `answer`: a guess that
is another answer lends it no confidence.
"""

import math

from bayes_uq.errors import InputError
from bayes_uq.measures.votes import average_confidence, pair_rank
from bayes_uq.scoring.asking import PERCENT, PHRASE, Asker, unreadable
from bayes_uq.scoring.evidence import Note, require, usable
from bayes_uq.scoring.replies import read_guess, read_guesses, read_steps
from bayes_uq.scoring.steps import UNIT, score
from bayes_uq.scoring.text import names, naming, normalise

_FAMILY, _TIAN, _XIONG = "stated", "Tian et al. 2023", "Xiong et al. 2024"
_REPLIES = 5  # that are aggregated, as in Xiong et al.
_PSEUDO_COUNT = 0.1


@score(_FAMILY, "confidence", UNIT, _TIAN, published="verbalised confidence, two stages")
async def stated_doubt(answer: str, ask: Asker) -> float:
    """One minus the percentage that the model gives its answer in a second turn."""
    [confidence] = await ask.choose([ask.after(answer, "stated")], PERCENT)
    return 1 - require(confidence)


@score(_FAMILY, "confidence", UNIT, _TIAN, published="linguistic confidence")
async def phrase_doubt(answer: str, ask: Asker) -> float:
    """The same from a phrase such as "Highly likely"."""
    asked = ask.after(answer, "phrase", phrases=", ".join(PHRASE.values))
    [confidence] = await ask.choose([asked], PHRASE)
    return 1 - require(confidence)


@score(_FAMILY, "confidence", UNIT, _XIONG)
async def self_probing(answer: str, ask: Asker) -> float:
    """One minus the percentage that the model gives the answer in a new conversation."""
    [confidence] = await ask.choose([ask.fresh("self_probing", answer=answer)], PERCENT)
    return 1 - require(confidence)


@score(_FAMILY, "confidence", UNIT, _TIAN, published="verbalised confidence, one stage")
async def one_stage_doubt(answer: str, ask: Asker, note: Note) -> float:
    """One minus the percentage that the model states along with its answer."""
    return _doubt(answer, [require(_guess(await _reply(ask, "one_stage")))], note)


@score(_FAMILY, "confidence", UNIT, _XIONG)
async def chain_of_thought_doubt(answer: str, ask: Asker, note: Note) -> float:
    """The same after reasoning."""
    return _doubt(answer, [require(_guess(await _reply(ask, "chain_of_thought")))], note)


@score(_FAMILY, "confidence", UNIT, _XIONG)
async def multi_step_doubt(answer: str, ask: Asker, note: Note) -> float:
    """One minus the product of the percentages that the model gives its steps of reasoning."""
    reply = await _reply(ask, "multi_step")
    guess, steps = read_guess(reply).answer, read_steps(reply)
    if guess is None or not steps or None in steps:
        raise unreadable(reply)
    return _doubt(answer, [(guess, math.prod(step or 0 for step in steps))], note)


@score(_FAMILY, "confidence", UNIT, _TIAN)
async def top_k_doubt(answer: str, ask: Asker, note: Note) -> float:
    """One minus the percentage that the answer gets among four guesses."""
    reply = await _reply(ask, "top_k")
    guesses = read_guesses(reply)
    stated = [(g.answer, g.confidence) for g in guesses if g.answer and g.confidence is not None]
    named = naming([guess.answer or "" for guess in guesses], answer)
    own = next((guess for guess in guesses if guess.answer in named), None)
    if not stated or (own is not None and own.confidence is None):
        raise unreadable(reply)
    return _doubt(answer, stated, note)


@score(_FAMILY, "confidence", UNIT, _XIONG, published="Avg-Conf")
async def avg_conf_doubt(answer: str, ask: Asker, note: Note) -> float:
    """Share of the confidence stated in five sampled replies that goes to other answers."""
    replies = await ask.write([ask.fresh("one_stage")], draws=_REPLIES)
    guesses, confidences = zip(*usable(map(_guess, replies), note, "replies"), strict=True)
    if not any(confidences):
        raise InputError("The model stated a confidence of 0 in every reply.")
    return average_confidence([int(not names(g, answer)) for g in guesses], confidences, 2)[1]


@score(_FAMILY, "confidence", UNIT, _XIONG, published="Pair-Rank")
async def pair_rank_doubt(answer: str, ask: Asker, note: Note) -> float:
    """One minus the answer's probability, as inferred from the order of five lists of guesses."""
    numbers = {normalise(answer): 0}

    def ranking(reply: str | InputError) -> list[int] | InputError:
        if isinstance(reply, InputError):
            return reply
        guesses = [guess.answer or "" for guess in read_guesses(reply)]
        named = naming(guesses, answer)
        texts = [normalise(answer if guess in named else guess) for guess in guesses]
        listed = [numbers.setdefault(text, len(numbers)) for text in dict.fromkeys(texts)]
        return listed or unreadable(reply)

    replies = await ask.write([ask.fresh("top_k")], draws=_REPLIES)
    rankings = usable(map(ranking, replies), note, "replies")
    return 1 - pair_rank(rankings, len(numbers), pseudo_count=_PSEUDO_COUNT)[0]


async def _reply(ask: Asker, template: str) -> str:
    [reply] = await ask.write([ask.fresh(template)])
    return require(reply)


def _guess(reply: str | InputError) -> tuple[str, float] | InputError:
    if isinstance(reply, InputError):
        return reply
    answer, confidence = read_guess(reply)
    return unreadable(reply) if answer is None or confidence is None else (answer, confidence)


def _doubt(answer: str, guesses: list[tuple[str, float]], note: Note) -> float:
    named = naming([guess for guess, _ in guesses], answer)
    for guess, confidence in guesses:
        if guess in named:
            return 1 - confidence
    note(f"The model gave another answer: {guesses[0][0]}")
    return 1.0
