"""Putting further questions to the model that gave the answer."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from bayes_uq.errors import InputError
from bayes_uq.generation.generator import Query, Reply
from bayes_uq.generation.options import Options
from bayes_uq.generation.prompts import as_chat
from bayes_uq.generation.requests import Completion, member_likelihoods
from bayes_uq.records.rows import Row
from bayes_uq.scoring import replies
from bayes_uq.scoring.gathering import Desk
from bayes_uq.scoring.settings import Settings
from bayes_uq.scoring.steps import source
from bayes_uq.scoring.templates import filled


class Scale(NamedTuple):
    """A closed choice.

    Attributes:
        values: The number that each reply stands for.
        read: That number from a written reply, or `None`.
        ended: Whether a reply must end there, since one is the beginning of another.
        one_token: Whether a reply's first token decides it.
    """

    values: Mapping[str, float]
    read: Callable[[str], float | None]
    ended: bool = False
    one_token: bool = False


def _spelled(**values: float) -> dict[str, float]:
    return {form: v for word, v in values.items() for form in (word, word.capitalize())}


YES_NO = Scale(_spelled(yes=1, no=0), replies.read_yes_no, one_token=True)
TRUE_FALSE = Scale(_spelled(true=1, false=0), replies.read_yes_no, one_token=True)
VERDICT = Scale(
    {"A": 1, "B": 0, "C": 0.5, "(A": 1, "(B": 0, "(C": 0.5}, replies.read_verdict, one_token=True
)
PERCENT = Scale({f"{n}%": n / 100 for n in range(0, 101, 5)}, replies.read_confidence)
PHRASE = Scale({k.capitalize(): v for k, v in replies.PHRASES.items()}, replies.read_phrase, True)


class Asker:
    """Fills in templates for one row, and reads the model's replies to them."""

    def __init__(self, model: Desk, row: Row, settings: Settings) -> None:
        self._model, self._row, self._settings = model, row, settings
        self._local = "weights" in model.abilities

    def fill(self, template: str, **fields: str) -> str:
        """A template's text, by default with the row's own question."""
        fields = {"question": _posed(self._row)} | fields
        return filled(template, self._settings.templates, **fields)

    def fresh(self, template: str, **fields: str) -> Row:
        """A new conversation."""
        return {"question": self.fill(template, **fields)}

    def after(self, answer: str, template: str, **fields: str) -> Row:
        """The conversation that gave the answer, with one more turn."""
        if "prompt" in self._row:
            asked = [{"role": "user", "content": self._row["prompt"]}]
        else:
            asked = as_chat(self._row, self._settings.system or "")
        turns = [("assistant", answer), ("user", self.fill(template, **fields))]
        return {"messages": [*asked, *({"role": r, "content": text} for r, text in turns)]}

    async def write(
        self, rows: Sequence[Row], *, draws: int = 0, one_line: bool = False
    ) -> list[str | InputError]:
        """The greedy reply to each row, or `draws` sampled ones to each."""
        # Behind a server, the first line may belong to the model's reasoning.
        options = self._options(stop=("\n",) if one_line and self._local else ())
        queries = (Query(row, options, greedy=not draws, draws=range(draws)) for row in rows)
        written: list[str | InputError] = []
        for reply in await self._model.each(queries):
            failed = isinstance(reply, InputError)
            written += [reply] * (draws or 1) if failed else map(_finished, reply)
        return written

    async def choose(self, rows: Sequence[Row], scale: Scale) -> list[float | InputError]:
        """The expected value of each row's reply, or as near to that as the model lets us see."""
        options, top = self._options(), 10 * ("alternatives" in self._model.abilities)
        distinct = {repr(row): row for row in rows}
        queries = (
            Query(row, options, greedy=False, given=tuple(scale.values), ended=scale.ended)
            if self._local
            else Query(row, options, alternatives=top * scale.one_token)
            for row in distinct.values()
        )
        found = dict(zip(distinct, await self._model.each(queries), strict=True))
        return [self._expectation(found[repr(row)], scale) for row in rows]

    def _expectation(self, reply: Reply, scale: Scale) -> float | InputError:
        if isinstance(reply, InputError):
            return reply
        if self._local:
            return _mean(list(scale.values.values()), member_likelihoods(reply)[0])
        [completion] = reply
        if (value := scale.read(_finished(completion))) is None:
            return unreadable(completion.text)
        for piece, others in zip(completion.pieces or (), completion.alternatives or ()):  # noqa: B905
            if any(map(str.isalnum, piece)):
                listed = [(v, p) for text, p in others if (v := scale.read(text)) is not None]
                if listed and scale.read(piece) == value:
                    return _mean(*zip(*listed, strict=True))
                break
        return value

    def _options(self, stop: tuple[str, ...] = ()) -> Options:
        settings = self._settings
        shared = asdict(settings.sampling) | {"seed": settings.seed}
        return Options(system="", stop=stop, max_new_tokens=settings.max_reply_tokens, **shared)


@source
def ask(model: Desk, row: Row, settings: Settings) -> Asker:
    """Puts further questions to the model."""
    return Asker(model, row, settings)


def unreadable(reply: str) -> InputError:
    """The reason for a score whose reply could not be read."""
    shown = reply if len(reply) <= 120 else f"{reply[:60]} … {reply[-60:]}"
    return InputError(f"The model's reply is not in the form that was asked for: {shown!r}.")


def _posed(row: Row) -> str:
    """All that the model was told, for a new conversation about its answer."""
    if "question" in row:
        return "\n".join(filter(None, [row.get("context", "").strip(), row["question"].strip()]))
    if "prompt" in row:
        return row["prompt"].strip()
    if len(row["messages"]) == 1:
        return row["messages"][0]["content"]
    return "\n".join(f"{turn['role']}: {turn['content']}" for turn in row["messages"])


def _finished(completion: Completion) -> str:
    """A reply without the word that a token limit may have cut short, as "9" of "95%"."""
    return re.sub(r"(?<!\S)\S+$", "", completion.text) if completion.truncated else completion.text


def _mean(values: Sequence[float], log_probs: Sequence[float]) -> float:
    return float(np.average(values, weights=softmax(np.array(log_probs, float))))
