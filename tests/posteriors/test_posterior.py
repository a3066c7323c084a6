import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import bayes_uq as bq
from tests.transformer import Transformer

KEY = jax.random.key(0)
IDS = np.random.default_rng(0).integers(0, 11, (10, 5))


@pytest.fixture(scope="module")
def model():
    return Transformer(rngs=nnx.Rngs(0))


@pytest.fixture(scope="module")
def posterior(model):
    return bq.wrap(model, bq.mc_dropout(0.2))


def test_dropout_on_a_linear_map_has_the_closed_form_moments():
    layer = nnx.Linear(2, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    posterior, x = bq.wrap(layer, bq.mc_dropout(0.5)), jnp.array([1.0, 2.0])
    draws = bq.predict(posterior, x, key=KEY, members=20_000)
    assert set(np.unique(draws)) == {0, 2, 4, 6}
    np.testing.assert_allclose([draws.mean(), draws.var()], [3, 5], atol=0.1)
    assert posterior(x) == 3


def test_the_centre_is_the_model_and_shares_its_weights(model, posterior):
    np.testing.assert_array_equal(posterior(IDS), model(IDS))
    assert posterior.shared["head.layer.kernel"] is model.head.kernel.get_value()
    assert type(model.head) is nnx.Linear


def test_attention_projections_are_wrapped(posterior):
    assert {f"attention.{name}" for name in ("query", "key", "value", "out")} < {*posterior.params}


def test_a_member_is_one_function_whatever_the_batch_or_member_count(posterior):
    whole = bq.predict(posterior, IDS, key=KEY, members=4)
    part = bq.predict(posterior, IDS[6:], key=KEY, members=2)
    np.testing.assert_allclose(part, whole[:2, 6:], atol=1e-5)
    np.testing.assert_allclose(posterior.apply(posterior.draw(KEY, 3), IDS), whole[3], atol=1e-5)
    assert bq.decompose(whole).epistemic.min() > 0


@pytest.mark.parametrize("rows", [2**12, 2**14])  # two members at a time, and one
def test_on_large_batches_members_take_turns_and_common_layers_still_run_once(rows):
    rngs, runs = nnx.Rngs(0), []

    def count(x):
        jax.debug.callback(lambda: runs.append(1))
        return x

    model = nnx.Sequential(count, nnx.Linear(4, 64, rngs=rngs), nnx.Linear(64, 1, rngs=rngs))
    posterior = bq.wrap(model, bq.mc_dropout(0.5, where="layers.2"))
    x = np.random.default_rng(0).standard_normal((rows, 4), np.float32)
    program = jax.jit(lambda x: bq.predict(posterior, x, key=KEY, members=32)).lower(x).compile()
    outputs = np.asarray(program(x))
    jax.effects_barrier()
    assert len(runs) == 1
    assert program.memory_analysis().temp_size_in_bytes < 8 * (rows * 64 * 4)
    expected = bq.predict(posterior, x[:3], key=KEY, members=32)
    chex.assert_trees_all_close(outputs[:, :3], expected, atol=1e-5)


def test_a_models_own_dropout_is_used_at_its_rate_and_its_mode_is_kept():
    model = Transformer(dropout=0.25, rngs=nnx.Rngs(0))
    posterior = bq.wrap(model, bq.mc_dropout())
    assert posterior.params == {"mlp.layers.2": 0.25}
    assert not model.mlp.layers[2].deterministic
    model.eval()
    np.testing.assert_array_equal(posterior(IDS), model(IDS))


def test_rate_zero_has_no_epistemic_uncertainty(model):
    logits = bq.predict(bq.wrap(model, bq.mc_dropout(0.0, where="head")), IDS, key=KEY)
    assert logits.shape == (8, 10, 3)
    assert not bq.decompose(logits).epistemic.any()


def test_predict_and_decompose_work_under_jit_vmap_and_grad():
    posterior = bq.wrap(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), bq.mc_dropout(0.3))

    def epistemic(posterior, x):
        return bq.decompose(bq.predict(posterior, x, key=KEY)).epistemic

    x, step = jax.random.normal(KEY, (2, 4)), 0.01 * jnp.eye(4)[0]
    slopes = jax.jit(jax.vmap(jax.grad(epistemic, 1), (None, 0)))(posterior, x)
    differences = (epistemic(posterior, x + step) - epistemic(posterior, x - step)) / 0.02
    np.testing.assert_allclose(slopes[:, 0], differences, atol=1e-4)


def test_other_keys_and_rates_are_traced_once():
    chex.clear_trace_counter()
    layer = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    model = nnx.Sequential(layer, chex.assert_max_traces(lambda x: x, n=1))
    outputs = []
    for seed, rate in enumerate([0.1, 0.5]):
        posterior = bq.wrap(model, bq.mc_dropout()).updated(params={"layers.0": jnp.float32(rate)})
        outputs.append(bq.predict(posterior, jnp.ones(2), key=jax.random.key(seed)))
    assert not np.allclose(*outputs)


def test_one_output_is_read_as_bernoulli():
    models = [nnx.Linear(1, 1, rngs=nnx.Rngs(0)) for _ in range(2)]
    for model, odds in zip(models, [9, 1 / 9], strict=True):
        model.bias[...] = jnp.log(jnp.array([odds]))
    logits = bq.predict(bq.ensemble_of(models), jnp.zeros(1), key=KEY)
    np.testing.assert_allclose(bq.decompose_bernoulli(logits[:, 0]), [0.6931, 0.3251, 0.3681], 2e-4)
    with pytest.raises(bq.InputError, match="decompose_bernoulli"):
        bq.decompose(logits)


def test_options_that_are_not_arrays_reach_the_model():
    attention = nnx.MultiHeadAttention(2, 4, rngs=nnx.Rngs(0))
    posterior = bq.wrap(attention, bq.mc_dropout(where=["query", "value"]))
    assert bq.predict(posterior, jnp.ones((3, 4)), key=KEY, decode=False).shape == (8, 3, 4)


def test_mistakes_are_named(model, posterior):
    with pytest.raises(bq.InputError, match=r"'quer' matches no layer.*attention\.query"):
        bq.wrap(model, bq.mc_dropout(where=["head", "quer"]))
    with pytest.raises(bq.InputError, match=r"posterior\(x\)"):
        bq.predict(posterior, IDS, key=KEY, members=0)
    with pytest.raises(bq.InputError, match="below 1"):
        bq.mc_dropout(1.0)
