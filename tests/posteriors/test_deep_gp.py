import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import bayes_uq as bq
from bayes_uq.layers.gp_heads import DeepGPHead
from bayes_uq.layers.sparse_gp import JITTER, SparseGP, cos_and_sin
from tests.posteriors.conjugate import KEY
from tests.posteriors.gp_oracles import rbf


def sparse_gp(z, means, roots):
    """A layer with a unit kernel and these whitened posteriors."""
    gp = SparseGP(z.shape[1], len(means), inducing=len(z))
    values = {"inducing": z, "log_length": np.zeros(z.shape[1]), "mean": means, "upper": roots.mT}
    for name, value in (values | {"log_diagonal": np.log(roots.diagonal(0, 1, 2))}).items():
        getattr(gp, name).set_value(jnp.asarray(value, jnp.float32))
    return gp


def test_the_optimum_has_the_exact_gps_evidence_and_draws():
    x, y, noise = np.array([[0.0], [1.0]]), np.array([1.0, -1.0]), 0.1
    a = np.linalg.cholesky(rbf(x, x)).T
    covariance = np.linalg.inv(np.eye(2) + a @ a.T / noise)
    gp = sparse_gp(x, (covariance @ a @ y / noise)[None], np.linalg.cholesky(covariance)[None])
    at = np.array([[0], [1], [2]], np.float32)
    normals = np.random.default_rng(0).standard_normal((10_000, gp.path_size), np.float32)

    @jax.jit
    def run(gp, normals):
        return gp.marginals(at), gp.kl(), jax.vmap(lambda n: sum(gp.path(at, n)))(normals)

    (mean, variance), kl, draws = jax.tree.map(lambda v: np.squeeze(np.array(v)), run(gp, normals))
    misfit = ((y - mean[:2]) ** 2 + variance[:2]).sum() / (2 * noise)
    assert_allclose(-np.log(2 * np.pi * noise) - misfit - kl, -3.7784, atol=2e-3)
    assert_allclose([mean[2], variance[2]], [-0.9549, 0.6138], atol=1e-3)
    assert_allclose(draws.mean(0), mean, atol=0.03)
    assert_allclose(draws.var(0), variance, rtol=0.05)


def test_values_and_gradients_agree_with_the_unwhitened_formulas():
    rng, inducing = np.random.default_rng(0), 37  # so that the last block of the solve is padded
    z, x = rng.normal(size=(inducing, 4)), rng.normal(size=(80, 4))
    roots = np.tril(rng.normal(size=(2, inducing, inducing)) / 10, -1) + np.eye(inducing) / 2
    gp = sparse_gp(z, rng.normal(size=(2, inducing)), roots)
    slopes = rng.normal(size=(2, 80, 2))

    def textbook(z, log_length, log_std, log_diagonal, mean, upper):
        def kernel(a, b):
            return np.exp(2 * log_std) * rbf(a, b, np.exp(log_length))

        prior = kernel(z, z) + JITTER * np.exp(2 * log_std) * np.eye(inducing)
        factor, gain = np.linalg.cholesky(prior), np.linalg.solve(prior, kernel(z, x)).T
        roots = factor @ (np.triu(upper, 1).mT + np.exp(log_diagonal)[:, None] * np.eye(inducing))
        means, covariances = factor @ mean.T, roots @ roots.mT
        variances = np.exp(2 * log_std) + ((gain @ (covariances - prior)) * gain).sum(-1).T
        moments = np.linalg.solve(prior, covariances.sum(0) + means @ means.T).trace()
        log_ratio = (np.linalg.slogdet(prior)[1] - np.linalg.slogdet(covariances)[1]).sum()
        return (slopes * [gain @ means, variances]).sum() + (moments - mean.size + log_ratio) / 200

    def ours(gp):
        return (slopes * jnp.stack(gp.marginals(x))).sum() + gp.kl() / 100

    value, gradient = jax.jit(jax.value_and_grad(ours))(gp)
    names = ["inducing", "log_length", "log_std", "log_diagonal", "mean", "upper"]
    point = [np.asarray(getattr(gp, name).get_value(), float) for name in names]
    assert_allclose(value, textbook(*point), rtol=1e-4)
    for number, name in enumerate(names):
        step = rng.normal(size=point[number].shape)
        up, down = (
            textbook(*point[:number], point[number] + h * step, *point[number + 1 :])
            for h in (1e-6, -1e-6)
        )
        along = (np.asarray(getattr(gradient, name).get_value()) * step).sum()
        assert_allclose(along, (up - down) / 2e-6, rtol=2e-3, err_msg=name)


def test_the_polynomial_waves_are_numpys():
    angles = np.linspace(-10, 10, 2001, dtype=np.float32)
    assert_allclose(jax.jit(cos_and_sin)(angles), [np.cos(angles), np.sin(angles)], atol=3e-6)


def test_a_silent_hidden_layer_passes_its_input_on():
    rng = np.random.default_rng(0)
    last = sparse_gp(rng.normal(size=(3, 2)), rng.normal(size=(1, 3)), np.eye(3)[None])
    deep = DeepGPHead(2, 1, layers=2, inducing=3, width=2)
    deep.last, deep.fitting = last, True
    deep.hidden[0].log_std.set_value(np.float32(-20))
    x = rng.normal(size=(4, 2)).astype(np.float32)
    assert_allclose(*jax.jit(lambda deep: (deep(x), deep.last.marginals(x)[0]))(deep), atol=1e-5)


def test_awkward_rows_in_float32():
    # A constant column, a column in large units, every row twice, more inducing inputs than rows.
    t = np.tile(np.linspace(-1, 1, 10), 2)
    x, y = np.c_[np.full(20, 0.1), 1e6 + 1e4 * t].astype(np.float32), np.sin(3 * t)[:, None]
    prior = bq.wrap(nnx.Linear(2, 1, rngs=nnx.Rngs(0)), bq.deep_gp(inducing=24))
    options = {"likelihood": "gaussian", "key": KEY, "steps": 1000}
    posterior = bq.fit(prior, (x, y), **options)

    far = np.float32([[0.1, 2e6]])
    draws = np.asarray(bq.predict(posterior, np.r_[x, far], key=KEY, members=64))
    assert_allclose(draws[:, :20].mean(0), y, atol=0.15)
    assert draws[:, 20].std() > 3 * draws[:, :20].std(0).max()
    # A member is one function, whatever the row, the batch and the number of members.
    few = bq.predict(posterior, x[[9, 0]], key=KEY, members=2)
    assert_allclose(few, draws[:2, [19, 10]], atol=2e-3)

    x[7, 1] = np.nan
    with pytest.raises(bq.InputError, match="NaN or infinite in row 7"):
        bq.fit(prior, (x, y), **options)


def test_refusals():
    rngs = nnx.Rngs(0)
    with pytest.raises(bq.InputError, match="layers must be above 0"):
        bq.deep_gp(0)
    with pytest.raises(bq.InputError, match="at most 1024"):
        bq.deep_gp(inducing=2000)
    with pytest.raises(bq.InputError, match="Lower inducing="):
        bq.wrap(
            nnx.eval_shape(lambda: nnx.Linear(2, 101, rngs=nnx.Rngs(0))), bq.deep_gp(inducing=1000)
        )
    with pytest.raises(bq.InputError, match="one axis"):
        bq.wrap(
            nnx.LinearGeneral(2, (2, 2), kernel_init=nnx.initializers.zeros, rngs=rngs),
            bq.deep_gp(),
        )
