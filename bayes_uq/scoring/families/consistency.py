"""Scores from how often the same text comes back. Texts are compared once normalised."""

from collections import Counter

from bayes_uq.scoring.evidence import Note
from bayes_uq.scoring.meanings import check_enough
from bayes_uq.scoring.steps import UNIT, score, source
from bayes_uq.scoring.text import normalise

_FAMILY, _COLE = "consistency", "Cole et al. 2023"


@source
def votes(samples: list[str]) -> Counter[str]:
    """How often each normalised text was sampled."""
    check_enough(samples, 2)
    return Counter(map(normalise, samples))


@score(_FAMILY, "confidence", UNIT, _COLE, published="repetition", steady=True)
def mismatch_rate(answer: str, samples: list[str]) -> float:
    """Share of the samples that differ from the answer."""
    check_enough(samples, 1)
    return sum(normalise(sample) != normalise(answer) for sample in samples) / len(samples)


@score(_FAMILY, "uncertainty", "1/samples to 1", _COLE, published="diversity")
def distinct_share(votes: Counter[str]) -> float:
    """Distinct texts as a share of the samples."""
    return len(votes) / votes.total()


@score(_FAMILY, "uncertainty", UNIT, "Wang et al. 2023", published="self-consistency")
def self_inconsistency(votes: Counter[str], note: Note) -> float:
    """Share of the samples outside the most frequent text, which a note gives."""
    [(text, count)] = votes.most_common(1)
    note(f"Most frequent: {text}")
    return 1 - count / votes.total()


@score(_FAMILY, "uncertainty", "0 or 1", "Huang et al. 2024", published="binary consistency")
def binary_inconsistency(votes: Counter[str]) -> bool:
    """Whether any two samples differ."""
    return len(votes) > 1
