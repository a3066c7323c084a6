"""Each guarantee, over 1,000 seeded resamples of a population whose truth is known."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import binom, norm

from bayes_uq.errors import InputError
from bayes_uq.evaluation.abstention import risk_threshold, rows_needed
from bayes_uq.evaluation.conformal import conformal_intervals, conformal_sets

RESAMPLES = 1000
GRID = (np.arange(2000) + 0.5) / 2000


@pytest.mark.parametrize(
    ("error", "least_found"),
    [
        (GRID**2 * 0.8, 0.9),
        (np.full(2000, 0.101), 0),  # every threshold just breaks the promise
        (np.where(GRID < 0.1, 0.2, np.where(GRID < 0.7, 0.01, 0.6)), 0.7),  # confident errors
    ],
    ids=["rising", "flat", "not monotone"],
)
def test_the_risk_is_kept_with_the_stated_confidence(error, least_found):
    random, risks = np.random.default_rng(0), []
    for rows in random.integers(len(GRID), size=(RESAMPLES, 500)):
        correct = random.random(len(rows)) > error[rows]
        threshold = risk_threshold(GRID[rows], correct, reference=GRID[::10], risk=0.1)
        if threshold is not None:
            risks.append(error[threshold >= GRID].mean())
    assert np.sum(np.array(risks) > 0.1) <= binom.ppf(0.99, RESAMPLES, 0.05)
    assert len(risks) >= least_found * RESAMPLES


def test_a_threshold_takes_just_as_many_faultless_answers_as_is_said():
    def threshold(rows):
        return risk_threshold(np.zeros(rows), np.ones(rows, bool), reference=GRID, risk=0.1)

    assert rows_needed(0.1, 0.95) == 42
    assert threshold(41) is None
    assert threshold(42) == GRID[-1]


@pytest.mark.parametrize("method", ["smallest", "adaptive"])
def test_sets_cover_even_if_the_model_is_overconfident(method):
    random = np.random.default_rng(0)
    truth = random.dirichlet(np.ones(5), 400)
    stated = truth**3 / (truth**3).sum(1, keepdims=True)
    labels = (random.random((400, 1)) > truth.cumsum(1)).sum(1)
    covered = []
    for rows in random.integers(400, size=(RESAMPLES, 12)):
        fit, new = rows[:9], rows[9:]
        sets = conformal_sets(stated[fit], labels[fit], coverage=0.8, method=method)
        covered += [y in found for y, found in zip(labels[new], sets(stated[new]), strict=True)]
    assert np.mean(covered) == pytest.approx(0.8, abs=0.025)  # exactly 8 / (9 + 1) without ties


@pytest.mark.parametrize("scaled", [False, True])
def test_intervals_cover_even_if_the_std_is_too_small(scaled):
    random, noise, coverages = np.random.default_rng(0), np.linspace(0.5, 3, 19), []
    for _ in range(RESAMPLES):
        true = random.choice(noise, 19)
        targets, std = random.normal(5, true), true / 4 if scaled else None
        intervals = conformal_intervals(np.full(19, 5), targets, std=std, coverage=0.9)
        low, high = intervals(np.full(19, 5), noise / 4 if scaled else None)
        coverages.append(np.mean(norm.cdf(high, 5, noise) - norm.cdf(low, 5, noise)))
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.007)  # exactly 18 / (19 + 1)


def test_sets_take_named_classes_jax_arrays_and_any_number_of_choices():
    named = conformal_sets([{"a": 0.7, "b": 0.3}] * 9, ["a"] * 6 + ["b"] * 3)
    assert named([{"a": 0.35, "b": 0.65}, {"a": 0.8, "b": 0.1, "c": 0.1}]) == [["b", "a"], ["a"]]
    sets = conformal_sets(jnp.array([[0.7, 0.3]] * 9), list(jnp.zeros(9, int)))
    assert sets(jnp.array([[0.1, 0.2, 0.7]])) == [[2]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: conformal_sets([[0.5, 0.5]] * 8, [0] * 8), "at least 9"),
        (lambda: conformal_sets([[2.0, -1.0]] * 9, [0] * 9), "softmax"),
        (lambda: conformal_sets([[0.5, 0.5]] * 9, [2] * 9), "not among the classes"),
        (lambda: conformal_sets([[0.5, 0.5]] * 9, [0] * 9, coverage=90), "below 1"),
        (lambda: conformal_intervals(np.zeros((9, 1)), np.zeros(9)), "shape"),
        (lambda: conformal_intervals(np.zeros(9), np.zeros(9), std=np.ones(9))([0]), "with std"),
    ],
)
def test_what_would_void_a_guarantee_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
