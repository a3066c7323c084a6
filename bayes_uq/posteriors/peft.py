"""LoRA adapters for a decoder, as Hugging Face's PEFT saves them."""

import json
import re
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from flax import nnx

from bayes_uq.errors import InputError
from bayes_uq.layers.graph import Weights
from bayes_uq.layers.select import Paths, select
from bayes_uq.posteriors.methods.deep_ensemble import deep_ensemble
from bayes_uq.posteriors.posterior import Posterior, wrap
from bayes_uq.posteriors.saving import read_arrays
from bayes_uq.posteriors.subspace import stack

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TENSOR = re.compile(r"base_model\.model\.(?:model\.|transformer\.)?(.+)\.lora_([AB])\.weight")

# Options that are implemented, that the tensors' names and shapes already show, or that only act
# in training. Any other option that is set is refused, so a future one is never silently ignored.
ACCEPTED = {
    *("r", "lora_alpha", "use_rslora", "fan_in_fan_out", "lora_dropout", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version"),
    *("megatron_core", "qalora_group_size", "eva_config"),
}
CHOICES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # PiSSA, OLoRA, LoftQ and their like also change the base model's weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
# Llama's names are ours. GPT-2 has one layer for queries, keys and values.
GPT2_LAYERS = {
    "attn.c_attn": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attn.c_proj": ("self_attn.o_proj",),
    "mlp.c_fc": ("mlp.up_proj",),
    "mlp.c_proj": ("mlp.down_proj",),
}


def load_peft(folder: str | Path, model: nnx.Module) -> Posterior:
    """A PEFT LoRA adapter on its base model, as an ensemble of one. See `around` and `tfb`.

    Examples:
        >>> import bayes_uq as bq
        >>> lm = bq.load("tests/data/checkpoints/gpt2", dtype="float32")
        >>> bq.load_peft("tests/data/adapters/gpt2", lm).method.rank
        2
    """
    folder = Path(folder)
    rank, alpha = _read_config(folder / CONFIG)
    if not (folder / WEIGHTS).is_file():
        raise InputError(
            f"{folder} has no {WEIGHTS}. Pickled weights (.bin) can run code and are never read: "
            "save the adapter again with save_pretrained."
        )
    layers, weights = select(model, "*"), Weights()
    for name, tensor in read_arrays(folder / WEIGHTS)[0].items():
        match = TENSOR.fullmatch(name)
        paths = _our_paths(match[1]) if match else []
        if not match or tensor.ndim != 2 or not layers.keys() >= set(paths):
            raise InputError(
                f"{folder} holds {name!r}, which is no LoRA matrix on a linear layer of this "
                "model's blocks. Give the adapter's own base model."
            )
        matrix = tensor.T.astype(jnp.float32)
        parts = [matrix] * len(paths) if match[2] == "A" else jnp.array_split(matrix, len(paths), 1)
        weights |= {f"{p}.{match[2].lower()}": w for p, w in zip(paths, parts, strict=True)}
    if not weights:
        raise InputError(f"{folder / WEIGHTS} holds no adapters.")
    where = Paths(tuple(sorted({name.rpartition(".")[0] for name in weights})))
    posterior = wrap(model, deep_ensemble(1, rank=rank, alpha=alpha, where=where, head=False))
    for name, expected in posterior.params.items():
        if (found := getattr(weights.get(name), "shape", None)) != expected.shape[1:]:
            raise InputError(
                f"With r={rank}, this model needs {name} of shape {expected.shape[1:]}, but "
                f"{folder} has {found}. Give the adapter's own base model."
            )
    return posterior.updated(params=stack([weights]))


def _read_config(path: Path) -> tuple[int, float]:
    """The rank, and the `alpha` for which the update is scaled by `alpha / rank`."""
    try:
        config: dict[str, Any] = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} cannot be read ({error}). Give a folder saved by PEFT.") from None
    for option, value in config.items():
        if option not in ACCEPTED and (
            value not in CHOICES[option] if option in CHOICES else value
        ):
            raise InputError(
                f"The adapter sets {option}={value!r}, which is not implemented. Only plain LoRA "
                "and rsLoRA are; PEFT's merge_and_unload makes a plain model of any other."
            )
    rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)
    if not isinstance(rank, int) or not isinstance(alpha, int | float) or min(rank, alpha) <= 0:
        raise InputError(f"{path} needs a positive r and lora_alpha, not {rank!r} and {alpha!r}.")
    return rank, alpha * rank**0.5 if config.get("use_rslora") else alpha


def _our_paths(module: str) -> list[str]:
    if (gpt2 := re.fullmatch(r"h\.(\d+)\.(.+)", module)) and gpt2[2] in GPT2_LAYERS:
        return [f"layers.{gpt2[1]}.{layer}" for layer in GPT2_LAYERS[gpt2[2]]]
    return [module]
