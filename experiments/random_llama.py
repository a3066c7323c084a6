"""Llama 3 at its published shapes, with random weights, so that nothing is downloaded."""

import json
import tempfile
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from bayes_uq.layers.graph import split
from bayes_uq.models.checkpoint import open_checkpoint
from bayes_uq.models.decoder_families import FAMILIES
from bayes_uq.models.filling import fill, without_weights
from bayes_uq.models.language_model import LanguageModel

_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_COMMON = {
    "model_type": "llama",
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 8192,
    "rope_theta": 500_000.0,
}
# Table 3 of Grattafiori et al. (2024), "The Llama 3 Herd of Models", and a toy to try scripts on.
CONFIGS: dict[str, dict[str, Any]] = {
    "8B": _COMMON | dict(zip(_FIELDS, (4096, 14_336, 32, 32), strict=True)),
    "70B": _COMMON | dict(zip(_FIELDS, (8192, 28_672, 80, 64), strict=True)),
    "toy": _COMMON | dict(zip(_FIELDS, (64, 128, 2, 8), strict=True)) | {"vocab_size": 1000},
}


def abstract_llama(config: dict[str, Any]) -> LanguageModel:
    """The model without weights. Each token is a number, spelled out, and none ends a reply."""
    words = {str(token): token for token in range(config["vocab_size"])}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "0"},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    files = {"config": config, "tokenizer": tokenizer, "tokenizer_config": settings}
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, f"{name}.json").write_text(json.dumps(content))
        save_file({}, Path(folder, "model.safetensors"))
        build = partial(LanguageModel, checkpoint=open_checkpoint(folder))
        return without_weights(partial(build, FAMILIES["llama"].config(config)))


def random_llama(config: dict[str, Any]) -> LanguageModel:
    """The model in bfloat16, with the initial weights of transformers, drawn on the device."""
    shapes = split(abstract := abstract_llama(config))[1]

    def fetch(path: str) -> Any:
        if len(shape := shapes[path].shape) == 1:
            return np.ones(shape)
        return _normal(jax.random.key(zlib.crc32(path.encode())), shape)

    return fill(abstract, fetch, jnp.bfloat16)


def random_prompts(config: dict[str, Any], count: int, length: int, seed: int) -> np.ndarray:
    """Token ids. Prompts share no beginning, but by chance."""
    return np.random.default_rng([seed, count, length]).integers(
        config["vocab_size"], size=(count, length)
    )


@partial(jax.jit, static_argnums=1)
def _normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return (0.02 * jax.random.normal(key, shape)).astype(jnp.bfloat16)
