import json
from dataclasses import replace

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import bayes_uq as bq
from bayes_uq.models.decoder import Decoder, DecoderConfig
from bayes_uq.posteriors.encoding import decode, encode
from bayes_uq.posteriors.methods.swag import SWAG, no_moments, record
from tests.posteriors.conjugate import KEY, MEAN, X, Y, fit_line, kernels, line
from tests.transformer import Transformer

PLAIN = bq.deep_ensemble(1, prior_std=1.0)


def test_a_second_fit_traces_nothing_but_another_rate_is_obeyed():
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=2)  # once for each rate
    def loss(model, batch):
        return jnp.mean((model(batch[0]) - batch[1]) ** 2) / 2

    def run(rate):
        return kernels(fit_line(PLAIN, likelihood=loss, steps=1, optimizer=optax.sgd(rate)))

    first = run(0.1)
    assert_array_equal(run(0.1), first)
    assert_allclose(run(0.2), 2 * first, rtol=1e-6)


@pytest.mark.parametrize("data", [(X, Y), [(X[:2], Y[:2]), (X[1:], Y[1:])]])
def test_a_killed_run_resumes_to_the_same_result(data, tmp_path):
    def die(figures):
        if figures["step"] == 12:
            raise KeyboardInterrupt

    method, steps = bq.swag(columns=3), []
    options = {"steps": 20, "batch_size": 2, "likelihood": "gaussian"}
    whole = fit_line(method, data, **options)
    options |= {"checkpoint": tmp_path / "run", "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        fit_line(method, data, report=die, **options)
    resumed = fit_line(method, data, report=lambda f: steps.append(f["step"]), **options)
    assert steps[0] == 12
    chex.assert_trees_all_equal(resumed.params, whole.params, strict=True)
    with pytest.raises(bq.InputError, match="differs in key"):
        fit_line(method, data, key=jax.random.key(1), **options)
    with pytest.raises(bq.InputError, match="differs in starting point"):
        bq.fit(bq.wrap(whole.module(), method), data, key=KEY, **options)


def test_validation_figures_are_reported_and_nothing_is_printed(capsys):
    reports = []
    fit_line(PLAIN, validation=(X, Y), report=reports.append)
    assert [r["step"] for r in reports] == list(range(200, 2001, 200))
    expected = -stats.norm.logpdf(Y[:, 0], X @ MEAN).mean()
    assert_allclose(reports[-1]["validation_nll"], expected, atol=1e-4)
    assert capsys.readouterr() == ("", "")


def test_an_optimiser_with_a_line_search_works():
    search = optax.scale_by_backtracking_linesearch(5, decrease_factor=0.5)
    searching = optax.chain(optax.sgd(1.0), search)
    assert_allclose(kernels(fit_line(PLAIN, steps=50, optimizer=searching))[0], MEAN, atol=1e-3)


def test_mistakes_are_named():
    with pytest.raises(bq.InputError, match=r"shape \(3, 1\), not \(3,\)"):
        fit_line(PLAIN, (X, Y[:, 0]))
    with pytest.raises(bq.InputError, match=r"data\[0\] is NaN or infinite in row 2"):
        fit_line(PLAIN, (np.where(X == 2, np.nan, X), Y))
    with pytest.raises(bq.InputError, match="finite at step 1"):
        fit_line(PLAIN, (X * 1e30, Y * 1e30))
    with pytest.raises(bq.InputError, match="only once"):
        fit_line(PLAIN, iter([(X, Y)]))
    with pytest.raises(bq.InputError, match="bernoulli"):
        fit_line(PLAIN, (X, np.zeros(3, int)), likelihood="categorical")
    with pytest.raises(bq.InputError, match="too few"):
        fit_line(bq.mcmc(), steps=10)


def test_likelihoods_agree_with_scipy():
    logits = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
    log_p, tags = special.log_softmax(logits, -1), jnp.array([[1, -100, 2], [0, 3, -1]])

    def mean_nll(likelihood, outputs, targets):
        return jax.jit(lambda *batch: likelihood(lambda x: x, batch, {}))(outputs, targets)

    chosen = log_p[[0, 0, 1, 1], [0, 2, 0, 1], [1, 2, 0, 3]]
    assert_allclose(mean_nll(bq.token_tags(), logits, tags), -chosen.mean(), rtol=1e-5)
    chosen = log_p[[0, 1], [1, 0], [2, 3]]
    assert_allclose(mean_nll(bq.next_token(), logits, tags), -chosen.mean(), rtol=1e-5)
    for labels in ([0, 4], [0, -1]):
        assert np.isnan(mean_nll(bq.categorical(), logits[:, 0], jnp.array(labels)))
    x, y = logits[0], np.eye(3, 4)
    expected = -stats.bernoulli.logpmf(y, special.expit(x)).sum() / 3
    assert_allclose(mean_nll(bq.bernoulli(), x, y), expected, rtol=1e-5)
    expected = -stats.norm.logpdf(y[:, :2], x[:, :2], np.logaddexp(0, x[:, 2:]) ** 0.5).sum() / 3
    assert_allclose(mean_nll(bq.gaussian(per_input=True), x, y[:, :2]), expected, rtol=1e-4)


def test_the_learned_noise_is_the_residual_variance_and_is_saved(tmp_path):
    bq.save_posterior(fit_line(bq.deep_ensemble(2), likelihood="gaussian"), tmp_path)
    mixture = bq.predict_gaussian(bq.load_posterior(tmp_path, line()), X, key=KEY)
    assert_allclose(bq.decompose_variance(*mixture).aleatoric, 1 / 18, rtol=1e-2)
    expected = stats.norm.logpdf([-1 / 6, 1 / 3, -1 / 6], scale=18**-0.5)
    assert_allclose(mixture.log_prob(Y), expected, atol=1e-2)


def test_members_train_as_if_alone_even_with_clipping_and_bagging_resamples():
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1))
    one, many = (
        kernels(fit_line(bq.deep_ensemble(n, bagging=True), optimizer=optimizer, steps=20))
        for n in (1, 6)
    )
    assert_allclose(many[0], one[0], atol=1e-6)
    assert many.std(0).min() > 0.01


def test_adversarial_training_scores_the_fast_gradient_sign_step():
    model, reports = line(), []
    model.kernel[...] = jnp.array([[0.0], [0.5]])
    posterior = bq.wrap(model, bq.deep_ensemble(1, adversarial=0.1))
    bq.fit(posterior, (X, Y), likelihood=bq.gaussian(1.0), key=KEY, steps=1, report=reports.append)
    errors = np.array([1, 1.5, 1])  # and each grows by 0.1 of the range 2, times the weight 0.5
    assert_allclose(reports[0]["loss"], -stats.norm.logpdf([errors, errors + 0.1]).mean(), 1e-5)


def test_default_chains_have_the_spread_of_a_mean_and_alike_draws_warn():
    y = np.random.default_rng(0).normal(size=(100, 1))
    draws = kernels(fit_line(bq.mcmc(), (np.tile([1.0, 0.0], (100, 1)), y)))[:, 0]
    assert 0.5 < draws.var() * 101 < 1.7
    with pytest.warns(UserWarning, match="alike"):
        fit_line(bq.mcmc(temperature=0), (X, 0 * Y))


def test_chains_begin_where_the_descent_ends():
    method = bq.mcmc("sgld", chains=2, draws=1, step_size=1e-9, descent=0.75)
    posterior = fit_line(method, steps=8, optimizer=optax.sgd(0.1))
    expected = np.zeros(2)
    for _ in range(6):
        expected -= 0.1 * (X.T @ (X @ expected - Y[:, 0]) + expected) / 3
    assert_allclose(kernels(posterior)[0], expected, atol=1e-3)


def test_swag_moments_survive_saving(tmp_path):
    moments = no_moments({"kernel": jnp.zeros((2, 1))}, 2)
    for iterate in ([[1.0], [2.0]], [[3.0], [6.0]]):
        moments = record(moments, {"kernel": jnp.array(iterate)})
    posterior = bq.wrap(line(), bq.swag()).updated(params=moments)
    bq.save_posterior(posterior, tmp_path)
    loaded = bq.load_posterior(tmp_path, line())
    assert loaded.params["mean"]["kernel"].tolist() == [[2], [4]]
    assert loaded.params["variance"]["kernel"].tolist() == [[1], [4]]
    assert_array_equal(kernels(loaded), kernels(posterior))


def test_existing_models_become_members_in_evaluation_mode():
    def make(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    models = [make(0), make(1)]
    expected = [model.layers[0](X) for model in models]
    assert_allclose(bq.predict(bq.ensemble_of(models), X, key=KEY), expected, atol=1e-6)
    fresh = bq.wrap(models[0], bq.deep_ensemble(3, pretrained=False)).params["layers.0.kernel"]
    assert fresh.std(0).max() > 0.1


def test_a_batch_ensemble_member_is_a_dense_layer_at_any_batch_size():
    layer = nnx.Linear(2, 3, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    posterior = bq.wrap(layer, bq.batch_ensemble(4))
    r, s = 1 + posterior.params["r"], 1 + posterior.params["s"]
    for rows in (1, 4, 5):
        x = np.random.default_rng(0).normal(size=(rows, 2))
        expected = np.einsum("bi,io,mi,mo->mbo", x, layer.kernel[...], r, s) + 1
        assert_allclose(bq.predict(posterior, x, key=KEY), expected, atol=1e-5)


def test_batch_statistics_follow_the_data_unless_the_backbone_is_frozen():
    model = nnx.Sequential(nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0)), line())
    for method, mean in [(bq.mc_dropout(), X.mean(0)), (bq.deep_ensemble(2, on="head"), 0)]:
        posterior = bq.fit(bq.wrap(model, method), (X, Y), likelihood="gaussian", key=KEY, steps=40)
        assert_allclose(posterior.module().layers[0].mean[...], mean, atol=1e-5)
    assert not model.layers[0].mean[...].any()


def test_a_linen_model_fits(tmp_path):
    model = nnx.bridge.ToNNX(nn.Dense(1, use_bias=False), rngs=nnx.Rngs(0)).lazy_init(X)
    posterior = bq.wrap(model, bq.deep_ensemble(2, prior_std=1.0, pretrained=False))
    bq.save_posterior(bq.fit(posterior, (X, Y), likelihood=bq.gaussian(1.0), key=KEY), tmp_path)
    assert_allclose(kernels(bq.load_posterior(tmp_path, model)), [MEAN, MEAN], atol=1e-3)


def test_lora_on_a_bfloat16_decoder_leaves_the_base_weights_alone():
    sizes = {"vocab_size": 8, "width": 8, "mlp_width": 8, "head_dim": 4, "max_length": 8}
    config = DecoderConfig(
        **sizes, num_layers=1, num_heads=2, num_kv_heads=1, rope_frequencies=None, tied_head=True
    )
    model = Decoder(config, rngs=nnx.Rngs(0))
    nnx.update(model, jax.tree.map(lambda w: w.astype(jnp.bfloat16), nnx.state(model)))
    ids, reports = np.arange(8).reshape(2, 4), []
    posterior = bq.wrap(model, bq.deep_ensemble(1, rank=2))
    posterior = bq.fit(
        posterior, [(ids, ids)], likelihood="next_token", key=KEY, steps=30, report=reports.append
    )
    assert reports[-1]["loss"] < reports[0]["loss"]
    assert len(posterior.params) == 14
    chex.assert_type([*posterior.params.values()], jnp.float32)
    assert posterior.shared["embed.tokens"] is model.embed.tokens.get_value()
    assert [*bq.wrap(model, bq.swag(on="head")).centre] == ["output.lm_head.kernel"]


def test_a_linearised_member_is_the_first_order_expansion():
    class Linearised(SWAG):
        linearised = True

    posterior = bq.wrap(nnx.Sequential(line(), jnp.exp), bq.swag())
    posterior = replace(posterior, method=Linearised())
    assert_allclose(posterior.apply({"layers.0.kernel": jnp.ones((2, 1))}, X)[:, 0], [2, 3, 4])


def test_saving_is_small_and_refuses_the_wrong_base_or_folder(tmp_path):
    model, folder = Transformer(rngs=nnx.Rngs(0)), tmp_path / "posterior"
    model.name = "mine"
    for rate in (0.1, 0.2):
        bq.save_posterior(bq.wrap(model, bq.mc_dropout(rate)), folder, metadata={"rate": rate})
    info = bq.posterior_info(folder)
    assert info["metadata"] == {"rate": 0.2} and len([*folder.iterdir()]) == 2
    assert b"kernel" not in (folder / info["weights"]).read_bytes()
    with pytest.raises(bq.InputError, match=r"'mine'.*weights differ"):
        bq.load_posterior(folder, Transformer(rngs=nnx.Rngs(1)))
    with pytest.raises(bq.InputError, match="layers differ"):
        bq.load_posterior(folder, line())
    with pytest.raises(bq.InputError, match="not a saved posterior"):
        bq.save_posterior(bq.wrap(line(), PLAIN), tmp_path)
    (folder / "posterior.json").write_text(json.dumps(info | {"version": 99}))
    with pytest.raises(bq.InputError, match="version 99"):
        bq.load_posterior(folder, model)
    with pytest.raises(bq.InputError, match="your own norm_gen"):
        decode(encode(stats.norm)).log_prob(0)
