import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from bayes_uq.errors import InputError
from bayes_uq.measures.sequences import decompose_sequence, decompose_tokens, sequence_nll


def test_expectation_equals_the_decomposition_over_all_sequences():
    # Four Markov chains over three symbols; state 3 is the start.
    chains = special.log_softmax(2 * np.random.default_rng(0).normal(size=(4, 4, 3)), -1)
    tokens = np.array(list(itertools.product(range(3), repeat=4)))
    previous = np.pad(tokens[:, :-1], [(0, 0), (1, 0)], constant_values=3)
    likelihood = np.exp(chains[:, previous, tokens].sum(-1))
    mixture = likelihood.mean(0)
    total, aleatoric = stats.entropy(mixture), stats.entropy(likelihood, axis=1).mean()
    parts = np.array(decompose_sequence(chains[:, previous], tokens))
    assert_allclose(parts @ mixture, [total, aleatoric, total - aleatoric], rtol=1e-5)


def test_padding_on_either_side_changes_neither_value_nor_gradient():
    logits, tokens = np.random.default_rng(0).normal(size=(3, 2, 5)), np.array([4, 1])
    padding = [(0, 0), (1, 1), (0, 0)]
    both = jax.jit(jax.value_and_grad(lambda x, y, m: decompose_sequence(x, y, mask=m).total))
    value, gradient = both(logits, tokens, None)
    padded_value, padded_gradient = both(
        np.pad(logits, padding, constant_values=np.nan),
        np.array([-100, 4, 1, 99]),
        np.array([False, True, True, False]),
    )
    assert_allclose(padded_value, value, rtol=1e-6)
    assert_allclose(padded_gradient, np.pad(gradient, padding), atol=1e-6)


def test_a_member_that_rules_out_the_prefix_drops_out():
    logits = np.float32([[[0, -np.inf], [3, 0]], [[0, 0], [0, 0]]])
    parts = np.array(decompose_tokens(logits, np.array([1, 0])))
    assert_allclose(parts[:, 1], [np.log(2), np.log(2), 0], atol=1e-6)


def test_a_token_that_all_rule_out_favours_no_member():
    logits = np.float32([[[0, -np.inf], [0, -np.inf]], [[0, -np.inf], [-np.inf, 0]]])
    assert_allclose(decompose_tokens(logits, np.array([1, 0])).epistemic, [0, np.log(2)], 1e-6)


def test_a_certain_answer_has_positive_zero_nll():
    assert str(sequence_nll(np.zeros(3))) == "0.0"


def test_tokens_must_line_up_with_logits():
    with pytest.raises(InputError, match="length"):
        decompose_tokens(np.zeros((2, 3, 5)), np.zeros(4, int))
