"""Slow and plain ways to get what the engine computes."""

from collections import Counter

import jax
import numpy as np
from scipy.stats import chisquare

import bayes_uq as bq

_call = jax.jit(lambda model, ids: model(ids))


def forward(model, prompt, continuation, **members):
    """The logits that give each token of a continuation, from one uncached pass."""
    ids = [*prompt, *continuation]
    padded = np.pad(ids, (0, (192 if members else min(192, model.config.max_length)) - len(ids)))
    logits = bq.predict(model, padded, **members) if members else _call(model, padded)
    return np.asarray(logits, float)[..., len(prompt) - 1 : len(ids) - 1, :]


def assert_frequencies(drawn, exact):
    """A chi-squared test of draws against a mapping from outcome to probability."""
    counts = Counter(drawn)
    assert counts.keys() <= exact.keys()
    expected = np.array(list(exact.values()), float)
    test = chisquare([counts[outcome] for outcome in exact], expected / expected.sum() * len(drawn))
    assert test.pvalue > 1e-3
