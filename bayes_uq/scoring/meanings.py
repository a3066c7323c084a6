"""The stage that compares answers: their entailment matrix, and their clusters by meaning.

`entailment` and `cluster` are generators that yield the pairs they need next, so that many rows can
advance together.
"""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
from jaxtyping import Float, Int

from bayes_uq.errors import InputError
from bayes_uq.scoring.evidence import Evidence, Need
from bayes_uq.scoring.nli import MAX_PAIRS, NLI, Pair, Verdicts

_BATCH_ROWS = 32
# The clusters reuse the pairs of the matrix, and the members' pairs leave the others untouched.
_ORDER: tuple[Need, ...] = ("entailment", "meanings", "member_meanings")


def entailment(
    texts: Sequence[str], verdicts: Verdicts
) -> Generator[list[Pair], None, Float[np.ndarray, "m m"]]:
    """The probability that each text entails each other."""
    distinct = list(dict.fromkeys(texts))
    yield list(product(distinct, distinct))
    matrix = np.array([[verdicts[a, b][0] for b in distinct] for a in distinct])
    index = [distinct.index(text) for text in texts]
    return matrix[np.ix_(index, index)]


def cluster(
    texts: Sequence[str], verdicts: Verdicts
) -> Generator[list[Pair], None, Int[np.ndarray, " m"]]:
    """Each text joins the first cluster whose first text it entails and is entailed by.

    That is the rule of Farquhar et al. (2024). Filling one cluster at a time gives the same result
    and asks for few pairs: the reverse direction only where the forward one holds.
    """
    numbers: dict[str, int] = {}
    remaining, count = list(dict.fromkeys(texts)), 0
    while remaining:
        first = remaining[0]
        yield [(first, text) for text in remaining]
        entailed = [text for text in remaining if verdicts.entails(first, text)]
        yield [(text, first) for text in entailed]
        numbers |= {text: count for text in entailed if verdicts.entails(text, first)}
        remaining, count = [text for text in remaining if text not in numbers], count + 1
    return np.array([numbers[text] for text in texts], np.int32)


def add_meanings(
    stream: Iterable[Evidence],
    load_nli: Callable[[], NLI],
    needs: Collection[Need],
    *,
    with_question: bool,
) -> Iterator[Evidence]:
    """Pack the pairs of many rows into each call of the NLI model."""
    with ThreadPoolExecutor(1) as worker:
        nli = worker.submit(load_nli)  # meanwhile the first rows are traced, which takes one core
        for batch in _batches(stream):
            verdicts = Verdicts(nli.result())
            for need in (need for need in _ORDER if need in needs):
                inquiries = [_inquire(row, need, verdicts, with_question) for row in batch]
                while rounds := [pairs for i in inquiries if (pairs := next(i, None)) is not None]:
                    verdicts.ask(pair for pairs in rounds for pair in pairs)
            yield from batch


def _batches(stream: Iterable[Evidence]) -> Iterator[list[Evidence]]:
    """Small at first, so that results show early, and never with many more than `MAX_PAIRS`."""
    batch: list[Evidence] = []
    size, pairs = 2, 0
    for evidence in stream:
        batch.append(evidence)
        pairs += len(evidence.found.get("texts") or evidence.found.get("member_samples", ())) ** 2
        if len(batch) == size or pairs >= MAX_PAIRS:
            yield batch
            batch, size, pairs = [], min(2 * size, _BATCH_ROWS), 0
    if batch:
        yield batch


def _inquire(
    evidence: Evidence, need: Need, verdicts: Verdicts, with_question: bool
) -> Iterator[list[Pair]]:
    with evidence.gathering(need):
        pooled = need == "member_meanings"
        texts = [s.text for s in evidence["member_samples"]] if pooled else evidence["texts"]
        if len(texts) < 2:
            raise InputError(f"Comparing samples takes at least 2, and the row has {len(texts)}.")
        if with_question and evidence.question:
            texts = [f"{evidence.question} {text}" for text in texts]
        find = entailment if need == "entailment" else cluster
        evidence.found[need] = yield from find(texts, verdicts)
