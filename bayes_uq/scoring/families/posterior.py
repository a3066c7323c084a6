"""Scores from a posterior's members."""

from bayes_uq.generation.requests import Completion, member_likelihoods
from bayes_uq.measures.decomposition import Decomposition
from bayes_uq.measures.semantic import decompose_meanings
from bayes_uq.scoring.meanings import Clusters
from bayes_uq.scoring.steps import NATS, score, source

_over_tokens = score("posterior", "confidence", NATS, "Malinin and Gales 2021")
_over_meanings = score("posterior", "uncertainty", NATS, "bayes_uq")


@source
def token_parts(member_answer: Completion) -> Decomposition:
    """Total, aleatoric and epistemic uncertainty at each token of the answer."""
    assert member_answer.uncertainty is not None
    return Decomposition(*member_answer.uncertainty)


@source
def meaning_parts(member_samples: list[Completion], member_meanings: Clusters) -> Decomposition:
    """Total, aleatoric and epistemic uncertainty over meanings."""
    return decompose_meanings(member_likelihoods(member_samples), member_meanings)


@_over_tokens
def total(token_parts: Decomposition) -> float:
    """Entropy of the members' mixture, summed over the answer's tokens."""
    return float(token_parts.total.sum())


@_over_tokens
def aleatoric(token_parts: Decomposition) -> float:
    """The part of total that each member has on its own."""
    return float(token_parts.aleatoric.sum())


@_over_tokens
def epistemic(token_parts: Decomposition) -> float:
    """The part of total that is disagreement between members."""
    return float(token_parts.epistemic.sum())


@_over_meanings
def semantic_total(meaning_parts: Decomposition) -> float:
    """Entropy of the members' mixture over meanings."""
    return float(meaning_parts.total)


@_over_meanings
def semantic_aleatoric(meaning_parts: Decomposition) -> float:
    """The part of semantic_total that each member has on its own."""
    return float(meaning_parts.aleatoric)


@_over_meanings
def semantic_epistemic(meaning_parts: Decomposition) -> float:
    """The part of semantic_total that is disagreement between members."""
    return float(meaning_parts.epistemic)
