"""The exact answers of the methods that fit a Gaussian over weights."""

import numpy as np
from numpy.testing import assert_allclose

from tests.posteriors.conjugate import COVARIANCE, MEAN, fit_line, kernels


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
