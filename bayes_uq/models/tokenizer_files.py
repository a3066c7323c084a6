"""Reading a checkpoint's tokeniser files into the pipeline that transformers 5 would build."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, piece_normalizers, pre_tokenizers, processors

from bayes_uq.errors import InputError
from bayes_uq.models.checkpoint import Checkpoint

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_WORDPIECE_TOKENS = {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
# What transformers' tokeniser classes assume where the files name no token.
_DEFAULT_TOKENS = {
    "bert": _WORDPIECE_TOKENS,
    "distilbert": _WORDPIECE_TOKENS,
    "debertav2": _WORDPIECE_TOKENS | {"bos": "[CLS]", "eos": "[SEP]"},
    "gpt2": dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>"),
    "gemma": {role: f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    "llama": {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    "roberta": {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"},
}


def read_settings(checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, str]]:
    """`tokenizer_config.json`, and the special tokens that have a role, such as `bos_token`."""
    settings = checkpoint.read_json("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # older checkpoints keep their tokens apart
        settings |= checkpoint.read_json("special_tokens_map.json")
    defaults = _DEFAULT_TOKENS.get(_kind(checkpoint, settings), {})
    named = {f"{role}_token": settings.get(f"{role}_token", defaults.get(role)) for role in _ROLES}
    return settings, {
        role: token["content"] if isinstance(token, dict) else token
        for role, token in named.items()
        if token
    }


def read_chat_template(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> str | None:
    """The default chat template, if there is one."""
    path = checkpoint.folder / "chat_template.jinja"
    template = path.read_text("utf-8") if path.is_file() else settings.get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}.get("default")
    return template


def read_pipeline(
    checkpoint: Checkpoint, settings: Mapping[str, Any], named_tokens: Mapping[str, str]
) -> tokenizers.Tokenizer:
    """The editable tokeniser, with all its added tokens."""
    kind = _kind(checkpoint, settings)
    is_wordpiece = kind in ("bert", "distilbert")
    if (checkpoint.folder / "tokenizer.json").is_file():
        pipeline = tokenizers.Tokenizer.from_file(checkpoint.folder / "tokenizer.json")
    elif is_wordpiece and (checkpoint.folder / "vocab.txt").is_file():
        pipeline = _wordpiece(checkpoint, named_tokens)
    else:
        raise InputError(
            f"{checkpoint.name} has no tokenizer.json. Write one with transformers: "
            "AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
        )

    # transformers lets tokenizer_config.json and its own classes overrule tokenizer.json.
    if is_wordpiece:
        pipeline.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            strip_accents=settings.get("strip_accents"),
            lowercase=settings.get("do_lower_case", True),
        )
    elif kind in ("gpt2", "roberta"):
        _adjust_byte_level(pipeline, settings)
    elif kind == "llama" and any(
        isinstance(step, decoders.ByteFallback) for step in _steps(pipeline.decoder)
    ):  # some byte-level tokenisers name this class too
        _adjust_llama(pipeline, settings)
    elif kind == "debertav2":
        _adjust_deberta(pipeline, settings)

    added = {
        token["content"]: tokenizers.AddedToken(**token)
        for _, token in sorted(
            settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])
        )
    }
    pipeline.add_tokens(list(added.values()))
    if isinstance(pipeline.model, models.Unigram):
        # A Unigram vocabulary holds the special tokens as ordinary pieces too, so plain text that
        # spells one would still get its id. A word boundary inside the spelling prevents that.
        specials = [*named_tokens.values(), *(name for name in added if added[name].special)]
        seams = tokenizers.Regex(special_token_seams(specials))
        steps = [pipeline.pre_tokenizer, pre_tokenizers.Split(seams, "merged_with_previous")]
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([s for s in steps if s is not None])
    return pipeline


def special_token_seams(special_tokens: Iterable[str]) -> str:
    """A regular expression for the first character of every spelled-out special token."""
    spellings = "|".join(re.escape(token) for token in sorted(set(special_tokens)))
    return f"(?={spellings})[\\s\\S]" if spellings else "[^\\s\\S]"


def _kind(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> str:
    """The stem of transformers' tokeniser class: "llama" for LlamaTokenizerFast."""
    if checkpoint.config.get("model_type") == "mistral":  # it follows the file, whatever is named
        return ""
    name = settings.get("tokenizer_class") or checkpoint.config.get("model_type", "")
    return re.sub(r"Tokenizer(Fast)?$|-", "", name).lower()


def _steps(component: Any) -> list[Any]:
    if isinstance(component, normalizers.Sequence | pre_tokenizers.Sequence | decoders.Sequence):
        return [component[index] for index in range(len(component))]
    return [] if component is None else [component]


def _wordpiece(checkpoint: Checkpoint, named_tokens: Mapping[str, str]) -> tokenizers.Tokenizer:
    words = (checkpoint.folder / "vocab.txt").read_text("utf-8").removesuffix("\n").split("\n")
    vocab = {word: index for index, word in enumerate(words)}
    pipeline = tokenizers.Tokenizer(
        models.WordPiece(vocab, unk_token=named_tokens["unk_token"], max_input_chars_per_word=100)
    )
    pipeline.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pipeline.decoder = decoders.WordPiece()
    cls, sep = ({"ids": [words.index(named_tokens[role])]} for role in ("cls_token", "sep_token"))
    single: list[dict[str, Any]] = [cls, {"seq": "A"}, sep]
    pair = [*single, {"seq": "B", "type_id": 1}, {**sep, "type_id": 1}]
    pipeline.post_processor = processors.TemplateProcessing(single, pair)
    return pipeline


def _adjust_byte_level(pipeline: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    # SmolLM2's file splits off digits first. transformers 5 does not, which shows only where
    # several spaces precede a digit, and in numerals outside ASCII.
    steps = [s for s in _steps(pipeline.pre_tokenizer) if not isinstance(s, pre_tokenizers.Digits)]
    pipeline.pre_tokenizer = steps[0] if len(steps) == 1 else pre_tokenizers.Sequence(steps)
    prefix = settings.get("add_prefix_space")
    pipeline.piece_normalizer = piece_normalizers.PrefixSpace() if prefix else None


def _adjust_llama(pipeline: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    # Llama 2's file puts a space after every special token, which is now the "legacy" behaviour.
    prepend = "always" if settings.get("legacy") else "first"
    pipeline.normalizer = pipeline.pre_tokenizer = None
    pipeline.piece_normalizer = piece_normalizers.Metaspace(
        prepend="never" if settings.get("add_prefix_space") is False else prepend
    )


def _adjust_deberta(pipeline: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    # Stripping comes after SentencePiece's rules, which turn some invisible characters to spaces.
    rules = [s for s in _steps(pipeline.normalizer) if isinstance(s, normalizers.Precompiled)]
    if rules:
        pipeline.normalizer = normalizers.Sequence(
            [
                *([normalizers.Lowercase()] if settings.get("do_lower_case") else []),
                *rules,
                normalizers.Strip(strip_left=False),
                normalizers.Replace(tokenizers.Regex(" {2,}"), " "),
            ]
        )
