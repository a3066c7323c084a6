"""Reading a choice of the chat or completions protocol, in the shapes that servers give it."""

import codecs
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bayes_uq.generation.remote import QueryError, quoted, trim
from bayes_uq.generation.requests import Completion

MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
_UNKNOWN = -9999.0  # OpenAI and vLLM write this, and llama.cpp less, in place of a log-probability
_END_TOKEN = re.compile(r"<[^<>\s]+>")  # vLLM spells it out: <|im_end|>, </s>, <end_of_turn>

Token = tuple[str, float, list[tuple[str, float]]]  # piece, log-probability, alternatives


class Choice(NamedTuple):
    """What is kept of a choice. `tokens` is empty unless every log-probability is known."""

    content: str | None
    finish: str | None
    refusal: str | None
    reasoned: bool
    tokens: list[Token]


def read_choice(choice: dict[str, Any]) -> Choice:
    """One of the wrong shape, or that the server gave up on, raises one of `MALFORMED`."""
    message = choice["message"] if "message" in choice else {"content": choice["text"]}
    content, finish = message.get("content"), choice.get("finish_reason")
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    if not isinstance(content, str | None) or finish in ("error", "abort"):
        raise ValueError
    refusal = str(message.get("refusal") or "") or None
    reasoned = bool(message.get("reasoning_content") or message.get("reasoning"))
    try:
        tokens = _tokens(choice["logprobs"], content or refusal or "")
    except MALFORMED:
        tokens = []
    return Choice(content, finish, refusal, reasoned, tokens)


def as_completion(choice: Choice, stop: Sequence[str], *, sample: bool) -> Completion:
    """A choice's answer. One that has none raises `QueryError`.

    Among samples, a refusal or an empty reply is one of the things that the model says.
    """
    truncated = choice.finish == "length"
    if choice.finish == "content_filter":
        raise QueryError("The server's content filter withheld the reply.")
    if not (sample or choice.content):
        if choice.refusal:
            raise QueryError(f"The model refused: {quoted(choice.refusal, '')}.")
        if choice.content is None and not truncated:
            raise QueryError("The reply has no content.")
    whole = Completion(choice.content or choice.refusal or "", truncated=truncated)
    if choice.tokens:
        pieces, log_probs, tops = zip(*choice.tokens, strict=True)
        whole = whole._replace(
            pieces=pieces,
            log_probs=np.array([log_probs], np.float32),
            alternatives=tuple(tuple(map(tuple, top)) for top in tops) if any(tops) else None,
        )
    # OpenAI does not show reasoning: all that is seen of it is a reply cut off before it began.
    return trim(whole, stop, reasoned=choice.reasoned or (truncated and not whole.text))


def _tokens(listed: dict[str, Any], text: str) -> list[Token]:
    """From objects (chat, and llama.cpp throughout) or from parallel lists (completions)."""
    if "tokens" in listed:
        tops = listed.get("top_logprobs") or [None] * len(listed["tokens"])
        columns = zip(listed["tokens"], listed["token_logprobs"], tops, strict=True)
        raw = [(_data(token), p, list((top or {}).items())) for token, p, top in columns]
    else:
        entries = listed.get("content") or listed["refusal"]
        if any(map(_hides_tokens, entries)):
            return []
        raw = [
            (
                _data(entry["token"], entry.get("bytes")),
                entry["logprob"],
                [(other["token"], other["logprob"]) for other in entry.get("top_logprobs") or ()],
            )
            for entry in entries
        ]
    if not all(p > _UNKNOWN for _, p, _ in raw):
        return []
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    pieces = [decoder.decode(data) for data, _, _ in raw]  # a character goes to its last token
    end = pieces[-1] if _END_TOKEN.fullmatch(pieces[-1]) and pieces[-1] not in text else None

    def known(piece: str, p: float) -> tuple[str, float]:
        return "" if piece == end else str(piece), min(p, 0.0)

    return [
        (*known(piece, p), [known(*a) for a in sorted(top, key=lambda a: -a[1]) if a[1] > _UNKNOWN])
        for piece, (_, p, top) in zip(pieces, raw, strict=True)
    ]


def _hides_tokens(entry: dict[str, Any]) -> bool:
    """llama.cpp lists a character of several tokens once, with the last token's probability.

    The likeliest token in its place gives that away: it starts in the middle of a character.
    """

    def mid_character(token: dict[str, Any]) -> bool:
        return bool(token.get("bytes")) and 0x80 <= token["bytes"][0] < 0xC0

    top = entry.get("top_logprobs")
    return bool(top) and mid_character(entry["top_logprobs"][0]) and not mid_character(entry)


def _data(token: str, data: list[int] | None = None) -> bytes:
    if data:
        return bytes(list(data))
    if token.startswith("bytes:") and "\\x" in token:  # OpenAI's completions: bytes:\xe2\x80
        return token.removeprefix("bytes:").encode().decode("unicode_escape").encode("latin-1")
    return token.encode(errors="replace")
