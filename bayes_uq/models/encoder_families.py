"""What tells the encoder families apart: config keys, tensor names and the options we refuse."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from bayes_uq.errors import InputError
from bayes_uq.models.activations import ACTIVATIONS
from bayes_uq.models.checkpoint import Checkpoint, check_options
from bayes_uq.models.encoder import Encoder
from bayes_uq.models.encoder_layers import EncoderConfig, Head
from bayes_uq.models.filling import fill, without_weights


class Family(NamedTuple):
    """One `model_type`. Tensor names are given without the backbone's prefix."""

    prefix: str
    defaults: Mapping[str, Any]  # transformers' values for the keys that a config may leave out
    supported: Mapping[str, tuple]
    configure: Callable[[Mapping[str, Any]], EncoderConfig]
    names: Mapping[str, str]  # our module path to the checkpoint's; {} is the layer's number


def _bert_config(config: Mapping[str, Any]) -> EncoderConfig:
    return EncoderConfig(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        mlp_size=config["intermediate_size"],
        num_layers=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        max_length=config["max_position_embeddings"],
        norm_eps=config["layer_norm_eps"],
        activation=config["hidden_act"],
        num_token_types=config["type_vocab_size"],
    )


def _roberta_config(config: Mapping[str, Any]) -> EncoderConfig:
    bert, first = _bert_config(config), config["pad_token_id"] + 1
    return replace(bert, first_position=first, max_length=bert.max_length - first)


def _distilbert_config(config: Mapping[str, Any]) -> EncoderConfig:
    # `sinusoidal_pos_embds` needs nothing: it only says how the saved table was first filled.
    return EncoderConfig(
        vocab_size=config["vocab_size"],
        hidden_size=config["dim"],
        mlp_size=config["hidden_dim"],
        num_layers=config["n_layers"],
        num_heads=config["n_heads"],
        max_length=config["max_position_embeddings"],
        norm_eps=1e-12,
        activation=config["activation"],
        pooler_activation="relu",
    )


def _deberta_config(config: Mapping[str, Any]) -> EncoderConfig:
    bert, max_distance = _bert_config(config), config["max_relative_positions"]
    check_options(
        config,
        {
            "embedding_size": (bert.hidden_size,),
            "attention_head_size": (bert.hidden_size // bert.num_heads,),
        },
    )
    if config["position_buckets"] < 2:
        raise InputError("DeBERTa without position_buckets is not implemented. Use a v3 model.")
    return replace(
        bert,
        position_buckets=config["position_buckets"],
        max_distance=max_distance if max_distance > 0 else bert.max_length,
        pooler_activation=config["pooler_hidden_act"],
    )


_BERT = Family(
    prefix="bert.",
    defaults={"hidden_act": "gelu", "layer_norm_eps": 1e-12, "type_vocab_size": 2},
    supported={
        "hidden_act": tuple(ACTIVATIONS),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
    },
    configure=_bert_config,
    names={
        "embeddings.words": "embeddings.word_embeddings",
        "embeddings.positions": "embeddings.position_embeddings",
        "embeddings.types": "embeddings.token_type_embeddings",
        "embeddings.norm": "embeddings.LayerNorm",
        "layers.{}.self_attn.q_proj": "encoder.layer.{}.attention.self.query",
        "layers.{}.self_attn.k_proj": "encoder.layer.{}.attention.self.key",
        "layers.{}.self_attn.v_proj": "encoder.layer.{}.attention.self.value",
        "layers.{}.self_attn.o_proj": "encoder.layer.{}.attention.output.dense",
        "layers.{}.attn_norm": "encoder.layer.{}.attention.output.LayerNorm",
        "layers.{}.mlp.up_proj": "encoder.layer.{}.intermediate.dense",
        "layers.{}.mlp.down_proj": "encoder.layer.{}.output.dense",
        "layers.{}.mlp_norm": "encoder.layer.{}.output.LayerNorm",
        "pooler": "pooler.dense",
        "sequence head": "classifier",
        "token head": "classifier",
    },
)
FAMILIES = {
    "bert": _BERT,
    "roberta": Family(
        prefix="roberta.",
        defaults={**_BERT.defaults, "pad_token_id": 1},
        supported=_BERT.supported,
        configure=_roberta_config,
        names={**_BERT.names, "pooler": "classifier.dense", "sequence head": "classifier.out_proj"},
    ),
    "distilbert": Family(
        prefix="distilbert.",
        defaults={"activation": "gelu"},
        supported={"activation": tuple(ACTIVATIONS), "is_decoder": (False,)},
        configure=_distilbert_config,
        names={
            **_BERT.names,
            "layers.{}.self_attn.q_proj": "transformer.layer.{}.attention.q_lin",
            "layers.{}.self_attn.k_proj": "transformer.layer.{}.attention.k_lin",
            "layers.{}.self_attn.v_proj": "transformer.layer.{}.attention.v_lin",
            "layers.{}.self_attn.o_proj": "transformer.layer.{}.attention.out_lin",
            "layers.{}.attn_norm": "transformer.layer.{}.sa_layer_norm",
            "layers.{}.mlp.up_proj": "transformer.layer.{}.ffn.lin1",
            "layers.{}.mlp.down_proj": "transformer.layer.{}.ffn.lin2",
            "layers.{}.mlp_norm": "transformer.layer.{}.output_layer_norm",
            "pooler": "pre_classifier",
        },
    ),
    "deberta-v2": Family(  # DeBERTa-v3 kept this model_type
        prefix="deberta.",
        defaults={
            "hidden_act": "gelu",
            "pooler_hidden_act": "gelu",
            "layer_norm_eps": 1e-7,
            "type_vocab_size": 0,
            "max_relative_positions": -1,
            "position_buckets": -1,
            "relative_attention": False,
            "position_biased_input": True,
            "share_att_key": False,
            "norm_rel_ebd": "none",
            "pos_att_type": None,
        },
        supported={
            "hidden_act": tuple(ACTIVATIONS),
            "pooler_hidden_act": tuple(ACTIVATIONS),
            "relative_attention": (True,),
            "position_biased_input": (False,),
            "share_att_key": (True,),
            "norm_rel_ebd": ("layer_norm",),
            "pos_att_type": (["p2c", "c2p"], ["c2p", "p2c"], "p2c|c2p", "c2p|p2c"),
            "conv_kernel_size": (0,),
            "z_steps": (0, 1),
        },
        configure=_deberta_config,
        names={
            **_BERT.names,
            "distances.table": "encoder.rel_embeddings",
            "distances.norm": "encoder.LayerNorm",
            "layers.{}.self_attn.q_proj": "encoder.layer.{}.attention.self.query_proj",
            "layers.{}.self_attn.k_proj": "encoder.layer.{}.attention.self.key_proj",
            "layers.{}.self_attn.v_proj": "encoder.layer.{}.attention.self.value_proj",
        },
    ),
}
# By the end of the class name under `architectures`. A pretraining head is of no use here.
_HEADS: Mapping[str, Head] = {
    "ForSequenceClassification": "sequence",
    "ForTokenClassification": "token",
    "ForMaskedLM": "pooled",
    "ForPreTraining": "pooled",
    "Model": "pooled",
}
# The first BERT checkpoints call a norm's scale and bias gamma and beta.
_SUFFIXES = {"scale": ("weight", "gamma"), "bias": ("bias", "beta")}
_NEW_HEAD_STD = 0.02  # as in BERT's fine-tuning


def load_encoder(
    checkpoint: Checkpoint,
    *,
    head: Head | None = None,
    num_labels: int | None = None,
    key: PRNGKeyArray | None = None,
    dtype: DTypeLike = jnp.float32,
) -> Encoder:
    """Build the encoder that a checkpoint describes, and fill it with its weights.

    Args:
        checkpoint: A BERT, RoBERTa, DistilBERT or DeBERTa-v3 model.
        head: "pooled", "sequence" or "token". `None` takes the checkpoint's own.
        num_labels: With `key`, start a new classifier of this size, in place of any saved one.
            It is a sequence head unless `head` or the checkpoint says "token".
        key: Seeds the new classifier, and its pooler if the checkpoint has none.
        dtype: Of the word embeddings and the blocks' projections. The rest is float32.

    Examples:
        >>> from bayes_uq.models.checkpoint import open_checkpoint
        >>> encoder = load_encoder(open_checkpoint("tests/data/checkpoints/deberta-v3"))
        >>> encoder.labels
        ('contradiction', 'entailment', 'neutral')
    """
    model_type = checkpoint.config.get("model_type")
    if model_type not in FAMILIES:
        raise InputError(
            f"{checkpoint.name} has model_type {model_type!r}, which is not a supported encoder. "
            f"Supported: {', '.join(FAMILIES)}."
        )
    if (num_labels is None) != (key is None):
        raise InputError("To start a new head, give both num_labels and key.")
    family = FAMILIES[model_type]
    settings = {**family.defaults, **checkpoint.config}
    check_options(settings, family.supported)
    try:
        config = family.configure(settings)
    except KeyError as error:
        raise InputError(f"The config.json of {checkpoint.name} lacks {error}.") from error
    config = _with_head(replace(config, dtype=jnp.dtype(dtype)), checkpoint, head, num_labels)

    def fetch(path: str) -> np.ndarray:
        module, variable = path.rsplit(".", 1)
        name = _tensor_name(checkpoint, family, module, variable, config.head)
        is_saved = name in checkpoint.tensor_names
        if key is not None and (module == "head" or (module == "pooler" and not is_saved)):
            outputs = len(config.labels) if module == "head" else config.hidden_size
            if variable == "bias":
                return np.zeros(outputs)
            module_key = jax.random.fold_in(key, int(module == "head"))
            noise = jax.random.normal(module_key, (config.hidden_size, outputs))
            return _NEW_HEAD_STD * np.asarray(noise)
        return checkpoint.tensor(name).T if variable == "kernel" else checkpoint.tensor(name)

    return fill(without_weights(partial(Encoder, config)), fetch, None)


def _with_head(
    config: EncoderConfig, checkpoint: Checkpoint, head: Head | None, num_labels: int | None
) -> EncoderConfig:
    if head not in (None, *get_args(Head)):
        raise InputError(f"Unknown head {head!r}. Choose pooled, sequence or token.")
    architecture = (checkpoint.config.get("architectures") or ["Model"])[0]
    saved = next((kind for end, kind in _HEADS.items() if architecture.endswith(end)), None)
    if num_labels is not None:
        if head == "pooled" or num_labels < 1:
            raise InputError("A new head must be a sequence or token head, with at least 1 label.")
        head = head or ("token" if saved == "token" else "sequence")
        return replace(config, head=head, labels=_numbered_labels(num_labels))
    head = head or saved
    if head == "pooled":
        return replace(config, head=head, mean_pooling=_pools_by_mean(checkpoint))
    if head is None or head != saved:
        raise InputError(
            f"{checkpoint.name} is a {architecture}, with no trained {head or 'supported'} head. "
            "Use a fine-tuned model, or head='pooled', or start a new head with num_labels and key."
        )
    default = _numbered_labels(checkpoint.config.get("num_labels", 2))
    return replace(config, head=head, labels=checkpoint.labels or default)


def _numbered_labels(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))


def _pools_by_mean(checkpoint: Checkpoint) -> bool:
    """Whether to average tokens, as is usual, or take the first, as some sentence models do."""
    pooling = checkpoint.read_json("1_Pooling/config.json")
    modes = [key for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    mode = pooling.get("pooling_mode") or "+".join(modes).replace("pooling_mode_", "") or "mean"
    check_options({"pooling": mode}, {"pooling": ("mean", "mean_tokens", "cls", "cls_token")})
    if checkpoint.read_json("2_Dense/config.json"):
        raise InputError(f"{checkpoint.name} has a Dense module after pooling: not implemented.")
    return mode.startswith("mean")


def _tensor_name(
    checkpoint: Checkpoint, family: Family, module: str, variable: str, head: Head
) -> str:
    """The checkpoint's spelling of a variable, or the usual one if it has none."""
    pattern = f"{head} head" if module == "head" else re.sub(r"\d+", "{}", module)
    stem = family.names[pattern].format(*re.findall(r"\d+", module))
    spellings = [
        f"{prefix}{stem}.{suffix}"
        for prefix in ("", family.prefix)
        for suffix in _SUFFIXES.get(variable, ("weight",))
    ]
    return next((name for name in spellings if name in checkpoint.tensor_names), spellings[0])
