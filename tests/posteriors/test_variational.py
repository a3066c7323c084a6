import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import bayes_uq as bq
from bayes_uq.layers.lora import LoRA
from bayes_uq.layers.weight_noise import kernel_sites, with_flipout, with_local_noise
from tests.posteriors.conjugate import KEY, X, Y, fit_line, line


def outputs(estimator, layer, name, std, x):
    def one(key):
        if estimator == "local":
            return with_local_noise(layer, {name: std}, key)(x)
        offset = std * jax.random.normal(jax.random.fold_in(key, 1), std.shape)
        return with_flipout(layer, {name: offset}, key, len(x))(x)

    return np.asarray(jax.jit(jax.vmap(one))(jax.random.split(KEY, 20_000)))


@pytest.mark.parametrize("estimator", ["local", "flipout"])
def test_an_adapter_has_the_variance_of_weight_draws_and_examples_are_uncorrelated(estimator):
    rng = np.random.default_rng(0)
    layer = LoRA(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), rank=2, alpha=6, key=KEY)
    layer.b.set_value(b := jnp.array([[1.0, -2.0], [0.5, 1.0]]))
    std, row = jnp.asarray(rng.uniform(0.1, 0.3, (3, 2))), rng.normal(size=3)
    y = outputs(estimator, layer, "a", std, jnp.tile(row, (2, 2, 1)))  # 2 examples of 2 tokens
    variance = 9 * row**2 @ std**2 @ b**2
    assert_allclose(y[:, 0, 0].mean(0), layer(row), atol=4 * np.sqrt(variance.max() / len(y)))
    assert_allclose(y[:, 0, 0].var(0), variance, rtol=0.05)
    assert abs(np.corrcoef(y[:, 0, 0, 0], y[:, 1, 0, 0])[0, 1]) < 0.03
    if estimator == "flipout":
        assert_allclose(y[:, 0, 0], y[:, 0, 1], atol=1e-5)


def test_a_row_of_zeros_has_a_finite_gradient():
    def output(std):
        return with_local_noise(line(), {"kernel": std}, KEY)(jnp.zeros((1, 2))).sum()

    assert np.isfinite(jax.jit(jax.grad(output))(jnp.ones((2, 1)))).all()


def test_a_tied_kernel_is_left_to_plain_draws(lm):
    sites = kernel_sites(lm)
    assert "layers.0.mlp.up_proj.kernel" in sites and "output.lm_head.kernel" not in sites


@pytest.mark.parametrize("sizes", [[4, 1], [2, 1, 2]])
def test_the_divergence_is_a_sum_however_weights_are_held(sizes):
    options = {"use_bias": False, "kernel_init": nnx.initializers.ones, "rngs": nnx.Rngs(0)}
    layers = [nnx.Linear(sizes[i], sizes[i + 1], **options) for i in range(len(sizes) - 1)]
    posterior = bq.wrap(nnx.Sequential(*layers), bq.variational(initial_std=1, pretrained=False))
    assert posterior.method.divergence(posterior, **posterior.params, drawn={}) == 2


def test_a_scale_mixture_reaches_the_optimum_found_by_quadrature(tmp_path):
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)

    def negative_elbo(p):
        mean, std = p[:2], np.exp(p[2:])
        w = mean[:, None] + std[:, None] * nodes
        prior = np.log(0.3 * stats.norm.pdf(w, 0, 2) + 0.7 * stats.norm.pdf(w, 0, 0.4))
        fit = ((X @ mean - Y[:, 0]) ** 2 + X**2 @ std**2).sum() / 2
        return fit - p[2:].sum() - (prior @ weights).sum() / weights.sum()

    best = optimize.minimize(negative_elbo, np.zeros(4)).x
    prior = bq.scale_mixture(share=0.3, wide=2.0, narrow=0.4)
    posterior = fit_line(bq.variational(prior=prior), steps=30_000)
    assert_allclose(posterior.params["mean"]["kernel"][:, 0], best[:2], atol=0.05)
    assert_allclose(posterior.params["std"]["kernel"][:, 0], np.exp(best[2:]), atol=0.04)
    bq.save_posterior(posterior, tmp_path)
    assert bq.load_posterior(tmp_path, line()).method.prior == prior


def test_a_users_prior_fits_and_is_not_needed_to_predict(tmp_path):
    posterior = fit_line(bq.variational(prior=distrax.Normal(1.0, 0.5)), steps=20_000)
    mean = np.linalg.solve(X.T @ X + 4 * np.eye(2), X.T @ Y + 4)
    assert_allclose(posterior.params["mean"]["kernel"], mean, atol=0.04)
    bq.save_posterior(posterior, tmp_path)
    loaded = bq.load_posterior(tmp_path, line())
    assert_array_equal(bq.predict(loaded, X, key=KEY), bq.predict(posterior, X, key=KEY))


@pytest.mark.parametrize("method", [bq.variational, bq.ivon])
def test_tempering_is_counting_the_data_several_times(method):
    params = fit_line(method(kl_weight=0.25), steps=20_000).params
    precision = 4 * X.T @ X + np.eye(2)
    assert_allclose(params["mean"]["kernel"], np.linalg.solve(precision, 4 * X.T @ Y), atol=0.04)
    assert_allclose(params["std"]["kernel"][:, 0], precision.diagonal() ** -0.5, rtol=0.1)


def test_the_contrastive_term_is_a_divergence_of_the_mean_and_ignores_the_noise_output():
    prior = bq.noise_contrastive(input_std=1e-9, output_std=2.0, weight=0.5)
    head = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    std = {"kernel": jnp.array([[0.3, 9], [0.4, 9]]), "bias": jnp.array([0.1, 9])}
    loss = bq.gaussian(per_input=True)
    term = jax.value_and_grad(lambda head: prior.penalty(head, "", std, loss, (X, Y), KEY))
    value, gradient = jax.jit(term)(head)
    predicted = distrax.Normal(head(X)[:, 0], np.sqrt(X**2 @ [0.09, 0.16] + 0.01))
    assert_allclose(value, distrax.Normal(Y[:, 0], 2).kl_divergence(predicted).mean() / 2, 1e-5)
    assert gradient.kernel[:, 0].all() and not gradient.kernel[:, 1].any()


@pytest.mark.parametrize("method", [bq.variational(pretrained=False), bq.ivon(pretrained=False)])
def test_batch_statistics_and_the_noise_follow_the_data(method):
    rngs, rng = nnx.Rngs(0), np.random.default_rng(0)
    model = nnx.Sequential(nnx.BatchNorm(1, rngs=rngs), nnx.Linear(1, 1, rngs=rngs))
    x = rng.normal(5, 1, (256, 1))
    data = x, x - 5 + rng.normal(0, 0.3, x.shape)
    posterior = bq.fit(bq.wrap(model, method), data, likelihood="gaussian", key=KEY, batch_size=256)
    assert_allclose(posterior.shared["layers.0.mean"], x.mean(), atol=0.01)
    assert_allclose(bq.predict_gaussian(posterior, x, key=KEY).variances.mean(), 0.09, rtol=0.25)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bq.variational(estimator="bbb"), "estimator must be one of"),
        (lambda: bq.variational(prior="laplace"), "distribution of one number"),
        (lambda: bq.variational(prior=distrax.Normal(np.zeros(2), 1)), "one number"),
        (lambda: bq.variational(prior=bq.scale_mixture(), prior_std=1), "not both"),
        (lambda: bq.variational(prior=bq.noise_contrastive(), rank=1), "head that trains"),
        (lambda: bq.scale_mixture(share=1), "share"),
        (lambda: bq.ivon(hessian_decay=1), "hessian_decay"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(bq.InputError, match=message):
        bq.wrap(nnx.Sequential(line()), build())
