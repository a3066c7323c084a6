"""How each family's `config.json` and tensor names map to the one decoder."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from bayes_uq.errors import InputError
from bayes_uq.models.checkpoint import ACTIVATIONS, Checkpoint, check_options, fill, without_weights
from bayes_uq.models.decoder import Decoder, DecoderConfig

Config = Mapping[str, Any]


def _rope_frequencies(config: Config, head_dim: int) -> tuple[float, ...]:
    # transformers 5 writes one `rope_parameters`; earlier versions two separate options.
    rope = {"rope_theta": config.get("rope_theta", 10_000.0)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope.setdefault("rope_type", rope.get("type", "default"))
    check_options(
        rope, {"rope_type": ("default", "linear", "llama3"), "partial_rotary_factor": (1, None)}
    )
    frequencies = rope["rope_theta"] ** (-np.arange(0, head_dim, 2) / head_dim)
    if rope["rope_type"] == "linear":
        frequencies /= rope["factor"]
    elif rope["rope_type"] == "llama3":  # slow waves are stretched, fast ones kept, others blended
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies *= kept + (1 - kept) / rope["factor"]
    return tuple(frequencies.tolist())


def _llama_config(config: Config) -> DecoderConfig:
    check_options(
        config,
        {
            "hidden_act": tuple(ACTIVATIONS),
            "rope_interleaved": (False, None),
            "partial_rotary_factor": (1, None),
            "sliding_window": (None,),
            "is_causal": (True,),
        },
    )
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    return DecoderConfig(
        vocab_size=config["vocab_size"],
        width=config["hidden_size"],
        mlp_width=config["intermediate_size"],
        num_layers=config["num_hidden_layers"],
        num_heads=heads,
        num_kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        max_length=config.get("max_position_embeddings", 2048),
        rope_frequencies=_rope_frequencies(config, head_dim),
        activation=config.get("hidden_act", "silu"),
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        attention_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
        tied_head=config.get("tie_word_embeddings", False),
    )


def _gpt2_config(config: Config) -> DecoderConfig:
    check_options(
        config,
        {
            "activation_function": tuple(ACTIVATIONS),
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "is_causal": (True,),
        },
    )
    width, heads = config["n_embd"], config["n_head"]
    return DecoderConfig(
        vocab_size=config["vocab_size"],
        width=width,
        mlp_width=config.get("n_inner") or 4 * width,
        num_layers=config["n_layer"],
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=width // heads,
        max_length=config["n_positions"],
        rope_frequencies=None,
        activation=config.get("activation_function", "gelu_new"),
        gated_mlp=False,
        rms_norm=False,
        norm_epsilon=config.get("layer_norm_epsilon", 1e-5),
        attention_bias=True,
        mlp_bias=True,
        tied_head=config.get("tie_word_embeddings", True),
    )


def _gpt2_layout(path: str, tensor: np.ndarray) -> np.ndarray:
    """GPT-2 stores its layers' kernels `[in, out]`, with queries, keys and values side by side."""
    if fused := re.search(r"([qkv])_proj", path):
        tensor = np.split(tensor, 3, axis=-1)["qkv".index(fused[1])]
    return tensor.T if path.startswith("layers") else tensor


class Family(NamedTuple):
    """`names` rewrites our paths to the checkpoint's, which may or may not start with `prefix`."""

    config: Callable[[Config], DecoderConfig]
    prefix: str
    names: Mapping[str, str]
    layout: Callable[[str, np.ndarray], np.ndarray] = lambda path, tensor: tensor


_COMMON_NAMES = {r"\.(kernel|scale)$": ".weight", r"^output\.lm_head": "lm_head"}
FAMILIES = {
    "llama": Family(
        _llama_config, "model.", {"embed.tokens": "embed_tokens.weight", "output.norm": "norm"}
    ),
    "gpt2": Family(
        _gpt2_config,
        "transformer.",
        {
            "embed.tokens": "wte.weight",
            "embed.positions": "wpe.weight",
            "output.norm": "ln_f",
            "^layers": "h",
            "input_layernorm": "ln_1",
            "post_attention_layernorm": "ln_2",
            "self_attn.[qkv]_proj": "attn.c_attn",
            "self_attn.o_proj": "attn.c_proj",
            "up_proj": "c_fc",
            "down_proj": "c_proj",
        },
        _gpt2_layout,
    ),
}


def load_decoder(
    checkpoint: Checkpoint,
    dtype: DTypeLike = jnp.float32,
    *,
    build: Callable[..., Decoder] = Decoder,
) -> Any:
    """The causal language model in a checkpoint, made by `build`, with weights in `dtype`.

    Example:
        >>> from bayes_uq.models.checkpoint import open_checkpoint
        >>> load_decoder(open_checkpoint("tests/data/checkpoints/gpt2")).config.gated_mlp
        False
    """
    check_options({"model_type": None, **checkpoint.config}, {"model_type": tuple(FAMILIES)})
    for architecture in checkpoint.config.get("architectures") or ():
        if not architecture.endswith(("ForCausalLM", "LMHeadModel")):
            raise InputError(f"{checkpoint.name} is a {architecture}, which does not write text.")
    family = FAMILIES[checkpoint.config["model_type"]]
    try:
        config = family.config(checkpoint.config)
    except KeyError as option:
        raise InputError(f"The config.json of {checkpoint.name} lacks {option}.") from option
    abstract = without_weights(partial(build, config))
    return fill(abstract, partial(_fetch, checkpoint, family), dtype)


def _fetch(checkpoint: Checkpoint, family: Family, path: str) -> np.ndarray:
    name = path
    for ours, theirs in {**_COMMON_NAMES, **family.names}.items():
        name = re.sub(ours, theirs, name)
    if family.prefix + name in checkpoint.tensor_names:
        name = family.prefix + name
    return family.layout(path, checkpoint.tensor(name))
