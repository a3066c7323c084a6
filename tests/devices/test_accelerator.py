"""What an accelerator needs of the programs. All but the last test show it without one."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import bayes_uq as bq
from bayes_uq.devices import memory
from bayes_uq.devices.mesh import make_mesh
from bayes_uq.errors import InputError
from bayes_uq.generation import attention, lane, stack
from bayes_uq.generation.engine import Engine
from bayes_uq.generation.options import Sampling
from bayes_uq.generation.requests import Continuation, Request
from bayes_uq.generation.sizes import ACCELERATOR, Footprint
from bayes_uq.layers.spectral import bound_norm
from bayes_uq.measures import graph
from bayes_uq.models.attention import Scope, causal_attention, masked_attention
from tests.generation.test_engine import AHEAD

KEY, MODEL = jax.random.key(0), "tests/data/checkpoints/smollm2"
IDS = np.random.default_rng(0).integers(5, 200, (6, 12))
TARGETS = np.where(np.arange(12) > 2 * np.arange(6)[:, None], IDS, -1)  # unequal numbers a row


def export(function, *arguments, **options):
    lowered = jax.export.export(function, platforms=["cuda", "tpu"])(*arguments, **options)
    assert lowered.platforms == ("cuda", "tpu")
    return lowered.mlir_module()


def with_memory(monkeypatch, size):
    monkeypatch.setattr(memory, "_statistics", lambda device: {"bytes_limit": size})


def scratch(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def start(lm, **options):
    posterior = bq.wrap(lm, bq.mc_dropout(0.0, rank=2, where="v_proj"))
    options |= {"size": 30, "steps": 1, "key": KEY, "optimizer": optax.sgd(1.0)}
    return bq.init(posterior, "next_token", **options)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="cuDNN's calls are for CUDA alone")
def test_the_main_programs_lower_for_cuda_and_tpu(monkeypatch):
    half, exported = bq.load(MODEL, dtype="bfloat16"), []

    def spy(name, program, *arguments):
        exported.append(name)
        assert export(program, *arguments)
        return program(*arguments)

    for name in ("_embed", "_blocks", "_read"):
        monkeypatch.setattr(stack, name, partial(spy, name, getattr(stack, name)))
    posterior = bq.wrap(half, bq.mc_dropout(where="mlp"))
    asked = Request((5, 6), (Continuation(given=(7,), decompose=True),), 1)
    list(Engine(posterior, key=KEY, members=2, sizes=AHEAD).run([asked], Sampling(top_p=0.9)))
    assert exported == ["_embed", "_blocks", "_read"]
    assert export(bq.step, *start(half, accumulate=2, remat=True), (IDS, TARGETS))
    assert export(jax.jit(partial(bq.predict, key=KEY)), posterior, IDS)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs it")
def test_members_share_one_call_of_cudnn(monkeypatch):
    monkeypatch.setattr(
        "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200
    )
    monkeypatch.setattr("bayes_uq.models.attention._has_cudnn", lambda keys: True)
    x, visible = jnp.ones((3, 2, 16, 1, 8), "bfloat16"), jnp.ones((2, 16, 16), bool)
    members = jax.jit(jax.vmap(lambda x: masked_attention(x, x, x, visible, None)))
    text = members.trace(x).lower(lowering_platforms=("cuda",)).as_text()
    [call] = [line for line in text.splitlines() if "__cudnn$fmha" in line]
    assert "6x1x16x16xbf16" in call


def test_factorisations_and_decompositions_ask_for_full_precision(monkeypatch):
    line = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    heads = [bq.wrap(line, method) for method in (bq.sngp(features=4), bq.deep_gp(inducing=4))]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    def everything(x):
        measures = graph.eigv(x), graph.eccentricity(x), bq.decompose(x), bound_norm(x, x[0], 1.0)
        return measures, [bq.predict(head, x, key=KEY, members=3) for head in heads]

    with jax.default_matmul_precision(None):
        text = jax.jit(everything).lower(jnp.eye(3)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) > 5 and all("HIGHEST" in line for line in products)


def test_a_step_starts_before_the_host_has_the_last_ones_token(lm, monkeypatch):
    owed, step = [], lane.Lane.step
    monkeypatch.setattr(lane.Lane, "step", lambda s, x: owed.append(len(s._readings)) or step(s, x))
    engine = Engine(lm, sizes=AHEAD)
    [[found]] = engine.run([Request((5, 6), (Continuation(),), 6)], Sampling())
    assert len(found.ids) == 6 and owed[:6] == [0, 1, 1, 1, 1, 1]
    assert engine.tokens_computed == 7


def test_attention_takes_memory_linear_in_the_length():
    def prefill(length):  # the last chunk of a prompt
        visible = np.arange(length) <= np.arange(length - 512, length)[:, None]
        grid = attention.lay_out_grid([attention.Span(np.arange(length), visible)], 512)
        attend = partial(attention.attend, cap=None, budget=2**31)
        return scratch(attend, np.ones((512, 2, 8), "f"), np.ones((8192, 2, 8), "f"), grid)

    def train(length):
        gradient = jax.grad(lambda x: causal_attention(x, x, x, Scope()).sum())
        return scratch(gradient, np.ones((length, 1, 8), "f"))

    assert prefill(8192) < 4.4 * prefill(2048) and train(8192) < 4.4 * train(2048)


def test_attention_in_blocks_equals_the_whole():
    x, place = np.random.default_rng(0).normal(size=(1, 600, 1, 4)).astype("f"), np.arange(600)
    visible = (place <= place[:, None]) & (place[:, None] - place < 100)
    blocks = jax.jit(lambda x: causal_attention(x, x, x, Scope(100)))(x)
    whole = jax.jit(lambda x: masked_attention(x, x, x, visible[None], None))(x)
    np.testing.assert_allclose(blocks, whole, atol=1e-5)


def test_accumulation_and_rematerialisation_save_memory_and_change_no_step(lm):
    found, sizes = [], []
    for options in ({}, {"accumulate": 2}, {"remat": True}):
        arguments = *start(lm, **options), (IDS, TARGETS)
        step = bq.step.lower(*arguments)
        assert ("optimization_barrier" in step.as_text()) == ("remat" in options)
        state, loss = (step := step.compile())(*arguments)
        found.append(np.concatenate([loss, *jax.tree.leaves(state.trainable)], axis=None))
        sizes.append(step.memory_analysis().temp_size_in_bytes)
    np.testing.assert_allclose(found[1:], found[:1] * 2, atol=1e-5)
    assert jax.default_backend() != "cpu" or sizes[1] < 0.7 * sizes[0]
    with pytest.raises(InputError, match=r"use nnx\.remat"):
        line = bq.wrap(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), bq.mc_dropout())
        bq.init(line, "gaussian", size=1, steps=1, key=KEY, remat=True)


def test_sizes_follow_from_the_memory():
    llama_8b = Footprint(slot=2**17, step_token=434_176, read_token=2_052_096)
    large, small = (ACCELERATOR.within(llama_8b, 1, free) for free in (45e9, 3e9))
    assert (large.steps[-1], large.slots(llama_8b, 45e9)) == (4096, 131_072)
    assert (small.steps[-1], small.slots(llama_8b, 3e9)) == (256, 8192)


def test_what_cannot_fit_is_refused_with_the_numbers(lm, monkeypatch):
    with_memory(monkeypatch, 1e4)
    with pytest.raises(InputError, match=r"weights take 5\.\d+e-05 GB .* has 1e-05 GB free.*mesh"):
        bq.load(MODEL, dtype="float32")
    with pytest.raises(InputError, match=r"at least .* GB .* 1e-05 GB are free. Use fewer members"):
        Engine(lm)
    for width, rows, message in ((99, 1, "optimiser's state"), (2, 9999, "Raise accumulate")):
        posterior = bq.wrap(nnx.Linear(width, width, rngs=nnx.Rngs(0)), bq.deep_ensemble(1))
        batch = np.ones((rows, width), "f"), np.ones(rows, int)
        with pytest.raises(InputError, match=message):
            bq.fit(posterior, [batch], likelihood="categorical", key=KEY, steps=1)
    with_memory(monkeypatch, 1e6)
    engine = Engine(lm, sizes=replace(AHEAD, grid_bytes=0, caches=(64,)))
    assert engine.refusal(Request((5,), (Continuation(),), 200)) is None
    refusal = engine.refusal(Request((5,), (Continuation(),) * 100, 200))
    assert "20001 tokens" in str(refusal) and "lower samples" in str(refusal)


@pytest.mark.parametrize("mesh", ["data=0", "2,2", "rows=1", "data=1,data=1", "data=999", 2, ""])
def test_a_wrong_mesh_is_named(mesh):
    with pytest.raises(InputError, match="mesh"):
        make_mesh(mesh)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
@pytest.mark.parametrize("members", [None, 2])
def test_cudnn_attends_as_float32_does(members):
    models = [bq.load("tests/data/checkpoints/llama3", dtype=d) for d in ("float32", "bfloat16")]
    given = (Continuation(given=tuple(IDS[0].tolist())),)
    asked = [Request(tuple(range(5, 5 + length)), given, 12) for length in (3, 40, 200)]
    found = []
    for model in models:
        posterior = bq.wrap(model, bq.mc_dropout(where="layers.0.mlp"))
        engine = Engine(posterior, key=members and KEY, members=members, sizes=AHEAD)
        found.append([each.log_probs for [each] in engine.run(asked, Sampling())])
    np.testing.assert_allclose(*found, atol=0.2)
    x, visible = jnp.ones((1, 16, 1, 8), "bfloat16"), jnp.ones((1, 16, 16), bool)
    assert "cudnn" in jax.jit(masked_attention).lower(x, x, x, visible, None).as_text()
