"""Evidence from comparing answers with one another."""

from collections.abc import Sequence, Sized
from itertools import product

import numpy as np
from jaxtyping import Float, Int

from bayes_uq.errors import InputError
from bayes_uq.generation.requests import Completion
from bayes_uq.measures.votes import ENTAILS
from bayes_uq.records.rows import Row
from bayes_uq.scoring.gathering import Desk
from bayes_uq.scoring.settings import Settings
from bayes_uq.scoring.steps import source

Clusters = Int[np.ndarray, " m"]


def check_enough(samples: Sized, least: int) -> None:
    """Refuse a score that so few samples would leave at its floor, or undefined."""
    if len(samples) < least:
        raise InputError(f"This takes at least {least} of the samples; the row has {len(samples)}.")


def led(lead: str, texts: Sequence[str]) -> list[str]:
    """Answers as a cross-encoder sees them."""
    return [lead + text for text in texts]


async def all_pairs(desk: Desk, texts: Sequence[str]) -> np.ndarray:
    """The desk's result for each text, as the premise, against each."""
    distinct = list(dict.fromkeys(texts))
    found = np.array(await desk(product(distinct, distinct)))
    index = [distinct.index(text) for text in texts]
    return found.reshape(len(distinct), len(distinct), *found.shape[1:])[np.ix_(index, index)]


async def both_ways(desk: Desk, text: str, others: Sequence[str]) -> np.ndarray:
    """The desk's results from a text to each of the others, and then from each to it."""
    found = await desk([*((text, other) for other in others), *((other, text) for other in others)])
    return np.stack([found[: len(others)], found[len(others) :]])


async def cluster(nli: Desk, texts: Sequence[str]) -> Clusters:
    """Each text joins the first cluster whose first text it entails and is entailed by.

    That is the rule of Farquhar et al. (2024). Filling one cluster at a time gives the same result
    and asks for few pairs: the reverse direction only where the forward one holds.
    """
    check_enough(texts, 2)
    numbers: dict[str, int] = {}
    remaining, count = list(dict.fromkeys(texts)), 0
    while remaining:
        first = remaining[0]
        entailed = _entailed(remaining, await nli((first, text) for text in remaining))
        matching = _entailed(entailed, await nli((text, first) for text in entailed))
        numbers |= dict.fromkeys(matching, count)
        remaining, count = [text for text in remaining if text not in numbers], count + 1
    return np.array([numbers[text] for text in texts], np.int32)


def _entailed(texts: Sequence[str], verdicts: Sequence[np.ndarray]) -> list[str]:
    return [text for text, p in zip(texts, verdicts, strict=True) if p.argmax() == ENTAILS]


@source
def question(row: Row) -> str:
    """The row's question or last user message. It is empty for a bare `prompt`."""
    asked = [turn["content"] for turn in row.get("messages", ()) if turn["role"] == "user"]
    return (asked[-1] if asked else row.get("question", "")).strip()


@source
def lead(question: str, settings: Settings) -> str:
    """What goes before each answer in a pair."""
    return f"{question} " if question and settings.nli_input == "question" else ""


@source
async def verdicts(lead: str, samples: list[str], nli: Desk) -> Float[np.ndarray, "m m 3"]:
    """The probabilities that each sample entails, is neutral to and contradicts each."""
    check_enough(samples, 2)
    return await all_pairs(nli, led(lead, samples))


@source
async def answer_verdicts(
    lead: str, answer: str, samples: list[str], nli: Desk
) -> Float[np.ndarray, "2 m 3"]:
    """The same from the answer to each sample, and from each sample to the answer."""
    check_enough(samples, 1)
    return await both_ways(nli, lead + answer, led(lead, samples))


@source
async def all_verdicts(
    lead: str, answer: str, samples: list[str], nli: Desk
) -> Float[np.ndarray, "n n 3"]:
    """`verdicts` with the answer as row and column 0."""
    check_enough(samples, 1)
    return await all_pairs(nli, led(lead, [answer, *samples]))


@source
async def meanings(lead: str, samples: list[str], nli: Desk) -> Clusters:
    """A cluster number for each sample."""
    return await cluster(nli, led(lead, samples))


@source
async def member_meanings(lead: str, member_samples: list[Completion], nli: Desk) -> Clusters:
    """A cluster number for each sample that a posterior's members drew."""
    return await cluster(nli, led(lead, [sample.text for sample in member_samples]))


@source
async def similarities(lead: str, samples: list[str], similarity: Desk) -> Float[np.ndarray, "m m"]:
    """The similarity of each sample to each, from 0 to 1."""
    check_enough(samples, 2)
    return await all_pairs(similarity, led(lead, samples))


@source
async def dissimilarity(answer: str, samples: list[str], similarity: Desk) -> float:
    """One minus the answer's mean similarity to the samples, both ways, without the question."""
    check_enough(samples, 1)
    return 1 - (await both_ways(similarity, answer, samples)).mean()
