"""The exact answers of the methods that fit a Gaussian over weights."""

import numpy as np
from flax import nnx
from numpy.testing import assert_allclose

import bayes_uq as bq
from tests.posteriors.conjugate import COVARIANCE, KEY, MEAN, fit_line, kernels

RNG = np.random.default_rng(0)
A, B, X = RNG.normal(size=(3, 2)), RNG.normal(size=(2, 4)), RNG.normal(size=(32, 3))


def reaches_the_mean_field_optimum(method, steps=20_000):
    def check():
        draws = kernels(fit_line(method, steps=steps), 20_000)
        assert_allclose(draws.mean(0), MEAN, atol=0.04)
        assert_allclose(np.cov(draws.T), np.diag([1 / 4, 1 / 6]), atol=0.025)

    return check


def is_the_exact_posterior(method):
    def check():
        posterior = fit_line(method)
        draws = kernels(posterior, 20_000)
        assert_allclose(draws.mean(0), MEAN, atol=0.02)
        assert_allclose(np.cov(draws.T), COVARIANCE, atol=0.015)
        assert_allclose(posterior.diagnostics()["log_evidence"], -4.8108, atol=1e-3)

    return check


def bayesianised(a, b, **options):
    model = nnx.Linear(3, 4, rngs=nnx.Rngs(0))
    lora = bq.wrap(model, bq.deep_ensemble(1, rank=2, alpha=2))
    lora = lora.updated(params={"a": np.float32(a[None]), "b": np.float32(b[None])})
    posterior = bq.around(lora, bq.tfb(**options))
    return lora, bq.fit(posterior, (X, lora(X)), likelihood=bq.gaussian(1.0), key=KEY)


def noise_is_isotropic_and_just_within_tolerance(a=A, b=B):
    lora, posterior = bayesianised(a, b, draws=2000, rounds=10)
    assert_allclose(posterior(X), lora(X), atol=1e-5)
    figures, projector = posterior.diagnostics(), np.linalg.pinv(b) @ b
    # On its own labels with unit noise, the mixture's NLL rises by half the added variance.
    expected = np.sqrt(2 * 0.003 / ((X**2).sum(1).mean() * projector.trace()))
    assert 0.0029 < figures["nll_rise"] <= 0.003
    assert_allclose(figures["std"], expected, rtol=0.05)
    outputs = bq.predict(posterior, np.eye(3)[0], key=KEY, members=20_000)
    assert_allclose(np.cov(outputs.T) / figures["std"] ** 2, projector, atol=0.03)
