"""How each family's `config.json` and tensor names map to the one decoder."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from bayes_uq.devices.mesh import MeshLike, make_mesh
from bayes_uq.errors import InputError
from bayes_uq.models.activations import ACTIVATIONS
from bayes_uq.models.checkpoint import Checkpoint, check_options
from bayes_uq.models.decoder import Decoder, DecoderConfig
from bayes_uq.models.filling import fill, without_weights

Config = Mapping[str, Any]
_LAYER_TYPES = ("full_attention", "sliding_attention")
# Gemma's files leave out whatever equals the defaults of transformers.
_GEMMA = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "tie_word_embeddings": True,
}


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


def _rotary_config(config: Config) -> DecoderConfig:
    """What Llama and its descendants have in common."""
    check_options(
        config,
        {
            "hidden_act": tuple(ACTIVATIONS),
            "rope_interleaved": (False, None),
            "partial_rotary_factor": (1, None),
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
        qkv_bias=config.get("attention_bias", False),
        output_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
        tied_head=config.get("tie_word_embeddings", False),
    )


def _windows(config: Config, sliding: Callable[[int], Any]) -> tuple[int | None, ...]:
    """Each layer's window. `sliding` tells by a layer's number, unless the config lists them."""
    kinds = config.get("layer_types") or [
        "sliding_attention" if sliding(layer) else "full_attention"
        for layer in range(config["num_hidden_layers"])
    ]
    for kind in kinds:
        check_options({"layer_types": kind}, {"layer_types": _LAYER_TYPES})
    window = config.get("sliding_window", 4096)
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _llama_config(config: Config) -> DecoderConfig:
    check_options(config, {"sliding_window": (None,)})
    return _rotary_config(config)


def _mistral_config(config: Config) -> DecoderConfig:
    check_options(config, {"layer_types": (None,)})
    config = {"num_key_value_heads": 8, "max_position_embeddings": 131_072, **config}
    return replace(_rotary_config(config), windows=_windows(config, lambda layer: True))


def _qwen_config(config: Config) -> DecoderConfig:
    third = config["model_type"] == "qwen3"
    config = {"max_position_embeddings": 32_768, "head_dim": 128 if third else None, **config}
    common, first = _rotary_config(config), config.get("max_window_layers", 28)
    if config.get("use_sliding_window"):
        common = replace(common, windows=_windows(config, lambda layer: layer >= first))
    return replace(common, head_norm=True) if third else replace(common, qkv_bias=True)


def _gemma_config(config: Config, period: int) -> DecoderConfig:
    """What Gemma 2 and 3 have in common. One layer in each `period` has no window."""
    check_options(config, {"use_bidirectional_attention": (False, None)})
    activation = config.get("hidden_activation") or "gelu_pytorch_tanh"
    common = _rotary_config({**config, "hidden_act": activation})
    return replace(
        common,
        windows=_windows(config, lambda layer: (layer + 1) % period),
        embedding_scale=common.width**0.5,
        query_scale=(common.head_dim / config["query_pre_attn_scalar"]) ** 0.5,
        logit_cap=config.get("final_logit_softcapping"),
        branch_norm=True,
        offset_norm=True,
    )


def _gemma2_config(config: Config) -> DecoderConfig:
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    config = {**_GEMMA, **caps, "vocab_size": 256_000, "max_position_embeddings": 8192, **config}
    return replace(_gemma_config(config, 2), score_cap=config["attn_logit_softcapping"])


def _gemma3_config(config: Config) -> DecoderConfig:
    if text := config.get("text_config"):  # the vision tower is left unread
        config = {**text, "final_logit_softcapping": None}  # which transformers then ignores
    sizes = {"vocab_size": 262_208, "max_position_embeddings": 131_072}
    config = {**_GEMMA, **sizes, "rope_theta": 1e6, **config}
    ropes = config.get("rope_parameters") or {}
    full = {**config, "rope_parameters": ropes.get("full_attention")}
    local = {
        "rope_theta": config.get("rope_local_base_freq", 1e4),
        "rope_parameters": ropes.get("sliding_attention"),
    }
    common = _gemma_config(full, config.get("sliding_window_pattern", 6))
    frequencies = _rope_frequencies(local, common.head_dim)
    return replace(common, window_frequencies=frequencies, head_norm=True)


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
        qkv_bias=True,
        output_bias=True,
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
_LLAMA_NAMES = {"embed.tokens": "embed_tokens.weight", "^output.norm": "norm"}
_GEMMA_NAMES = _LLAMA_NAMES | {
    "post_attention_layernorm": "pre_feedforward_layernorm",
    "attention_output_norm": "post_attention_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_WRITERS = ("ForCausalLM", "LMHeadModel", "Gemma3ForConditionalGeneration")
FAMILIES = {
    "llama": Family(_llama_config, "model.", _LLAMA_NAMES),
    "mistral": Family(_mistral_config, "model.", _LLAMA_NAMES),
    "qwen2": Family(_qwen_config, "model.", _LLAMA_NAMES),
    "qwen3": Family(_qwen_config, "model.", _LLAMA_NAMES),
    "gemma2": Family(_gemma2_config, "model.", _GEMMA_NAMES),
    "gemma3_text": Family(_gemma3_config, "model.", _GEMMA_NAMES),
    "gemma3": Family(_gemma3_config, "language_model.model.", _GEMMA_NAMES),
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
    mesh: MeshLike = None,
) -> Any:
    """The causal language model in a checkpoint, made by `build`, with weights in `dtype`.

    Examples:
        >>> from bayes_uq.models.checkpoint import open_checkpoint
        >>> load_decoder(open_checkpoint("tests/data/checkpoints/gpt2")).config.gated_mlp
        False
    """
    check_options({"model_type": None, **checkpoint.config}, {"model_type": tuple(FAMILIES)})
    for architecture in checkpoint.config.get("architectures") or ():
        if not architecture.endswith(_WRITERS):
            raise InputError(f"{checkpoint.name} is a {architecture}, which does not write text.")
    family = FAMILIES[checkpoint.config["model_type"]]
    try:
        config = family.config(checkpoint.config)
    except KeyError as option:
        raise InputError(f"The config.json of {checkpoint.name} lacks {option}.") from option
    abstract = without_weights(partial(build, config))
    return fill(abstract, partial(_fetch, checkpoint, family), dtype, partial(make_mesh, mesh))


def _fetch(checkpoint: Checkpoint, family: Family, path: str) -> np.ndarray:
    name = path
    for ours, theirs in {**_COMMON_NAMES, **family.names}.items():
        name = re.sub(ours, theirs, name)
    if family.prefix + name in checkpoint.tensor_names:
        name = family.prefix + name
    return family.layout(path, checkpoint.tensor(name))
