import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from bayes_uq.errors import InputError
from bayes_uq.measures.alternatives import (
    decompose_labelwise,
    expected_pairwise_kl,
    reverse_mutual_information,
    variation_ratio,
)
from bayes_uq.measures.decomposition import (
    decompose,
    decompose_bernoulli,
    decompose_variance,
    entropy,
    mixture_log_probs,
)

INF = np.inf


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def reference(logits, log_weights):
    p = special.softmax(np.float64(logits), -1)
    w = special.softmax(np.float64(log_weights), 0)
    mixture = (w[..., None] * p).sum(0)
    total, aleatoric = stats.entropy(mixture, axis=-1), (w * stats.entropy(p, axis=-1)).sum(0)
    return mixture, (total, aleatoric, total - aleatoric)


@pytest.mark.parametrize("scale", [0.1, 1, 10, 300])
def test_matches_float64_with_weights(scale):
    logits, log_weights = scale * normal(0, 5, 40, 7), scale * normal(1, 5, 40)
    mixture, parts = reference(logits, log_weights)
    assert_allclose(decompose(logits, log_weights=log_weights), parts, rtol=2e-5, atol=3e-7)
    assert_allclose(np.exp(mixture_log_probs(logits, log_weights=log_weights)), mixture, atol=1e-6)


def test_member_weights_apply_to_the_first_axis_even_when_the_batch_has_that_size():
    logits, log_weights = normal(0, 3, 3, 4), np.float32([0, 2, -INF])
    _, parts = reference(logits, log_weights[:, None])
    assert_allclose(decompose(logits, log_weights=log_weights), parts, rtol=1e-5)


@pytest.mark.parametrize("spread", [1e-3, 0.3])
def test_mutual_information_keeps_its_digits_on_a_large_vocabulary(spread):
    logits = 3 * normal(0, 32000) + np.float32(spread) * normal(1, 8, 32000)
    _, (_, _, expected) = reference(logits, np.zeros(8))
    assert_allclose(decompose(logits).epistemic, expected, rtol=1e-3)


def test_a_batch_over_a_large_vocabulary_keeps_rows_weights_and_gradients_apart():
    logits, log_weights = normal(0, 3, 2, 4, 5000), normal(1, 3, 2, 4)
    logits[:, 0, 1] = logits[0, 0, 1]
    parts = decompose(logits, log_weights=log_weights)
    assert_allclose(parts, reference(logits, log_weights)[1], rtol=1e-5, atol=1e-9)
    assert parts.epistemic[0, 1] == 0
    gradient = jax.jit(jax.vmap(jax.grad(lambda x: decompose(x).aleatoric.sum()), 1, 1))(logits)
    p = special.softmax(np.float64(logits), -1)
    expected = -p * (np.log(p) + stats.entropy(p, axis=-1)[..., None]) / 3
    assert_allclose(gradient, expected, atol=1e-7)


@pytest.mark.parametrize("members", [1, 3, 7])
def test_identical_members_give_exactly_zero(members):
    logits = np.repeat(5 * normal(0, 1, 6, 1001), members, 0)
    logits[..., 3] = -INF

    @jax.jit
    def disagreements(logits, log_weights):
        return (
            decompose(logits, log_weights=log_weights).epistemic,
            decompose_labelwise(logits).epistemic,
            decompose_variance(logits[..., 0]).epistemic,
            expected_pairwise_kl(logits),
            variation_ratio(logits),
        )

    values = np.array(disagreements(logits, 9 * normal(1, members, 6)))
    assert not values.any() and not np.signbit(values).any()


def test_certain_members():
    assert_allclose(decompose(np.float32([[0, -INF], [-INF, 0]])), [np.log(2), 0, np.log(2)], 1e-6)
    assert_allclose(decompose_bernoulli(np.float32([INF, -INF])), [np.log(2), 0, np.log(2)], 1e-6)
    certain = np.float32([[0, -INF], [0, -INF]])
    assert not np.signbit([*decompose(certain), *entropy(certain)]).any()


def test_nan_is_not_hidden():
    assert np.isnan(decompose(np.float32([[0, np.nan], [0, np.nan]]))).all()


def test_half_precision_is_computed_in_float32():
    logits = jnp.asarray(normal(0, 4, 500), jnp.bfloat16)
    parts = decompose(logits)
    assert parts.total.dtype == jnp.float32
    assert_allclose(parts, reference(np.float32(logits), np.zeros(4))[1], rtol=1e-5)


@pytest.mark.parametrize(
    "measure",
    [
        lambda x: entropy(x).sum(),
        lambda x: decompose(x).total,
        lambda x: mixture_log_probs(x)[0],
        lambda x: decompose_labelwise(x).epistemic,
        expected_pairwise_kl,
    ],
)
def test_a_ruled_out_class_changes_neither_value_nor_gradient(measure):
    logits = normal(0, 3, 4)
    padded = np.pad(logits, [(0, 0), (0, 1)], constant_values=-INF)
    both = jax.jit(jax.value_and_grad(measure))
    (value, gradient), (padded_value, padded_gradient) = both(logits), both(padded)
    assert_allclose(padded_value, value, rtol=1e-5)
    assert_allclose(padded_gradient, np.pad(gradient, [(0, 0), (0, 1)]), atol=1e-6)


def test_gradient_matches_the_closed_form_when_one_member_rules_a_class_out():
    logits = normal(0, 2, 3, 4)
    logits[:, 0, 1] = -INF
    p = special.softmax(np.float64(logits), -1)
    terms = special.rel_entr(p, p.mean(1, keepdims=True))
    gradient = jax.jit(jax.vmap(jax.grad(lambda x: decompose(x).epistemic)))(logits)
    assert_allclose(gradient, (terms - p * terms.sum(-1, keepdims=True)) / 3, atol=1e-6)


def test_alternatives_match_their_definitions():
    logits = 2 * normal(0, 5, 40, 7)
    p = special.softmax(np.float64(logits), -1)
    reverse = special.rel_entr(p.mean(0), p).sum(-1).mean(0)
    assert_allclose(reverse_mutual_information(logits), reverse, rtol=1e-5)
    pairwise = special.rel_entr(p[:, None], p[None]).sum(-1).mean((0, 1))
    assert_allclose(expected_pairwise_kl(logits), pairwise, rtol=1e-5)
    labelwise = 1 - (p.mean(0) ** 2).sum(-1), 1 - (p**2).sum(-1).mean(0), p.var(0).sum(-1)
    assert_allclose(decompose_labelwise(logits), labelwise, rtol=1e-5)
    assert_allclose(variation_ratio(logits), 1 - stats.mode(p.argmax(-1)).count / 5, atol=1e-6)
    assert reverse_mutual_information(np.float32([[0, -INF], [0, -500]])) == INF


def test_variance_obeys_the_law_of_total_variance():
    means, variances = normal(0, 5, 3), normal(1, 5, 3) ** 2
    second_moment = (variances + np.float64(means) ** 2).mean(0)
    parts = decompose_variance(means, variances)
    assert_allclose(parts.total, second_moment - means.mean(0) ** 2, rtol=1e-5)
    assert_allclose(parts.epistemic, means.var(0), rtol=1e-5)
    assert_allclose(decompose_variance(means, 0.5).aleatoric, [0.5] * 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: decompose(np.zeros((2, 5, 1))), "decompose_bernoulli"),
        (lambda: decompose(np.zeros(5)), "members"),
        (lambda: decompose(np.zeros((2, 5, 3)), log_weights=np.zeros(5)), "log_weights"),
        (lambda: decompose(np.zeros((2, 3)), log_weights=np.zeros((2, 3))), "class axis"),
        (lambda: decompose_variance(np.zeros((3, 3)), np.ones(3)), "members first"),
    ],
)
def test_wrong_shapes_are_explained(call, message):
    with pytest.raises(InputError, match=message):
        call()
