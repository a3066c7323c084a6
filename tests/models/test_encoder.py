import json
import shutil
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from bayes_uq.errors import InputError
from bayes_uq.models.checkpoint import open_checkpoint
from bayes_uq.models.encoder_families import load_encoder

ROOT = Path(__file__).parents[1] / "data" / "checkpoints"
FAMILIES = ["bert", "roberta", "distilbert", "deberta-v3"]


@jax.jit
def call(encoder, *inputs):
    with jax.default_matmul_precision("highest"):
        return encoder(*inputs)


@cache
def load(name, **options):
    return load_encoder(open_checkpoint(ROOT / name), **options)


def reference(folder):
    saved = load_file(ROOT / folder / "expected.safetensors")
    inputs = saved["input_ids"], saved["attention_mask"], saved.get("token_type_ids")
    return inputs, saved["logits"]


def assert_agrees(encoder, folder, tolerance):
    inputs, expected = reference(folder)
    output = np.asarray(call(encoder, *inputs))
    assert output.dtype == np.float32
    assert output.shape == expected.shape
    real = inputs[1] == 1 if expected.ndim == 3 else ...
    np.testing.assert_allclose(output[real], expected[real], rtol=0, atol=tolerance)


def edited(name, tmp_path, **changes):
    folder = shutil.copytree(ROOT / name, tmp_path / name)
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))
    return open_checkpoint(folder)


@pytest.mark.parametrize("head", ["", "-token", "-pooled"])
@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_checkpoints_agree_with_transformers(family, head):
    assert_agrees(load(family + head), family + head, 2e-5)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "cross-encoder/nli-deberta-v3-small",
        "google-bert/bert-base-uncased",
        "dslim/bert-base-NER",
        "FacebookAI/roberta-base",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "sentence-transformers/all-MiniLM-L6-v2",
    ],
)
def test_real_checkpoints_agree_with_transformers(name):
    encoder = load_encoder(open_checkpoint(name))
    assert encoder.max_length == 512
    assert_agrees(encoder, "hub/" + name.replace("/", "--"), 1e-4)


def test_a_bfloat16_backbone_keeps_norms_and_logits_in_float32():
    encoder = load("deberta-v3", dtype=jnp.bfloat16)
    assert encoder.layers[0].mlp.up_proj.kernel.dtype == jnp.bfloat16
    assert encoder.layers[0].mlp_norm.scale.dtype == encoder.head.kernel.dtype == jnp.float32
    assert_agrees(encoder, "deberta-v3", 0.03)


@pytest.mark.parametrize("name", ["roberta", "deberta-v3"])
def test_padding_on_the_left_changes_nothing(name):
    (ids, mask, _), expected = reference(name)
    ids, mask = (np.stack([x[0], np.roll(x[1], 5)]) for x in (ids, mask))
    np.testing.assert_allclose(call(load(name), ids, mask, None), expected, atol=2e-5)


def test_can_be_mapped_over_examples_and_trained_through_wrapped_projections():
    class Scaled(nnx.Module):
        def __init__(self, linear):
            self.linear, self.gain = linear, nnx.Param(jnp.ones(()))

        def __call__(self, x):
            return self.gain * self.linear(x)

    encoder = nnx.clone(load("deberta-v3"))
    for _, module in list(nnx.iter_modules(encoder)):
        for name, child in list(nnx.iter_children(module)):
            if isinstance(child, nnx.Linear):
                setattr(module, name, Scaled(child))
    (ids, mask, _), expected = reference("deberta-v3")

    def total(encoder):
        logits = jax.vmap(encoder)(ids, mask)
        return logits.sum(), logits

    gradient, logits = jax.jit(jax.grad(total, has_aux=True))(encoder)
    np.testing.assert_allclose(logits, expected, atol=2e-5)
    gains = [m.gain[...] for _, m in nnx.iter_modules(gradient) if isinstance(m, Scaled)]
    assert len(gains) == 2 * 6 + 2
    assert np.all(np.abs(gains) > 0)
    np.testing.assert_allclose(gradient.head.gain[...], expected.sum(), atol=1e-4)


def test_a_new_head_is_seeded_and_keeps_a_saved_pooler():
    def new(name, seed, **options):
        checkpoint = open_checkpoint(ROOT / name)
        return load_encoder(checkpoint, num_labels=5, key=jax.random.key(seed), **options)

    first, again, other = new("bert", 0), new("bert", 0), new("roberta-pooled", 1)
    assert first.labels == tuple(f"LABEL_{index}" for index in range(5))
    assert np.array_equal(first.head.kernel[...], again.head.kernel[...])
    assert not np.array_equal(first.head.kernel[...], other.head.kernel[...])
    assert np.array_equal(first.pooler.kernel[...], load("bert").pooler.kernel[...])
    assert np.std(other.pooler.kernel[...]) == pytest.approx(0.02, rel=0.2)
    assert new("bert", 0, head="token").pooler is None


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bert-pooled", {"head": "sequence"}, "no trained sequence head"),
        ("bert", {"head": "token"}, "no trained token head"),
        ("bert", {"head": "span"}, "Unknown head"),
        ("bert", {"num_labels": 2}, "both num_labels and key"),
        ("gpt2", {}, "not a supported encoder"),
    ],
)
def test_a_head_is_never_silently_random(name, options, message):
    with pytest.raises(InputError, match=message):
        load(name, **options)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("bert", "position_embedding_type", "relative_key"),
        ("bert", "is_decoder", True),
        ("bert", "hidden_size", ...),
        ("roberta", "hidden_act", "mish"),
        ("distilbert", "pruned_heads", {"0": [1]}),
        ("deberta-v3", "conv_kernel_size", 3),
        ("deberta-v3", "share_att_key", ...),
        ("deberta-v3", "position_buckets", -1),
        ("deberta-v3", "embedding_size", 8),
    ],
)
def test_unimplemented_options_are_refused_by_name(name, option, value, tmp_path):
    with pytest.raises(InputError, match=option):
        load_encoder(edited(name, tmp_path, **{option: value}))


def test_a_sentence_model_may_pool_by_its_first_token(tmp_path):
    checkpoint = edited("bert-token", tmp_path)
    path = checkpoint.folder / "1_Pooling" / "config.json"
    path.parent.mkdir()
    path.write_text('{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}')
    inputs, expected = reference("bert-token")
    states = call(load_encoder(checkpoint, head="pooled"), *inputs)
    np.testing.assert_allclose(load("bert-token").head(states), expected[:, 0], atol=2e-5)
    path.write_text('{"pooling_mode_max_tokens": true}')
    with pytest.raises(InputError, match="max_tokens"):
        load_encoder(checkpoint, head="pooled")


def test_too_long_an_input_is_refused():
    with pytest.raises(InputError, match=r"97 tokens.*at most 96"):
        load("roberta")(np.ones((1, 97), int))
