"""Every method against its exact answer, and through the whole interface. A method adds rows."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import bayes_uq as bq
from tests.posteriors.conjugate import COVARIANCE, KEY, MEAN, X, Y, fit_line, kernels
from tests.posteriors.gaussian_oracles import (
    is_the_exact_posterior,
    noise_is_isotropic_and_just_within_tolerance,
    reaches_the_mean_field_optimum,
)
from tests.posteriors.gp_oracles import (
    sngp_is_regression_on_its_features,
    sparse_gp_is_the_exact_gp,
)
from tests.transformer import Transformer


def dropout_is_ridge_regression():
    # Averaged over masks, the loss gains p / (1 - p) times each weight's squared column norm.
    posterior = fit_line(bq.mc_dropout(0.5, prior_std=1.0), steps=4000)
    expected = np.linalg.solve(X.T @ X + np.diag((X**2).sum(0)) + np.eye(2), X.T @ Y)[:, 0]
    assert_allclose(posterior.shared["layer.kernel"][:, 0], expected, atol=0.03)


def members_reach_the_mode():
    posterior = fit_line(bq.deep_ensemble(3, prior_std=1.0))
    assert_allclose(kernels(posterior), np.tile(MEAN, (3, 1)), atol=1e-3)


def fast_weights_reach_least_squares():
    outputs = bq.predict(fit_line(bq.batch_ensemble(3)), X, key=KEY)
    assert_allclose(outputs, np.tile(X @ np.linalg.lstsq(X, Y)[0], (3, 1, 1)), atol=1e-3)


def swag_has_the_moments_of_its_path():
    posterior = fit_line(bq.swag(iterates=4, columns=3), steps=8, optimizer=optax.sgd(0.05))
    path = [np.zeros(2)]
    for _ in range(8):
        path.append(path[-1] - 0.05 * X.T @ (X @ path[-1] - Y[:, 0]) / 3)
    kept = np.array(path[-4:])
    deviations = (kept - kept.cumsum(0) / np.arange(1, 5)[:, None])[-3:]
    draws = kernels(posterior, 20_000)
    assert_allclose(draws.mean(0), kept.mean(0), atol=2e-3)
    expected = np.diag(kept.var(0)) / 2 + deviations.T @ deviations / 4
    assert_allclose(np.cov(draws.T), expected, rtol=0.05)


def samples_the_posterior(method, **options):
    def check():
        posterior = fit_line(method, **options)
        draws = kernels(posterior)
        assert_allclose(draws.mean(0), MEAN, atol=0.06)
        assert_allclose(np.cov(draws.T), COVARIANCE, atol=0.05)
        figures = posterior.diagnostics()
        assert figures["r_hat"] < 1.03 and figures["effective_sample_size"] > 300
        assert not figures.get("divergences")
        assert bq.to_arviz(posterior).posterior["kernel"].shape[:2] == (4, 500)

    return check


ORACLES = {
    "mc_dropout": dropout_is_ridge_regression,
    "deep_ensemble": members_reach_the_mode,
    "batch_ensemble": fast_weights_reach_least_squares,
    "swag": swag_has_the_moments_of_its_path,
    "deep_gp": sparse_gp_is_the_exact_gp,
    "sngp": sngp_is_regression_on_its_features,
    "variational": reaches_the_mean_field_optimum(bq.variational()),
    "variational_local": reaches_the_mean_field_optimum(bq.variational(estimator="local")),
    "variational_draws": reaches_the_mean_field_optimum(bq.variational(estimator="draws")),
    "ivon": reaches_the_mean_field_optimum(bq.ivon()),
    "laplace": is_the_exact_posterior(bq.laplace(prior_std=1.0)),
    "laplace_kronecker": is_the_exact_posterior(
        bq.laplace(on="weights", structure="kronecker", prior_std=1.0)
    ),
    "tfb": noise_is_isotropic_and_just_within_tolerance,
    "sgld": samples_the_posterior(bq.mcmc("sgld", draws=500, step_size=0.03), steps=40_000),
    "sghmc": samples_the_posterior(bq.mcmc("sghmc", draws=500, step_size=0.01), steps=20_000),
    "cyclical": samples_the_posterior(
        bq.mcmc("sgld", draws=500, step_size=0.5, cycles=500), steps=400_000
    ),
    "nuts": samples_the_posterior(bq.mcmc("nuts", warmup=200)),
}

METHODS = {
    "mc_dropout": bq.mc_dropout(rank=2, where=lambda path, _: "query" in path),
    "deep_ensemble": bq.deep_ensemble(2, rank=2, where="query", bagging=True, adversarial=0.01),
    "batch_ensemble": bq.batch_ensemble(2, rank=2, where="attention.out"),
    "swag": bq.swag(where=["head", "norm"]),
    "deep_gp": bq.deep_gp(inducing=8, width=4, rank=2, where="value"),
    "sngp": bq.sngp(features=32, bound=1.5, bounded=["attention.out", "mlp"]),
    "variational": bq.variational(
        where=["out", "head"], prior=bq.noise_contrastive(output_std=0.3), kl_weight=0.1
    ),
    "variational_lora": bq.variational(rank=2, where="attention.out"),
    "variational_rank_one": bq.variational(on="rank_one", where="value"),
    "ivon": bq.ivon(rank=2, where="value"),
    "laplace": bq.laplace(),
    "laplace_lora": bq.laplace(rank=2, where="value", structure="kronecker", factor_rank=4),
    "tfb": bq.tfb(),
    "sghmc": bq.mcmc(on="rank_one", where="value", draws=4),
    "nuts": bq.mcmc("nuts", chains=1, draws=50, warmup=50),
}


@pytest.mark.parametrize("name", ORACLES)
def test_against_the_exact_answer(name):
    ORACLES[name]()


@pytest.mark.filterwarnings("ignore:NUTS may not")
@pytest.mark.parametrize("name", METHODS)
def test_on_a_stock_transformer(name, tmp_path):
    ids = np.random.default_rng(0).integers(0, 11, (32, 5))
    labels = np.digitize((ids < 5).sum(1), [2, 3])
    model = Transformer(rngs=nnx.Rngs(0))
    before = nnx.jit(Transformer.__call__)(model, ids)

    fit = partial(bq.fit, data=(ids, labels), likelihood="categorical", key=KEY, steps=200)
    if name == "tfb":  # which starts from a trained adapter
        adapter = fit(bq.wrap(model, bq.deep_ensemble(1, rank=2, where="value")))
        posterior = fit(bq.around(adapter, METHODS[name]), steps=0)
    else:
        posterior = fit(bq.wrap(model, METHODS[name], key=KEY))
    logits = bq.predict(posterior, ids, key=KEY, members=2)
    chex.assert_shape(logits, (2, 32, 3))
    chex.assert_tree_all_finite(posterior.params)

    def nll(logits):
        return -jnp.log(jax.nn.softmax(logits).mean(0)[np.arange(32), labels]).mean()

    assert nll(logits) < 0.9 * nll(before[None])
    assert bq.decompose(logits).epistemic.mean() > 1e-6
    assert_array_equal(nnx.jit(Transformer.__call__)(model, ids), before)

    bq.save_posterior(posterior, tmp_path)
    loaded = bq.load_posterior(tmp_path, model)
    assert loaded.method == posterior.method
    chex.assert_trees_all_equal(loaded.params, posterior.params, strict=True)
    assert_array_equal(bq.predict(loaded, ids, key=KEY, members=2), logits)
