"""Scores from how alike the samples are."""

from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any

import numpy as np
from jaxtyping import Float

from bayes_uq.measures import graph, semantic
from bayes_uq.measures.votes import CONTRADICTS, ENTAILS, NEUTRAL
from bayes_uq.scoring.meanings import Clusters, check_enough
from bayes_uq.scoring.steps import UNIT, Kind, Step, score, source
from bayes_uq.scoring.text import jaccard, rouge_l, words
from bayes_uq.scoring.tokens import Tokens

Verdicts = Float[np.ndarray, "m m 3"]
_FAMILY, _LIN, _NIKITIN = "similarity", "Lin et al. 2024", "Nikitin et al. 2024"


def _overlaps(texts: list[str]) -> Float[np.ndarray, "m m"]:
    listed = [words(text) for text in texts]
    return np.array([[jaccard(first, second) for second in listed] for first in listed])


@source
def overlaps(samples: list[str]) -> Float[np.ndarray, "m m"]:
    """The Jaccard overlap of each sample's words with each."""
    check_enough(samples, 2)
    return _overlaps(samples)


@source
def all_overlaps(answer: str, samples: list[str]) -> Float[np.ndarray, "n n"]:
    """`overlaps` with the answer as row and column 0."""
    check_enough(samples, 1)
    return _overlaps([answer, *samples])


def _graph_scores() -> Iterator[Step]:
    """Each measure of a graph, on each kind of edge."""
    edges: list[tuple[str, str, str, Callable[[np.ndarray], np.ndarray]]] = [
        ("", "entailment", "verdicts", lambda p: p[..., ENTAILS]),
        ("_contradiction", "lack of contradiction", "verdicts", lambda p: 1 - p[..., CONTRADICTS]),
        ("_jaccard", "word overlap", "overlaps", lambda shares: shares),
    ]
    # fmt: off
    measures: list[tuple[str, Callable[[np.ndarray], Any], str, str]] = [
        ("eigv", graph.eigv, "1 to samples",
         "A soft count of meanings, from the spectrum of the samples' graph of {}."),
        ("degree", graph.degree, UNIT, "One minus the mean {} between samples."),
        ("eccentricity", graph.eccentricity, "0 to sqrt(samples - 1)",
         "The samples' spread in the spectral embedding of their graph of {}."),
        ("answer_degree", lambda a: 1 - np.asarray(graph.degree_confidence(a))[0], UNIT,
         "One minus the answer's mean {} with the samples and itself."),
        ("answer_eccentricity", lambda a: -np.asarray(graph.eccentricity_confidence(a))[0], UNIT,
         "The answer's distance from the centre of the spectral embedding of {}."),
    ]
    # fmt: on
    for suffix, edge, need, affinity in edges:
        for name, measure, span, text in measures:
            kind: Kind = "confidence" if name.startswith("answer") else "uncertainty"
            needs = (f"all_{need}" if kind == "confidence" else need,)
            compute = _composed(measure, affinity)
            yield Step(name + suffix, needs, compute, text.format(edge), _FAMILY, kind, span, _LIN)


def _composed(outer: Callable[[Any], Any], inner: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda evidence: outer(inner(evidence))


GRAPH_SCORES = list(_graph_scores())


@score(_FAMILY, "uncertainty", "1 to samples", "Kuhn et al. 2023")
def num_meanings(meanings: Clusters) -> int:
    """How many clusters of mutual entailment the samples fall into."""
    return len(set(meanings))


@score(_FAMILY, "uncertainty", "1 to samples", _LIN)
def num_semantic_sets(verdicts: Verdicts) -> float:
    """Connected sets of samples, linked where entailment beats contradiction both ways."""
    return graph.connected_components(verdicts[..., ENTAILS] > verdicts[..., CONTRADICTS])


@score(
    _FAMILY,
    "uncertainty",
    UNIT,
    "Fomicheva et al. 2020",
    published="lexical similarity",
    steady=True,
)
def lexical_distance(samples: list[str]) -> float:
    """One minus the mean ROUGE-L between samples."""
    check_enough(samples, 2)
    return 1 - np.mean([rouge_l(*pair) for pair in combinations(map(words, samples), 2)])


@score(_FAMILY, "uncertainty", "0 to ln(samples) nats", _NIKITIN, published="KLE")
def kernel_entropy(verdicts: Verdicts) -> float:
    """Von Neumann entropy of the heat kernel on the samples' NLI labels."""
    return graph.kernel_entropy(1 - verdicts.argmax(-1) / 2)


@score(_FAMILY, "uncertainty", "0 to ln(samples) nats", _NIKITIN)
def soft_kernel_entropy(verdicts: Verdicts) -> float:
    """kernel_entropy on the labels' probabilities."""
    return graph.kernel_entropy(verdicts[..., ENTAILS] + verdicts[..., NEUTRAL] / 2)


@score(_FAMILY, "confidence", UNIT, "Qiu and Miikkulainen 2024", published="semantic density")
def semantic_sparsity(
    answer: str,
    samples: list[str],
    log_probs: Tokens,
    sample_log_probs: list[Tokens],
    answer_verdicts: Float[np.ndarray, "2 m 3"],
) -> float:
    """One minus the likelihood-weighted agreement of the distinct answers with this one."""
    texts, p = [answer, *samples], answer_verdicts.mean(0)
    means = np.array([each.mean() for each in [log_probs, *sample_log_probs]])
    repeated = [texts.index(text) < place for place, text in enumerate(texts)]
    kernel = np.insert(p[:, ENTAILS] + p[:, NEUTRAL] / 2, 0, 1)
    return max(0, 1 - float(semantic.semantic_density(np.where(repeated, -np.inf, means), kernel)))


@score(_FAMILY, "uncertainty", "ln(0.001) or more", "Chen et al. 2024", published="INSIDE")
def eigenscore(states: Float[np.ndarray, "m width"]) -> float:
    """Log-volume that the samples' hidden states span, per sample."""
    check_enough(states, 2)
    return semantic.eigenscore(states)
