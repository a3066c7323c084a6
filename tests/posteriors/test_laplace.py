import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import bayes_uq as bq
from bayes_uq.layers.projection import Projection
from bayes_uq.posteriors import curvature, factors
from tests.posteriors.conjugate import KEY, X, Y, fit_line, line

RNG = np.random.default_rng(0)


def fitted(model, data, likelihood, batch_size=32, **settings):
    posterior = bq.wrap(model, bq.laplace(**{"prior_std": 1.0} | settings))
    return bq.fit(posterior, data, likelihood=likelihood, key=KEY, steps=0, batch_size=batch_size)


def dense(factor):
    values = np.asarray(factor["values"])
    basis = np.asarray(factor.get("basis", np.eye(values.shape[-1])))
    rest = np.asarray(factor.get("rest", np.zeros(1)))
    full = rest[..., None] * np.eye(basis.shape[-2])
    return full + (basis * (values - rest)[..., None, :]) @ basis.mT


def softmax_curvatures(logits):
    p = special.softmax(np.asarray(logits, float), -1)
    return p[..., None] * (np.eye(p.shape[-1]) - p[..., None, :])


@pytest.mark.parametrize(
    ("structure", "kind"),
    [("full", nnx.Linear), ("kronecker", Projection), ("diagonal", nnx.Linear)],
)
def test_a_head_along_a_sequence_has_the_covariance_of_its_tagged_rows(structure, kind):
    head = kind(2, 3, use_bias=True, rngs=nnx.Rngs(0))
    x, tags = RNG.normal(1, 1, (6, 4, 2)), RNG.integers(-1, 3, (6, 4))
    posterior = fitted(head, (x, tags), "token_tags", structure=structure)
    rows, h = np.insert(x[tags >= 0], 2, 1, axis=1), softmax_curvatures(head(x[tags >= 0]))
    full = sum(np.kron(np.outer(row, row), one) for row, one in zip(rows, h, strict=True))
    kinds = {"kronecker": np.kron(rows.T @ rows, h.mean(0)), "diagonal": np.diag(np.diag(full))}
    jacobian = np.kron([2, -1, 1], np.eye(3))
    expected = jacobian @ np.linalg.inv(kinds.get(structure, full) + np.eye(9)) @ jacobian.T
    logits = bq.predict(posterior, np.array([[[2.0, -1.0]]]), key=KEY, members=20_000)
    assert_allclose(np.cov(logits[:, 0, 0].T), expected, atol=0.03 * expected.max())


@pytest.mark.parametrize("structure", ["kronecker", "diagonal"])
def test_a_wide_head_needs_no_jacobian(structure):
    problem, _ = bq.init(
        bq.wrap(nnx.Linear(128, 5000, rngs=nnx.Rngs(0)), bq.laplace()),
        "categorical",
        size=1,
        steps=0,
        key=KEY,
    )
    program = curvature._head_sums.lower(problem, "", structure, np.ones((1, 128)), np.array([0]))
    memory = program.compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 10 * 2**20


@pytest.mark.parametrize(
    ("likelihood", "targets"),
    [(bq.bernoulli(), np.ones((3, 2))), (bq.gaussian(per_input=True), Y)],
)
def test_the_curvature_of_other_likelihoods_is_their_fisher_matrix(likelihood, targets):
    head = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
    posterior = fitted(head, (X, targets), likelihood, structure="diagonal")
    y = np.asarray(head(X))
    p, variance = special.expit(y), np.log1p(np.exp(y[:, 1]))
    gaussian = np.stack([1 / variance, (p[:, 1] / variance) ** 2 / 2], 1)
    expected = (X**2).T @ (gaussian if targets is Y else p * (1 - p))
    assert_allclose(posterior.params["blocks"]["joint"]["rows"]["values"], expected.ravel(), 1e-4)


def test_adapters_have_the_gauss_newton_matrix_whatever_the_batches():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), jnp.tanh, nnx.Linear(3, 3, rngs=rngs))
    lora = bq.wrap(model, bq.deep_ensemble(1, rank=1))
    lora = lora.updated(params={n: RNG.normal(size=w.shape) for n, w in lora.params.items()})
    x, labels = RNG.normal(size=(7, 2)), RNG.integers(0, 3, 7)
    posterior = bq.around(lora, bq.laplace(prior_std=1.0))
    posterior = bq.fit(
        posterior, (x, labels), likelihood="categorical", key=KEY, steps=0, batch_size=4
    )
    assert_allclose(posterior(x), lora(x), atol=1e-5)
    parts = jax.jit(jax.jacobian(lambda w: posterior.module(w)(x)))(posterior.centre)
    j = np.concatenate([parts[n].reshape(7, 3, -1) for n in curvature.joint_order(parts)], -1)
    expected = (j.mT @ softmax_curvatures(lora(x)) @ j).sum(0)
    assert_allclose(dense(posterior.params["blocks"]["joint"]["rows"]), expected, atol=1e-3)
    covariance = j[0] @ np.linalg.inv(expected + np.eye(len(expected))) @ j[0].T
    logits = bq.predict(posterior, x[0], key=KEY, members=20_000)
    assert_allclose(np.cov(logits.T), covariance, atol=0.03 * covariance.max())


def test_one_backward_pass_estimates_the_factors_of_padded_sequences():
    head = nnx.Linear(4, 3, use_bias=False, rngs=nnx.Rngs(0))
    row = np.array([1.0, -1.0, 2.0, 0.5])
    x = np.tile([row, row, 9 * np.ones(4)], (4000, 1, 1))
    ids = np.tile([-1, 0, 1], (4000, 1))  # the last position predicts nothing
    settings = {"on": "weights", "structure": "kronecker", "factor_rank": 3}
    block = fitted(head, (x, ids), "next_token", 4000, **settings).params["blocks"]["(4, 3)"]
    expected = np.kron(np.outer(row, row), 8000 * softmax_curvatures(head(row)))
    actual = np.kron(dense(block["rows"])[0], dense(block["columns"])[0])
    assert_allclose(actual, expected, atol=0.06 * expected.max())


def test_sketched_factors_keep_the_trace_and_draw_from_their_own_precision():
    roots = RNG.normal(size=(4, 4)), RNG.normal(size=(3, 3))
    matrices = dict(zip(("rows", "columns"), (r @ r.T for r in roots), strict=True))
    block = {
        side: factors.sketched(m @ factors.probes(len(m), 2), m.trace())
        for side, m in matrices.items()
    }
    product = np.kron(dense(block["rows"]), dense(block["columns"]))
    assert_allclose(product.trace(), np.kron(*matrices.values()).trace(), rtol=1e-5)
    values, counts = factors.spectrum(block)
    assert_allclose(np.sort(values.repeat(counts.astype(int))), np.linalg.eigvalsh(product), 1e-3)
    std = factors.deviations(block, 0.5)
    units = np.eye(std.size).reshape(-1, *std.shape)
    root = np.reshape(jax.jit(factors.rotate)(block, std * units), (std.size, -1))
    assert_allclose(root.T @ root, np.linalg.inv(product + 0.5 * np.eye(12)), atol=1e-5)


def test_around_a_trained_model_the_noise_is_measured_and_the_prior_has_most_evidence():
    model = line()
    model.kernel.set_value(w := jnp.array([[1.0], [0.5]]))
    posterior = fitted(model, (X, Y), "gaussian", prior_std=None)
    variance = np.mean((X @ w - Y) ** 2)
    assert_allclose(bq.predict_gaussian(posterior, X, key=KEY).variances, variance, rtol=1e-5)

    def negative_evidence(std):
        joint = (
            stats.norm.logpdf(Y, X @ w, variance**0.5).sum() + stats.norm.logpdf(w, 0, std).sum()
        )
        precision = X.T @ X / variance + np.eye(2) / std**2
        return np.linalg.slogdet(precision / (2 * np.pi))[1] / 2 - joint

    best = optimize.minimize_scalar(negative_evidence, bounds=(0.01, 10))
    assert posterior.diagnostics() == pytest.approx(
        {"prior_std": best.x, "log_evidence": -best.fun}, rel=1e-3
    )


def test_a_prior_under_which_members_miss_the_training_data_is_narrowed():
    head = nnx.Linear(16, 16, use_bias=False, rngs=nnx.Rngs(0))
    head.kernel.set_value(12 * jnp.eye(16) + 50)  # the offset only widens the evidence's prior
    x, labels = np.eye(16), np.arange(16)

    def rise(**settings):
        posterior = fitted(head, (x, labels), "categorical", prior_std=None, **settings)
        logits = bq.predict(posterior, x, key=KEY, members=64)
        return -np.log(special.softmax(logits, -1).mean(0).diagonal()).mean()

    assert rise(tolerance=None) > 0.5 and 0.005 < rise() < 0.2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bq.laplace(structure="kron"), "structure must be one of"),
        (lambda: fit_line(bq.laplace(), likelihood=lambda model, batch: 0.0), "loss of your own"),
        (lambda: bq.wrap(line(), bq.laplace()).diagnostics(), "fitted"),
        (lambda: bq.around(line(), bq.laplace()), "use bq.wrap"),
        (lambda: bq.around(bq.wrap(line(), bq.deep_ensemble(1)), bq.tfb()), "no adapters"),
        (
            lambda: bq.wrap(nnx.Linear(128, 5000, rngs=nnx.Rngs(0)), bq.laplace(structure="full")),
            "at most",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(bq.InputError, match=message):
        call()
