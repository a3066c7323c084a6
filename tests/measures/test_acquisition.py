from functools import reduce

import jax
import numpy as np
import pytest
from scipy.special import entr, softmax

import bayes_uq as bq
from bayes_uq.measures import acquisition

KEY = jax.random.key(0)
LOGITS = np.random.default_rng(0).normal(size=(6, 40, 3)).astype(np.float32)


def information(picks):
    """From the whole table of joint labels, as the paper defines it."""
    p = softmax(LOGITS[:, picks].astype(float), -1)
    joint = np.mean([reduce(np.multiply.outer, member) for member in p], 0)
    return entr(joint).sum() - entr(p).sum() / len(p)


def test_picks_are_those_of_a_search_that_skips_nothing(monkeypatch):
    monkeypatch.setattr(acquisition, "_ENTRIES", 64)  # a few inputs at a time, so most are skipped
    expected = []
    for _ in range(4):
        left = set(range(40)) - set(expected)
        expected.append(max(left, key=lambda n: information([*expected, n])))
    picks, gains = bq.batch_bald(LOGITS, 4, key=KEY)
    assert picks.tolist() == expected
    assert gains.sum() == pytest.approx(information(expected), abs=1e-4)


def test_sampled_labellings_estimate_the_same_gains():
    picks, gains = bq.batch_bald(LOGITS, 8, key=KEY, labellings=240)
    assert gains.sum() == pytest.approx(information(picks), rel=0.03)


def test_a_saturated_batch_begins_again_and_ruled_out_classes_are_harmless():
    logits = np.zeros((2, 4, 2), np.float32)
    logits[0, 2:, 0] = logits[1, 2:, 1] = -np.inf  # either of the last two tells the members apart
    picks, gains = bq.batch_bald(logits, 4, key=KEY)
    assert picks.tolist() == [2, 3, 0, 1]
    assert gains == pytest.approx([np.log(2), np.log(2), 0, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "weights"),
    [("power", [0.04, 1, 0.36]), ("softmax", np.exp([0.4, 2, 1.2]))],
)
def test_stochastic_picks_follow_their_weights(kind, weights):
    picks = bq.stochastic_batch(np.tile([0.2, 1, 0.6], 100_000), 3000, key=KEY, kind=kind, beta=2)
    shares = np.bincount(picks % 3) / 3000  # so few of so many that the rest keep their weights
    assert shares == pytest.approx(np.divide(weights, sum(weights)), abs=0.03)


def test_ranks_follow_a_power_law():
    first = [
        bq.stochastic_batch([0.2, 1], 1, key=k, kind="rank", beta=2)[0]
        for k in jax.random.split(KEY, 300)
    ]
    assert np.mean(first) == pytest.approx(1 / (1 + 1 / 4), abs=0.07)


def test_impossible_requests_are_refused():
    with pytest.raises(bq.InputError, match="41 cannot be picked"):
        bq.batch_bald(LOGITS, 41, key=KEY)
    with pytest.raises(bq.InputError, match="no NaN"):
        bq.stochastic_batch([1, np.nan], 1, key=KEY)
    with pytest.raises(bq.InputError, match="two or more members"):
        bq.batch_bald(LOGITS[:1], 1, key=KEY)
