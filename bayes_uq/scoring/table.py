"""The named scores. Each rises with uncertainty, and is a pure function of the evidence."""

from collections.abc import Callable, Sequence
from difflib import get_close_matches
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from bayes_uq.errors import InputError
from bayes_uq.generation.requests import Completion
from bayes_uq.measures import graph, semantic, sequences
from bayes_uq.scoring.evidence import FROM_MEMBERS, FROM_SAMPLES, Need


class Score(NamedTuple):
    """One entry of the table. `compute` takes the evidence that `needs` names, in that order.

    Attributes:
        kind: "uncertainty" describes the distribution of answers, "confidence" the one given.
    """

    name: str
    family: str
    kind: Literal["uncertainty", "confidence"]
    needs: tuple[Need, ...]
    compute: Callable[..., Any]
    range: str
    description: str
    citation: str


def _over_tokens(measure: Callable[..., Any], values: Sequence[np.ndarray]) -> np.ndarray:
    """A measure of each sequence, padded so that few lengths are ever compiled."""
    if not values:
        raise InputError("The row has no samples.")
    lengths = np.array([len(value) for value in values])
    mask = np.arange(max(64, 1 << int(lengths.max() - 1).bit_length())) < lengths[:, None]
    padded = np.zeros(mask.shape, np.float32)
    padded[mask] = np.concatenate(values)
    return np.asarray(measure(padded, mask=mask))


def _of_answer(measure: Callable[..., Any], answer: Completion) -> float:
    return _over_tokens(measure, [answer.log_probs[0]])[0]


def _mean_token_entropy(answer: Completion) -> float:
    return _over_tokens(sequences.mean_token_entropy, [answer.entropies])[0]


def _predictive_entropy(samples: Sequence[Completion]) -> np.ndarray:
    return _over_tokens(sequences.predictive_entropy, [sample.log_probs[0] for sample in samples])


def _semantic_entropy(samples: Sequence[Completion], meanings: np.ndarray) -> Any:
    return semantic.semantic_entropy(np.array([s.log_probs.mean() for s in samples]), meanings)


def _token_part(part: int, answer: Completion) -> float:
    assert answer.uncertainty is not None
    return answer.uncertainty[part].sum()


def _meaning_part(part: int, samples: Sequence[Completion], meanings: np.ndarray) -> Any:
    log_likelihoods = np.stack([sample.log_probs.sum(-1) for sample in samples], -1)
    return semantic.decompose_meanings(log_likelihoods, meanings)[part]


_NATS = "0 or more nats"
_FARQUHAR, _LIN, _MALININ = "Farquhar et al. 2024", "Lin et al. 2024", "Malinin and Gales 2021"
_POOL: tuple[Need, ...] = ("member_samples", "member_meanings")

# fmt: off
SCORES = {score.name: score for score in [
    Score("sequence_nll", "information", "confidence", ("answer",),
          partial(_of_answer, sequences.sequence_nll), _NATS,
          "Negative log-probability of the answer.", "Kadavath et al. 2022"),
    Score("perplexity", "information", "confidence", ("answer",),
          partial(_of_answer, sequences.perplexity), "1 or more",
          "Exponential of the answer's mean negative log-probability.", "Fomicheva et al. 2020"),
    Score("mean_token_entropy", "information", "confidence", ("answer",),
          _mean_token_entropy, _NATS,
          "Mean entropy of the next token along the answer.", "Fomicheva et al. 2020"),
    Score("predictive_entropy", "information", "uncertainty", ("samples",),
          _predictive_entropy, _NATS,
          "Mean negative log-probability of the samples.", "Kadavath et al. 2022"),
    Score("semantic_entropy", "information", "uncertainty", ("samples", "meanings"),
          _semantic_entropy, "0 to ln(samples) nats",
          "Entropy over meanings, weighted by likelihood per token.", _FARQUHAR),
    Score("discrete_semantic_entropy", "information", "uncertainty", ("meanings",),
          semantic.discrete_semantic_entropy, "0 to ln(samples) nats",
          "Entropy of the meanings' shares of the samples.", _FARQUHAR),
    Score("eigv", "similarity", "uncertainty", ("entailment",),
          graph.eigv, "1 to samples",
          "A soft count of meanings, from the entailment graph's spectrum.", _LIN),
    Score("degree", "similarity", "uncertainty", ("entailment",),
          graph.degree, "0 to 1",
          "One minus the mean entailment between samples.", _LIN),
    Score("eccentricity", "similarity", "uncertainty", ("entailment",),
          graph.eccentricity, "0 to sqrt(samples - 1)",
          "Spread of the samples in the graph's spectral embedding.", _LIN),
    Score("total", "posterior", "confidence", ("member_answer",),
          partial(_token_part, 0), _NATS,
          "Entropy of the members' mixture, summed over the answer's tokens.", _MALININ),
    Score("aleatoric", "posterior", "confidence", ("member_answer",),
          partial(_token_part, 1), _NATS,
          "The part of total that each member has on its own.", _MALININ),
    Score("epistemic", "posterior", "confidence", ("member_answer",),
          partial(_token_part, 2), _NATS,
          "The part of total that is disagreement between members.", _MALININ),
    Score("semantic_total", "posterior", "uncertainty", _POOL,
          partial(_meaning_part, 0), _NATS,
          "Entropy of the members' mixture over meanings.", "bayes_uq"),
    Score("semantic_aleatoric", "posterior", "uncertainty", _POOL,
          partial(_meaning_part, 1), _NATS,
          "The part of semantic_total that each member has on its own.", "bayes_uq"),
    Score("semantic_epistemic", "posterior", "uncertainty", _POOL,
          partial(_meaning_part, 2), "0 to ln(members) nats",
          "The part of semantic_total that is disagreement between members.", "bayes_uq"),
]}
# fmt: on


def choose_scores(names: Sequence[str] | None, *, members: bool, samples: bool) -> list[Score]:
    """The named scores, or all that a run with or without members and samples can give."""
    if names is None:
        lacking = set() if members else set(FROM_MEMBERS)
        lacking |= set() if samples else {*FROM_SAMPLES, "member_samples"}
        return [score for score in SCORES.values() if lacking.isdisjoint(score.needs)]
    for name in names:
        if name not in SCORES:
            close = get_close_matches(name.lower(), SCORES, n=1)
            hint = f"Did you mean {close[0]!r}? " if close else ""
            raise InputError(f"There is no score {name!r}. {hint}Scores: {', '.join(SCORES)}.")
        if not members and FROM_MEMBERS.intersection(SCORES[name].needs):
            raise InputError(
                f"{name} needs a posterior with at least 2 members, such as --posterior dropout."
            )
    return [SCORES[name] for name in dict.fromkeys(names)]
