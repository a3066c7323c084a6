"""What the generators without weights, endpoints and functions, have in common."""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from bayes_uq.errors import InputError
from bayes_uq.generation.generator import Query
from bayes_uq.generation.options import Options
from bayes_uq.generation.prompts import asked_field
from bayes_uq.generation.reply_store import digest
from bayes_uq.generation.requests import Completion

HIDDEN = "[key]"
_MESSAGE_LENGTH = 400
# A chat template may open the block itself, so that the reply only closes it.
_THOUGHT = re.compile(r"\s*<think>.*?(?:</think>|\Z)|(?:(?!<think>).)*?</think>", re.DOTALL)


class QueryError(InputError):
    """A failure that costs one query. `status` is the HTTP status, if there was one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def api_key() -> str:
    """The key in the environment, or the empty string."""
    return os.environ.get("OPENAI_API_KEY", "").strip()


def quoted(words: object, key: str) -> str:
    """Someone else's message, on one short line of printable text, without the key."""
    text = str(words).replace(key, HIDDEN) if len(key) > 3 else str(words)
    line = " ".join("".join(c if c.isprintable() else " " for c in text).split()).rstrip(".")
    return line if len(line) <= _MESSAGE_LENGTH else f"{line[:_MESSAGE_LENGTH]}…"


def posed_field(query: Query) -> str:
    """The field of its row that is posed. A query that cannot be answered raises `QueryError`."""
    if query.given or query.states:
        wanted = "Scoring a given text" if query.given else "A hidden state"
        raise QueryError(f"{wanted} takes a local model's weights.")
    try:
        return asked_field(query.row)
    except InputError as error:
        raise QueryError(str(error)) from None


def refuse_ignored(query: Query, honoured: Iterable[str], generator: str) -> None:
    """Refuse a sampling option that is set but would have no effect."""
    for name in sorted({"temperature", "top_k", "top_p"}.difference(honoured)):
        if query.draws and getattr(query.options, name) != getattr(Options, name):
            raise InputError(f"{generator} does not take {name}. Leave it out.")


def first_seed(query: Query, prompt: Any) -> int:
    """The seed of sample 0; sample k has this plus k. It fits a signed 32-bit integer."""
    name = str(query.row["id"]) if "id" in query.row else None  # a CSV file's ids are text
    return int(digest(int(query.options.seed), name, prompt), 16) % 2**30


def thought_length(text: str) -> int:
    """How many characters at the start are a `<think>` block."""
    thought = "think>" in text and _THOUGHT.match(text)
    return thought.end() if thought else 0


def trim(whole: Completion, stop: Sequence[str], *, reasoned: bool = False) -> Completion:
    """The answer in a reply: after any reasoning, and before any stop string.

    It has the tokens that wrote it and the one that ended it, or none if those cannot be told from
    the rest. `reasoned` says that reasoning has left the text, though maybe not the tokens.

    Examples:
        >>> trim(Completion("<think>Gold.</think> Au. It is"), ["."]).text
        'Au'
    """
    start = thought_length(whole.text)
    reasoned = reasoned or start > 0
    written = whole.text[start:].lstrip() if reasoned else whole.text
    unfinished = whole.truncated or (start > 0 and not whole.text[:start].endswith("</think>"))
    if reasoned and unfinished and not written:
        raise QueryError(
            "The reply was cut off before its reasoning ended. Raise max_new_tokens or, for a "
            "score's own question to the model, max_reply_tokens."
        )
    stops = [(written.find(text), len(text)) for text in stop if text in written]
    cut, length = min(stops, default=(len(written), 0))
    text = written[:cut].strip().encode(errors="replace").decode()  # no lone surrogates
    answer = Completion(text, truncated=whole.truncated and not stops)
    if not whole.pieces or whole.log_probs is None:
        return answer

    first, last, spelt = 0, len(whole.pieces), "".join(whole.pieces)
    if reasoned or stops:
        wanted = written.strip() or written
        found = spelt.rfind(wanted) if reasoned else spelt.find(wanted)
        if found < 0 or not wanted:
            return answer
        begin, ends = found - written.find(wanted), list(accumulate(map(len, whole.pieces)))
        if reasoned:  # from the first token, which is empty if it holds part of a character
            first = sum(end <= begin for end in ends)
            while first and not whole.pieces[first - 1] and not written[0].isascii():
                first -= 1
        if stops:
            last = sum(end < begin + cut + length for end in ends) + 1
    return answer._replace(
        pieces=whole.pieces[first:last],
        log_probs=whole.log_probs[:, first:last],
        alternatives=whole.alternatives and whole.alternatives[first:last],
    )
