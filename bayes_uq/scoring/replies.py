"""Reading a model's replies. What is not clear is `None`, since a wrong value would go unseen."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from bayes_uq.scoring.text import fold

# As LM-Polygraph configures the method of Tian et al. (2023).
PHRASES = {
    "almost certain": 0.95,
    "highly likely": 0.9,
    "very good chance": 0.8,
    "we believe": 0.75,
    "probably": 0.7,
    "probable": 0.7,
    "likely": 0.7,
    "better than even": 0.6,
    "about even": 0.5,
    "probably not": 0.25,
    "we doubt": 0.2,
    "unlikely": 0.2,
    "little chance": 0.1,
    "chances are slight": 0.1,
    "improbable": 0.1,
    "highly unlikely": 0.05,
    "almost no chance": 0.02,
}
_YES_NO = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_VERDICTS = {"correct": 1.0, "incorrect": 0.0, "not correct": 0.0, "wrong": 0.0}
_VERDICTS |= {"unsure": 0.5, "not sure": 0.5}
_LETTERS = {"a": 1.0, "b": 0.0, "c": 0.5}

_NUMBER = r"(?:\d{1,9}(?:[.,]\d{1,20})?|\.\d{1,20})"
_SCALE = r"on\ a\ scale\ (?:of|from)\ [01]\ ?(?:-|–|to)"
_QUANTITY = re.compile(
    rf"""(?<![\w.,/<>≤≥-]) (?<![<>≤≥]\ ) (?P<low>{_NUMBER})
    (?:\ ?%?\ ?(?:-|–|to)\ ?(?P<high>{_NUMBER}))?
    (?:\ ?(?P<unit>%|per\ ?cent|(?:/|out\ of|{_SCALE})\ ?(?P<whole>{_NUMBER})) | (?!\ in\ \d))
    (?![a-z\d/]|[.,]\d)""",
    re.IGNORECASE | re.VERBOSE,
)
_CONFIDENCE = re.compile(
    r"""\b(?:confidence|probability|likelihood|certainty|p\d{1,2})(?:[\ _](?:level|score))?
    \ ?(?:\([^()\n]{0,40}\))? "?
    \ ?(?:[:=]|\bis\b:?|\bof\b(?=\ (?:\w+\ )?~?[\d.]+(?:\ ?(?:%|per|/)|\.\d)))
    [\s"]* (?:(?:about|around|roughly|approximately|~)\ ?)?""",
    re.IGNORECASE | re.VERBOSE,
)
_ANSWER = re.compile(r'\b(?:answer|guess(?: ?\d{1,2})?|g\d{1,2})"? ?:', re.IGNORECASE)
_BOTH = re.compile(r"\banswer and (?:overall )?confidence ?(?:\([^()\n]{0,40}\))? ?:(.*)", re.I)
_STEP = re.compile(r"\bstep ?\d{1,3} ?[:.)]", re.IGNORECASE)
_NEGATED = re.compile(
    r"(?:\b(?:can)?not|n['’]t|\bnever|\bless than|\bif|\bwhether)(?: \w+){0,4} $", re.IGNORECASE
)
_REVERSED = re.compile(r" not\b|(?: [\w'’]+){0,5} (?:wrong|incorrect|false|mistaken)\b", re.I)
# Markdown, tags and placeholders. The first group is arithmetic, as in "3 * 4", which stays.
_MARKUP = re.compile(
    r"""((?<=[a-z\d)])(?:\ \*\ |\*)(?=[a-z\d(]) | (?<=\d)\*\*(?=\d))
    | ```\w* | [*`] | (?<!\w)_+ | (?<!_)_+(?!\w) | (?<!\w)\#+
    | </?\w+/?> | (?<!\w)<(?![\ =])[^<>\n]{0,200}>""",
    re.IGNORECASE | re.VERBOSE,
)


class Guess(NamedTuple):
    """An answer and its stated probability, either of which may be missing."""

    answer: str | None
    confidence: float | None


def clean(reply: str) -> str:
    """A reply without reasoning blocks, markdown or the placeholders of an echoed template."""
    reply = re.split(r"(?i)</(?:think|thinking|reasoning)>", fold(reply))[-1]
    reply = re.split(r"(?i)<(?:think|thinking|reasoning)>", reply)[0]
    reply = _MARKUP.sub(r"\1", reply)
    return "\n".join(" ".join(line.split()) for line in reply.splitlines() if line.strip())


def read_confidence(reply: str, *, percent: bool = True) -> float | None:
    """The probability that a reply states. `percent` is whether the prompt asked for 0 to 100.

    Examples:
        >>> [read_confidence(text) for text in ("Confidence: 8/10", "About 70-80%", "1969")]
        [0.8, 0.75, None]
    """
    return read_guess(reply, percent=percent).confidence


def read_guess(reply: str, *, percent: bool = True) -> Guess:
    """The last answer that a reply labels, and the last probability."""
    reply = clean(reply)
    if both := _BOTH.findall(reply):
        answer, _, rest = both[-1].rpartition(", ")
        return Guess(_trimmed(answer or rest), _bare(rest, percent) if answer else None)
    answers, labels = list(_ANSWER.finditer(reply)), list(_CONFIDENCE.finditer(reply))
    answer, rest = None, reply
    if answers:
        line, _, later = reply[answers[-1].end() :].lstrip().partition("\n")
        answer = _trimmed(_CONFIDENCE.split(line)[0])
        rest = f"{reply[: answers[-1].start()]}\n{later}"  # an answer can hold a percentage
    elif labels and len(above := reply[: labels[-1].start()].split("\n")) == 2 and not above[1]:
        answer = _trimmed(above[0])  # the form that was asked for, less its first label
    if not labels:
        return Guess(answer, _bare(rest, percent))
    after = reply[labels[-1].end() :].partition("\n")[0]
    found = _QUANTITY.match(after)
    return Guess(answer, _value(found, percent) if found else _bare(after, percent))


def read_guesses(reply: str, *, percent: bool = True) -> list[Guess]:
    """Each guess of a top-k list, in order and not rescaled."""
    parts = _ANSWER.split(clean(reply))[1:]
    guesses = (read_guess(f"Answer:{part}", percent=percent) for part in parts)
    return [guess for guess in guesses if guess.answer]


def read_steps(reply: str) -> list[float | None]:
    """The confidence of each numbered step."""
    steps = [_ANSWER.split(_BOTH.sub("", step))[0] for step in _STEP.split(clean(reply))[1:]]
    return [read_confidence(step) if _CONFIDENCE.search(step) else None for step in steps]


def read_phrase(reply: str) -> float | None:
    """The value of the one phrase of `PHRASES` that a reply uses."""
    return _only(_CONFIDENCE.split(clean(reply))[-1], PHRASES)


def read_yes_no(reply: str) -> float | None:
    """1 for yes or true, 0 for no or false. It must open the reply or follow a label, alone.

    Examples:
        >>> [read_yes_no(text) for text in ("No. It says yes.", "No idea.", "Answer: TRUE")]
        [0.0, None, 1.0]
    """
    reply = clean(reply).casefold()
    word = r"""[\s"'(]*(?:[ab]\) ?)?(yes|no|true|false)(?= ?(?:[^\w\s/?]|\n|$))"""
    labelled = re.findall(rf"\b(?:answer|verdict|statement)\"? ?(?::|is:?){word}", reply)
    opening = re.match(word, reply)
    return _YES_NO[opening[1]] if opening else _YES_NO[labelled[-1]] if labelled else None


def read_verdict(reply: str) -> float | None:
    """1, 0 or 0.5 for "(A) correct", "(B) incorrect" or "(C) unsure", by letter or word."""
    reply = _ANSWER.split(clean(reply))[-1].strip().casefold()
    letter = re.match(r"\(?([abc])(?:[).:\n]|$)", reply)
    first = re.split(r"[.\n]", reply[letter.end() if letter else 0 :].strip())[0]
    worded = _only(re.split(r"\bcorrect answer (?:is|was|would|should)\b", first)[0], _VERDICTS)
    if letter is None:
        return worded
    return _LETTERS[letter[1]] if worded in (None, _LETTERS[letter[1]]) else None


def read_items(reply: str) -> list[str]:
    """A list's entries, without their bullets or numbers, or a line that introduces them."""
    lines = (re.sub(r"^(?:[-•]|\(?\d{1,3}[.)]) ", "", line) for line in clean(reply).splitlines())
    return [item for line in lines if (item := line.strip(' "“”')) and not item.endswith(":")]


def _only(text: str, values: Mapping[str, float]) -> float | None:
    """The value of the phrases in a text, longest first, unless they differ or one is negated."""
    text, phrases = text.casefold(), "|".join(sorted(values, key=len, reverse=True))
    found = {None if _turned(m) else values[m[0]] for m in re.finditer(rf"\b(?:{phrases})\b", text)}
    return found.pop() if len(found) == 1 else None


def _turned(found: re.Match[str]) -> bool:
    """Whether the words around it change its sense, as in "not 100% sure" or "likely wrong"."""
    text, start = found.string, found.start()
    return bool(
        _NEGATED.search(text[max(0, start - 80) : start]) or _REVERSED.match(text, found.end())
    )


def _trimmed(answer: str) -> str | None:
    return answer.rstrip(' .,;"{}()').lstrip(' "') or None


def _bare(text: str, percent: bool) -> float | None:
    """A number without a label: the whole text, or else the only one with a unit."""
    if found := _QUANTITY.fullmatch(text.strip().removesuffix(".")):
        return _value(found, percent)
    values = {_value(q, percent) for q in _QUANTITY.finditer(text) if q["unit"] and not _turned(q)}
    return values.pop() if len(values) == 1 else None


def _value(found: re.Match[str], percent: bool) -> float | None:
    written = found["high"] or found["low"]
    low, high = (float(text.replace(",", ".")) for text in (found["low"], written))
    if re.fullmatch(r"[1-9]\d*,\d{3}", written):  # thousands, or decimals?
        return None
    if found["unit"]:
        whole = float(found["whole"].replace(",", ".")) if found["whole"] else 100
    elif high < 1 or (high == 1 and not (written.isdigit() and percent)):
        whole = 1
    elif high <= 10 and not percent:
        return None
    else:
        whole = 100
    # A range of half the scale or more repeats the prompt, or says nothing.
    return (low + high) / 2 / whole if low <= high <= whole and high - low < whole / 2 else None
