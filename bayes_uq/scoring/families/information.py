"""Scores from the model's probabilities."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from bayes_uq.generation.options import DEFAULT_SAMPLES
from bayes_uq.generation.requests import Completion
from bayes_uq.measures import semantic, sequences
from bayes_uq.measures.votes import claim_conditioned_probability
from bayes_uq.scoring.adaptive import forecast
from bayes_uq.scoring.gathering import Desk
from bayes_uq.scoring.meanings import Clusters
from bayes_uq.scoring.settings import Settings
from bayes_uq.scoring.steps import NATS, UNIT, score
from bayes_uq.scoring.tokens import Tokens, over_tokens

_FAMILY = "information"
_DUAN, _FARQUHAR, _FOMICHEVA = "Duan et al. 2024", "Farquhar et al. 2024", "Fomicheva et al. 2020"
_KADAVATH, _VASHURIN = "Kadavath et al. 2022", "Vashurin et al. 2025"
_PMI_THRESHOLD, _PMI_WEIGHT = 0.0656, 3.599  # LM-Polygraph's defaults


@score(_FAMILY, "confidence", NATS, _KADAVATH, published="maximum sequence probability")
def sequence_nll(log_probs: Tokens) -> float:
    """Negative log-probability of the answer."""
    return over_tokens(sequences.sequence_nll, [log_probs])[0]


@score(_FAMILY, "confidence", NATS, _FOMICHEVA)
def mean_nll(sequence_nll: float, log_probs: Tokens) -> float:
    """Negative log-probability of the answer, per token."""
    return sequence_nll / len(log_probs)


@score(_FAMILY, "confidence", "1 or more", _FOMICHEVA)
def perplexity(log_probs: Tokens) -> float:
    """Exponential of the answer's negative log-probability per token."""
    return over_tokens(sequences.perplexity, [log_probs])[0]


@score(_FAMILY, "confidence", NATS, _FOMICHEVA)
def mean_token_entropy(entropies: Tokens) -> float:
    """Mean entropy of the next token along the answer."""
    return over_tokens(sequences.mean_token_entropy, [entropies])[0]


@score(_FAMILY, "uncertainty", NATS, _KADAVATH, steady=True)
def predictive_entropy(sample_log_probs: list[Tokens]) -> np.ndarray:
    """Mean negative log-probability of the samples."""
    return over_tokens(sequences.predictive_entropy, sample_log_probs)


@score(_FAMILY, "uncertainty", NATS, "Malinin and Gales 2021", steady=True)
def length_normalised_entropy(sample_log_probs: list[Tokens]) -> np.ndarray:
    """Mean of the samples' negative log-probabilities per token."""
    return over_tokens(
        partial(sequences.predictive_entropy, length_normalised=True), sample_log_probs
    )


@score(_FAMILY, "uncertainty", "0 to ln(samples) nats", _FARQUHAR)
def semantic_entropy(sample_log_probs: list[Tokens], meanings: Clusters) -> float:
    """Entropy over meanings, weighted by likelihood per token."""
    return semantic.semantic_entropy(np.array([x.mean() for x in sample_log_probs]), meanings)


@score(_FAMILY, "uncertainty", "0 to ln(samples) nats", _FARQUHAR, steady=True)
def discrete_semantic_entropy(meanings: Clusters, settings: Settings) -> float:
    """Entropy of the meanings' shares of the samples."""
    if settings.adaptive:
        return forecast(list(meanings), settings.samples or DEFAULT_SAMPLES)[0]
    return semantic.discrete_semantic_entropy(meanings)


@score(_FAMILY, "confidence", NATS, _DUAN)
def token_sar(log_probs: Tokens, relevance: Tokens) -> float:
    """Mean negative log-probability of the answer's tokens, weighted by their relevance."""
    return over_tokens(sequences.token_sar, [log_probs], [relevance])[0]


@score(_FAMILY, "uncertainty", "any, in nats", _DUAN)
def sentence_sar(sample_log_probs: list[Tokens], similarities: np.ndarray) -> float:
    """Predictive entropy after samples lend their probability to similar ones."""
    return semantic.sentence_sar(np.array([x.sum() for x in sample_log_probs]), similarities)


@score(_FAMILY, "uncertainty", "any, in nats", _DUAN)
def sar(
    sample_log_probs: list[Tokens], sample_relevance: list[Tokens], similarities: np.ndarray
) -> float:
    """sentence_sar with each sample's token_sar as its negative log-probability."""
    weighted = over_tokens(sequences.token_sar, sample_log_probs, sample_relevance)
    return semantic.sentence_sar(-weighted, similarities)


@score(_FAMILY, "confidence", "any, in nats", "Takayama and Arase 2019", published="PMI")
def negative_pmi(log_probs: Tokens, unprompted_log_probs: Tokens) -> float:
    """How much likelier the answer's tokens are without the prompt than with it, on average."""
    return np.mean(unprompted_log_probs - log_probs)


@score(_FAMILY, "confidence", "any, in nats", "van der Poel et al. 2022", published="CPMI")
def negative_conditional_pmi(
    log_probs: Tokens, unprompted_log_probs: Tokens, entropies: Tokens
) -> float:
    """negative_pmi with the unprompted term times 3.599 where entropy reaches 0.0656, else 0."""
    return np.mean(_PMI_WEIGHT * (entropies >= _PMI_THRESHOLD) * unprompted_log_probs - log_probs)


@score(_FAMILY, "confidence", UNIT, "Fadeeva et al. 2024", published="CCP")
async def ccp_complement(
    lead: str,
    completion: Completion,
    log_probs: Tokens,
    alternatives: Sequence[Sequence[tuple[str, float]]],
    nli: Desk,
) -> float:
    """One minus the probability that no token is swapped for one that contradicts it."""
    pieces, pairs, positions = completion.pieces or (), [], []
    prefixes = accumulate(pieces, initial="")
    for prefix, piece, log_prob, listed in zip(prefixes, pieces, log_probs, alternatives):  # noqa: B905
        options = list(listed)
        if piece in (texts := [text for text, _ in options]):
            del options[texts.index(piece)]
        options.insert(0, (piece, log_prob))
        positions.append(np.array([value for _, value in options], float))
        claims = [lead + (prefix + text).strip() for text, _ in options]
        pairs += [pair for other in claims for pair in ((claims[0], other), (other, claims[0]))]
    labels = np.argmax(await nli(pairs), -1).reshape(-1, 2).T
    split = np.split(labels, np.cumsum([len(position) for position in positions]), axis=1)
    return 1 - np.prod(list(map(claim_conditioned_probability, positions, split[:-1], strict=True)))


@score(_FAMILY, "confidence", NATS, _VASHURIN, steady=True)
def cocoa_nll(sequence_nll: float, dissimilarity: float) -> float:
    """sequence_nll times the answer's mean dissimilarity to the samples."""
    return sequence_nll * dissimilarity


@score(_FAMILY, "confidence", NATS, _VASHURIN, steady=True)
def cocoa_mean_nll(mean_nll: float, dissimilarity: float) -> float:
    """mean_nll times the answer's mean dissimilarity to the samples."""
    return mean_nll * dissimilarity


@score(_FAMILY, "confidence", NATS, _VASHURIN, steady=True)
def cocoa_entropy(mean_token_entropy: float, dissimilarity: float) -> float:
    """mean_token_entropy times the answer's mean dissimilarity to the samples."""
    return mean_token_entropy * dissimilarity
