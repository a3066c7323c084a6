import jax
import numpy as np
import pytest

from bayes_uq.generation.options import Sampling
from bayes_uq.generation.readout import GREEDY, SAMPLE, Picks, read_out
from tests.generation.reference import assert_frequencies

# Spread over several blocks of a vocabulary that does not fill its last one.
P = {699: 0.4, 3: 0.3, 256: 0.15, 255: 0.1, 300: 0.05}
LOGITS = np.full((2, 1, 700), -200, np.float32)
LOGITS[0, 0, 0] = 0
LOGITS[1, 0, list(P)] = np.log(list(P.values())) + 7


def pick(token, uniforms, sampling):
    ones = np.ones(len(uniforms), np.int32)
    picks = Picks(0 * ones, ones, token * ones, np.asarray(uniforms, np.float32))
    return jax.jit(read_out, static_argnums=3)(LOGITS, picks, None, sampling)


@pytest.mark.parametrize(
    ("options", "exact"),
    [
        ({}, P),
        ({"temperature": 0.5}, {token: p**2 for token, p in P.items()}),
        ({"top_k": 2}, {699: 0.4, 3: 0.3}),
        ({"top_k": 5000}, P),
        ({"top_p": 0.8}, {699: 0.4, 3: 0.3, 256: 0.15}),
        # Top-p sees the distribution that temperature and top-k leave: 0.59, 0.33, 0.08.
        ({"temperature": 0.5, "top_k": 3, "top_p": 0.9}, {699: 0.16, 3: 0.09}),
    ],
)
def test_samples_follow_the_exact_distribution(options, exact):
    found = pick(SAMPLE, np.random.default_rng(0).random((20_000, 2)), Sampling(**options))
    tokens = found.token.tolist()
    assert_frequencies(tokens, exact)
    np.testing.assert_allclose(found.log_probs[:, 1], np.log([P[t] for t in tokens]), atol=1e-5)


def test_extreme_random_numbers_never_choose_an_impossible_token():
    found = pick(SAMPLE, [[0, 0], [0, 1], [1, 0], [1, 1]], Sampling())
    assert found.token.tolist() == [3, 255, 699, 699]


def test_greedy_takes_the_members_mode_and_reports_its_entropy():
    found = pick(GREEDY, [[0, 0]], Sampling())
    assert found.token.tolist() == [699]
    assert found.entropy[0] == pytest.approx(-sum(p * np.log(p) for p in P.values()), abs=1e-5)
