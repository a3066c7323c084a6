"""The decoder against transformers' float32 logits, written by tests/make_references.py."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from bayes_uq.models.checkpoint import open_checkpoint
from bayes_uq.models.decoder_families import load_decoder
from bayes_uq.models.language_model import load_language_model

ROOT = Path(__file__).parents[1] / "data" / "checkpoints"
VOCABULARY_STRIDE = 499
FAMILIES = ["llama2", "llama3", "smollm2", "gpt2", "mistral", "qwen2", "qwen3"]
FAMILIES += ["gemma2", "gemma3", "gemma3-vision"]


def logits_of(name, ids):
    decoder = load_decoder(open_checkpoint(name), dtype=jnp.float32)
    with jax.default_matmul_precision("highest"):
        return np.asarray(jax.jit(lambda decoder, ids: decoder(ids))(decoder, ids))


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_checkpoints(family):
    expected = load_file(ROOT / family / "expected.safetensors")
    logits = logits_of(ROOT / family, expected["input_ids"])
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=1e-4)


def test_a_given_text_ends_as_a_turn_of_the_chat_does(tmp_path):
    folder = shutil.copytree(ROOT / "gemma2", tmp_path / "gemma2")
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 6]}')
    lm = load_language_model(folder)
    assert lm.end_ids == (*lm.tokenizer.encode("<end_of_turn>", add_special=False), 1)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "openai-community/gpt2",
    ],
)
def test_real_checkpoints(name):
    expected = load_file(ROOT / "hub" / name.replace("/", "--") / "expected.safetensors")
    logits = logits_of(name, expected["input_ids"])[..., ::VOCABULARY_STRIDE]
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=1e-3)
