"""Scores against float64 values, most of them confirmed by LM-Polygraph or the authors' code."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from bayes_uq.errors import InputError
from bayes_uq.measures.graph import degree, eccentricity, eigv
from bayes_uq.measures.semantic import discrete_semantic_entropy, semantic_entropy
from bayes_uq.measures.sequences import (
    mean_token_entropy,
    perplexity,
    predictive_entropy,
    sequence_nll,
)

DATA = json.loads((Path(__file__).parents[1] / "data/answer_scores.json").read_text("utf-8"))
CASES = DATA["answer_cases"]
LENGTH = max(len(s["token_logprobs"]) for c in CASES for s in [c["greedy"], *c["samples"]])


def pad(values):
    return np.pad(values, (0, LENGTH - len(values)), constant_values=np.nan)


@jax.jit
def all_scores(greedy, entropies, samples, clusters, entail, contradict):
    mask, sample_mask = greedy == greedy, samples == samples
    sums = -sequence_nll(samples, mask=sample_mask)
    scores = {
        "sequence_nll": sequence_nll(greedy, mask=mask),
        "perplexity": perplexity(greedy, mask=mask),
        "mean_token_entropy": mean_token_entropy(entropies, mask=mask),
        "predictive_entropy": predictive_entropy(samples, mask=sample_mask),
        "length_normalised_pe": predictive_entropy(
            samples, mask=sample_mask, length_normalised=True
        ),
        "semantic_entropy": semantic_entropy(sums / sample_mask.sum(-1), clusters),
        "semantic_entropy_sum_logprob": semantic_entropy(sums, clusters),
        "discrete_semantic_entropy": discrete_semantic_entropy(clusters),
    }
    for score in (eigv, degree, eccentricity):
        both = score(jax.numpy.stack([entail, 1 - contradict]))
        scores[score.__name__], scores[f"{score.__name__}_contra"] = both
    return scores


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_known_values(case):
    scores = all_scores(
        pad(case["greedy"]["token_logprobs"]),
        pad(case["greedy"]["token_entropies"]),
        np.stack([pad(sample["token_logprobs"]) for sample in case["samples"]]),
        np.array(case["expected"]["cluster_ids"]["value"]),
        np.array(case["entail"])[1:, 1:],
        np.array(case["contradict"])[1:, 1:],
    )
    for name, value in scores.items():
        expected = case["expected"][name]["value"]
        assert_allclose(value, expected, err_msg=name, **DATA["tolerance"]["float32"])
        assert not np.signbit(value), name
        assert expected != 0 or value == 0, name


def test_semantic_entropies_take_batches_any_labels_and_padding():
    clusters = np.array([[7, -1, 7, 99], [5, 5, 5, 5]])
    log_likelihoods = np.float32([[-900, -900, -np.inf, -np.inf], [-0.1, -0.7, -0.3, -2]])
    assert_allclose(semantic_entropy(log_likelihoods, clusters), [np.log(2), 0], rtol=1e-6)
    assert_allclose(discrete_semantic_entropy(clusters), [1.5 * np.log(2), 0], rtol=1e-6)
    gradient = jax.jit(jax.vmap(jax.grad(semantic_entropy)))(log_likelihoods, clusters)
    assert_allclose(gradient, 0, atol=1e-6)  # a maximum and a minimum


def test_discrete_entropy_ties_exactly_under_reordering():
    clusters = np.tile([0, 0, 0, 0, 1, 1, 1, 2, 2, 3], (50, 1))
    values = discrete_semantic_entropy(np.random.default_rng(0).permuted(clusters, axis=1))
    assert len(np.unique(values)) == 1


def test_eccentricity_gradient_is_finite_at_ties_and_matches_finite_differences():
    rng = np.random.default_rng(0)
    entailment, direction = rng.uniform(0.7, 1, (4, 4)), rng.normal(size=(4, 4))
    entailment[0, 1:] = entailment[1:, 0] = 0.8

    def reference(a):
        w = np.where(np.eye(4), 1, (a + a.T) / 2)
        values, vectors = np.linalg.eigh(np.eye(4) - w / np.sqrt(np.outer(w.sum(0), w.sum(0))))
        return np.linalg.norm((vectors - vectors.mean(0))[:, values < 0.9])

    step = 1e-6 * direction
    slope = (reference(entailment + step) - reference(entailment - step)) / 2e-6
    gradient = jax.jit(jax.grad(eccentricity))
    assert_allclose(np.sum(gradient(entailment) * direction), slope, rtol=1e-3)
    assert np.isfinite([gradient(np.ones((4, 4))), gradient(np.eye(4))]).all()


def test_graph_needs_a_square_matrix():
    with pytest.raises(InputError, match="square"):
        degree(np.ones((2, 3)))
