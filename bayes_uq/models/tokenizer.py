"""Text to token ids and back, as transformers does it, but users' text never becomes control."""

import copy
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers
from tokenizers import normalizers

from bayes_uq.errors import InputError
from bayes_uq.models.chat_template import render_chat
from bayes_uq.models.checkpoint import Checkpoint
from bayes_uq.models.tokenizer_files import (
    read_chat_template,
    read_pipeline,
    read_settings,
    special_token_seams,
)

# Unicode noncharacters, put inside a special token's spelling to keep it from being recognised.
_SEAM = "\ufdd0\ufdef\ufdd0"


class Encoding(NamedTuple):
    """An encoder's input: token ids, and for each token which text of a pair it belongs to."""

    ids: list[int]
    type_ids: list[int]


class Tokenizer:
    """A checkpoint's tokeniser, made by `load_tokenizer`. It never truncates or pads.

    Attributes:
        bos_id: The id of the beginning-of-sequence token, or `None`.
        eos_id: The id of the end-of-sequence token, or `None`.
        has_chat_template: Whether `encode_chat` can be used.
    """

    def __init__(
        self, pipeline: tokenizers.Tokenizer, named_tokens: Mapping[str, str], template: str | None
    ) -> None:
        self._pipeline, self._named_tokens, self._template = pipeline, named_tokens, template
        self._compiled = pipeline.compile()
        added = {token.content for token in self._compiled.added_tokens.values()}
        if unlisted := [token for token in named_tokens.values() if token not in added]:
            pipeline.add_special_tokens(unlisted)
            self._compiled = pipeline.compile()
        self.has_chat_template = template is not None
        self.bos_id, self.eos_id = (
            self._compiled.token_to_id(named_tokens[name]) if name in named_tokens else None
            for name in ("bos_token", "eos_token")
        )

    def encode(self, text: str, *, add_special: bool = True) -> list[int]:
        """A raw prompt: special tokens spelled out in it count as such."""
        return _encode(self._compiled, [text], add_special_tokens=add_special)[0].ids

    def encode_plain(self, text: str) -> list[int]:
        """Text alone: no special token is added, and none is read out of it."""
        options = {"add_special_tokens": False, "encode_special_tokens": True}
        return _encode(self._compiled, [text], **options)[0].ids

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """A conversation through the chat template, ready for the assistant's turn.

        Only the template can write special tokens. One spelled out in a message stays text.
        """
        if self._template is None:
            raise InputError("This model has no chat template. Give it a `prompt` instead.")
        text = render_chat(self._template, self._guard(messages), self._named_tokens)
        compiled = self._compiled_with_seams if _SEAM in text else self._compiled
        return _encode(compiled, [text], add_special_tokens=False)[0].ids

    def encode_texts(self, texts: Sequence[str]) -> list[Encoding]:
        """Texts for an encoder, each as `[CLS] text [SEP]` or the like. Text stays text."""
        return _encode(self._compiled, texts, encode_special_tokens=True)

    def encode_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[Encoding]:
        """Pairs for an encoder, each as `[CLS] a [SEP] b [SEP]` or the like. Text stays text."""
        return _encode(self._compiled, pairs, encode_special_tokens=True)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some ids, without special tokens and with spaces left as they are."""
        return self._compiled.decode(ids, skip_special_tokens=True)

    def _guard(self, value: Any) -> Any:
        """A copy of a JSON value with a seam in every special token that its strings spell."""
        if isinstance(value, str):
            return self._seams.sub(rf"\g<0>{_SEAM}", value)
        if isinstance(value, Mapping):
            return {self._guard(key): self._guard(item) for key, item in value.items()}
        if isinstance(value, Sequence):
            return [self._guard(item) for item in value]
        return value

    @cached_property
    def _special_tokens(self) -> list[tokenizers.AddedToken]:
        return [token for token in self._compiled.added_tokens.values() if token.special]

    @cached_property
    def _seams(self) -> re.Pattern[str]:
        return re.compile(special_token_seams(token.content for token in self._special_tokens))

    @cached_property
    def _compiled_with_seams(self) -> tokenizers.CompiledTokenizer:
        """Finds special tokens first, then closes the seams and tokenises the rest as usual."""
        pipeline = copy.copy(self._pipeline)
        pipeline.add_special_tokens(  # made anew, they are matched before the text is normalised
            [
                tokenizers.AddedToken(
                    token.content, lstrip=token.lstrip, rstrip=token.rstrip, special=True
                )
                for token in self._special_tokens
            ]
        )
        steps = [normalizers.Replace(_SEAM, ""), pipeline.normalizer]
        pipeline.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        return pipeline.compile()


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """The tokeniser in a checkpoint's `tokenizer.json`, or in a BERT-style `vocab.txt`.

    Examples:
        >>> from bayes_uq.models.checkpoint import open_checkpoint
        >>> tokenizer = load_tokenizer(open_checkpoint("tests/data/checkpoints/smollm2"))
        >>> tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "<|im_end|>"}]))
        'user\\n<|im_end|>\\nassistant\\n'
    """
    settings, named_tokens = read_settings(checkpoint)
    try:
        template = read_chat_template(checkpoint, settings)
        return Tokenizer(read_pipeline(checkpoint, settings, named_tokens), named_tokens, template)
    except InputError:
        raise
    except (ValueError, OSError) as error:
        raise InputError(
            f"The tokeniser of {checkpoint.name} cannot be read ({error}). {checkpoint.repair}"
        ) from error


def _encode(
    compiled: tokenizers.CompiledTokenizer, inputs: Sequence[str | tuple[str, str]], **options: Any
) -> list[Encoding]:
    try:
        encodings = compiled.encode_batch(inputs, padding=None, truncation=None, **options)
    except TypeError as error:  # how tokenizers reports a string that has no UTF-8 form
        raise InputError(
            "A text is not a string of valid Unicode. Look for half of a surrogate pair, such as "
            "\\ud83d, and remove it."
        ) from error
    return [Encoding(encoding.ids, encoding.type_ids) for encoding in encodings]
