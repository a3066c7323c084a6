"""From a row to the tokens that the model continues, and from given text to a continuation."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from bayes_uq.errors import InputError
from bayes_uq.generation.options import Options
from bayes_uq.generation.requests import Continuation, Request
from bayes_uq.models.language_model import LanguageModel
from bayes_uq.models.tokenizer import Tokenizer
from bayes_uq.records.rows import Row

# Small models answer briefly only when shown how. The engine prefills this once for all rows.
_SYSTEM = "Answer each question with just the answer, in as few words as possible."
_ANSWER_ROOM = 32  # tokens
_EXAMPLES = (
    {
        "context": "Marie Curie was born in Warsaw in 1867 and later moved to Paris.",
        "question": "Where was Curie born?",
        "answer": "Warsaw",
    },
    {"question": "What is the capital of Italy?", "answer": "Rome"},
    {"question": "Who painted the Mona Lisa?", "answer": "Leonardo da Vinci"},
    {"question": "Which gas do plants take in?", "answer": "carbon dioxide"},
)


@dataclass(frozen=True)
class Prompt:
    """A row, ready to be continued.

    Attributes:
        text: What a continuation follows directly; `None` after a chat template.
        seed: From the run's seed and the row alone, so that its place in a file plays no part.
    """

    model: LanguageModel
    ids: tuple[int, ...]
    text: str | None
    stop: tuple[str, ...]
    max_new_tokens: int
    seed: tuple[int, ...]

    def request(self, *continuations: Continuation) -> Request:
        """The request for these continuations."""
        return Request(self.ids, continuations, self.max_new_tokens, self.stop)

    def draws(self, numbers: range, *, members: int | None = None) -> list[Continuation]:
        """Samples from the centre or, with other random numbers, from each member in turn."""
        return [
            Continuation(seed=(*self.seed, members or 0, number), member=number % (members or 1))
            for number in numbers
        ]

    def given(self, text: str, *, ended: bool = True) -> Continuation:
        """Text made elsewhere, in the tokens that the model would write it with and then stop."""
        encode, end = self.model.tokenizer.encode_plain, list(self.model.end_ids[:1])
        if self.text is None:
            ids = encode(text)
        else:
            if text[:1].strip() and self.text[-1:].strip():
                text = f" {text}"  # answers are reported without the space after "Answer:"
            if self.stop and ended:
                text, end = text + self.stop[0], []
            before, both = encode(self.text), encode(self.text + text)
            ids = both[len(before) :] if both[: len(before)] == before else encode(text)
        ids += end if ended else []
        if not ids:
            raise InputError("The given text is empty, and the model has no end token to score.")
        _check_fits(self.model, [*self.ids, *ids], "The prompt and the given text take", spare=0)
        return Continuation(given=tuple(ids))


def make_prompt(model: LanguageModel, row: Row, options: Options) -> Prompt:
    """The prompt for a checked row. One that is empty or too long raises `InputError`."""
    tokenizer, text, stop = model.tokenizer, None, options.stop
    field = asked_field(row)
    if field == "prompt":
        text = row["prompt"]
        ids = tokenizer.encode(text)
    elif field == "messages":
        ids = tokenizer.encode_chat(as_chat(row, options.system))
    else:
        text, ids = _pose(tokenizer, row, options.system, examples=_EXAMPLES)
        given = [row.get("answer", ""), *row.get("samples", ())]
        room = _ANSWER_ROOM + max(len(tokenizer.encode_plain(answer)) for answer in given)
        if len(ids) + room > model.config.max_length:
            text, ids = _pose(tokenizer, row, options.system, examples=())  # ours can give way
        if text is not None:
            stop = ("\n", *stop)
    _check_fits(model, ids, "The prompt takes", spare=1)
    identity = zlib.crc32(str(row.get("id", ids)).encode(errors="replace"))
    limit = min(options.max_new_tokens, model.config.max_length - len(ids))
    return Prompt(model, tuple(ids), text, stop, limit, (options.seed, identity))


def asked_field(row: Row) -> str:
    """Which of `prompt`, `messages` and `question` is posed. An empty one raises `InputError`."""
    field = next(name for name in ("prompt", "messages", "question") if name in row)
    if not (row[field][-1]["content"] if field == "messages" else row[field]).strip():
        raise InputError(f"The {'last message' if field == 'messages' else field} is empty.")
    return field


def as_chat(
    row: Row, system: str | None, *, examples: Sequence[Row] = _EXAMPLES
) -> list[dict[str, Any]]:
    """The messages that pose a row's `messages` or `question`."""
    if "messages" in row:
        return _with_system(row["messages"], system)
    system, turns = _preamble(system, examples)
    turns.append(_ask(row) if turns or row.get("context") else row["question"].strip())
    messages = [{"role": r, "content": c} for r, c in zip(cycle(["user", "assistant"]), turns)]
    return _with_system(messages, system)


def _preamble(system: str | None, examples: Sequence[Row]) -> tuple[str, list[str]]:
    if system is not None:
        return system, []
    return _SYSTEM, [turn for e in examples for turn in (_ask(e), e["answer"])]


def _pose(
    tokenizer: Tokenizer, row: Row, system: str | None, *, examples: Sequence[Row]
) -> tuple[str | None, list[int]]:
    """A question as a chat or, for a base model, as the text of a quiz that it can continue."""
    if tokenizer.has_chat_template:
        return None, tokenizer.encode_chat(as_chat(row, system, examples=examples))
    system, turns = _preamble(system, examples)
    solved = [f"{q}\nAnswer: {a}" for q, a in zip(turns[::2], turns[1::2], strict=True)]
    text = "\n".join(filter(None, [system, *solved, _ask(row), "Answer:"]))
    return text, tokenizer.encode_texts([text])[0].ids


def _ask(row: Row) -> str:
    return f"{row.get('context', '').strip()}\n\nQuestion: {row['question'].strip()}".lstrip()


def _with_system(messages: list[dict[str, Any]], system: str | None) -> list[dict[str, Any]]:
    if not system or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]


def _check_fits(model: LanguageModel, ids: list[int], subject: str, *, spare: int) -> None:
    if not ids:
        raise InputError("The prompt has no tokens.")
    if len(ids) + spare > model.config.max_length:
        raise InputError(
            f"{subject} {len(ids)} tokens, and the model's context holds "
            f"{model.config.max_length}, the answer included. Shorten it."
        )
    if max(ids) >= model.config.vocab_size:  # JAX would clamp the index without a word
        raise InputError(f"The tokeniser gave id {max(ids)}, which the model has no embedding for.")
