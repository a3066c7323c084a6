import jax
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import bayes_uq as bq
from bayes_uq.layers.gp_heads import RandomFeatureHead
from bayes_uq.layers.spectral import bound_norm
from tests.posteriors.conjugate import KEY, line
from tests.posteriors.gp_oracles import rbf


def test_features_approach_the_rbf_kernel():
    x = np.random.default_rng(0).normal(size=(5, 3))

    @jax.jit
    def features(key):
        return RandomFeatureHead(3, 1, features=20_000, length=2.0, key=key).features(x)

    phi = np.asarray(features(KEY))
    assert_allclose(phi @ phi.T, rbf(x, x, 2.0), atol=0.03)


@pytest.mark.parametrize("shape", [(95, 64), (64, 95)])
def test_the_bound_on_either_shape(shape):
    @jax.jit
    def settled(matrix):
        start = np.ones(shape[1], np.float32)
        vector = jax.lax.fori_loop(0, 500, lambda _, v: bound_norm(matrix, v, 0.95)[1], start)
        return bound_norm(matrix, vector, 0.95)[0]

    matrix = np.random.default_rng(0).standard_normal(shape, np.float32)
    assert_allclose(np.linalg.norm(settled(matrix), 2), 0.95, rtol=1e-3)
    assert_array_equal(settled(matrix / 100), matrix / 100)
    assert_array_equal(settled(0 * matrix), 0 * matrix)


def test_a_tagger_keeps_its_norm_and_counts_each_tagged_token_once():
    rng, rngs = np.random.default_rng(0), nnx.Rngs(0)
    x = rng.standard_normal((6, 3, 2), np.float32)
    tags = np.where(rng.random((6, 3)) < 0.3, -1, x[..., 0] > 0)
    model = nnx.Sequential(nnx.Linear(2, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs))
    posterior = bq.wrap(model, bq.sngp(features=8, ridge=1.0, length_scale=10.0))
    optimizer = optax.adam(0.01)
    posterior = bq.fit(
        posterior, (x, tags), likelihood="token_tags", key=KEY, batch_size=2, optimizer=optimizer
    )
    # The long length scale rewards stretching the features, which only the bound prevents.
    before, after = model.layers[0].kernel[...], posterior.shared["layers.0.kernel"]
    assert not np.allclose(before, after, atol=0.05)
    assert_allclose(np.linalg.norm(after, 2), np.linalg.norm(before, 2), rtol=0.01)

    phi = jax.jit(lambda m: m.layers[1].features(m.layers[0](x)))(posterior.module())
    phi, root = np.asarray(phi)[tags >= 0], np.asarray(posterior.params["root"])
    assert_allclose(np.linalg.inv(root @ root.T), np.eye(8) + phi.T @ phi, atol=1e-3)


def test_refusals():
    with pytest.raises(bq.InputError, match="kernels that train"):
        bq.wrap(line(), bq.sngp(features=8, bound=0.95, on="head"))
    with pytest.raises(bq.InputError, match="ridge must be above 0"):
        bq.sngp(ridge=0)
    posterior = bq.wrap(line(), bq.sngp(features=8))
    problem, state = bq.init(posterior, "gaussian", size=3, steps=1, key=KEY)
    with pytest.raises(bq.InputError, match="give finish the batches"):
        bq.finish(problem, state)
