"""Exact answers for the GP methods, in NumPy and float64."""

import numpy as np
from flax import nnx
from numpy.testing import assert_allclose

import bayes_uq as bq
from tests.posteriors.conjugate import KEY, X, Y, fit_line


def rbf(a, b, length=1.0):
    return np.exp(-(((a[:, None] - b) / length) ** 2).sum(-1) / 2)


def exact_gp(kernel, x, y, noise, at):
    """The posterior's mean and covariance at new inputs."""
    gain = np.linalg.solve(kernel(x, x) + noise * np.eye(len(x)), kernel(x, at)).T
    return gain @ y, kernel(at, at) - gain @ kernel(x, at)


def sparse_gp_is_the_exact_gp():
    # With an inducing input for each row the bound is tight, at whichever kernel it learns.
    x, y, at = np.array([[0.0], [1.0], [3.0]]), np.array([[1.0], [2], [-1]]), np.c_[[0.5, 2, 9]]
    posterior = bq.wrap(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), bq.deep_gp(1, inducing=3))
    posterior = bq.fit(posterior, (x, y), likelihood=bq.gaussian(0.3), key=KEY, steps=8000)
    gp = posterior.module().last
    length, variance = np.exp(gp.log_length[0]) * x.std(), np.exp(2 * gp.log_std[...])
    mean, covariance = exact_gp(lambda a, b: variance * rbf(a, b, length), x, y, 0.09, at)
    draws = np.asarray(bq.predict(posterior, at, key=KEY, members=4000))[..., 0]
    assert_allclose(draws.mean(0), mean[:, 0], atol=0.08)
    assert_allclose(np.cov(draws.T), covariance, atol=0.05, rtol=0.1)


def sngp_is_regression_on_its_features():
    method = bq.sngp(features=8, ridge=0.5)
    posterior = fit_line(method, likelihood=bq.gaussian(0.5), batch_size=2, steps=20_000)
    at = np.array([[1, 3], [1, 0.5]], np.float32)
    features, new = (np.asarray(posterior.module().features(x), float) for x in (X, at))
    covariance = np.linalg.inv(0.5 * np.eye(8) + features.T @ features / 0.25)
    draws = np.asarray(bq.predict(posterior, at, key=KEY, members=20_000))[..., 0]
    assert_allclose(draws.mean(0), new @ covariance @ features.T @ Y[:, 0] / 0.25, atol=0.03)
    assert_allclose(np.cov(draws.T), new @ covariance @ new.T, atol=0.01, rtol=0.03)
