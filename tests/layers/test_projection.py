import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

from bayes_uq.layers.graph import split
from bayes_uq.layers.product import product
from bayes_uq.layers.projection import Projection

GRAPH, _ = split(Projection(4, 3, use_bias=False, rngs=nnx.Rngs(0)))
X, KERNELS = np.split(np.random.default_rng(0).normal(size=(2, 8, 4)).astype(np.float32), [5], 1)


def loss(x, kernel):
    return jnp.sin(GRAPH.merge({"kernel": kernel})(x)).sum()


@pytest.mark.parametrize(
    "derivative",
    [
        lambda k: jax.grad(loss, (0, 1))(X, k[0]),
        lambda k: jax.jvp(loss, (X, k[0]), (X, k[1])),
        lambda k: jax.vmap(jax.grad(loss), (1, None))(X, k[0]),
        lambda k: jax.vmap(jax.grad(loss, (0, 1)))(X, k),
        lambda k: jax.hessian(loss, (0, 1))(X[0, :2], k[0]),
        lambda k: jax.grad(lambda x, w: jax.grad(loss)(x, w).sum(), (0, 1))(X, k[0]),
    ],
)
def test_derivatives_through_a_bfloat16_kernel_are_those_of_float32(derivative):
    half = jnp.asarray(KERNELS, jnp.bfloat16)
    found, expected = (jax.jit(derivative)(k) for k in (half, half.astype(jnp.float32)))
    for ours, exact in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert_allclose(ours.astype(np.float32), exact, atol=0.02 * abs(exact).max())


def test_the_backward_pass_multiplies_in_bfloat16():
    text = jax.jit(jax.grad(loss)).lower(X, jnp.asarray(KERNELS[0], jnp.bfloat16)).as_text()
    assert text.count("dot_general") == 2 and "tensor<3x4xf32>" not in text


@pytest.mark.parametrize("rows", [(1,), (2, 3), (33,)])
def test_a_large_kernel_gives_the_same_product_for_few_rows_and_many(rows):
    random = np.random.default_rng(0)
    kernels = random.standard_normal((2, 512, 256), np.float32)
    x = random.standard_normal((*rows, 256), np.float32)
    found = jax.jit(jax.vmap(lambda kernel: product(x, kernel, axis=1)))(kernels)
    np.testing.assert_allclose(found, np.einsum("...i,moi->m...o", x, kernels), atol=1e-4)
