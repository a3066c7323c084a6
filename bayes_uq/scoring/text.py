"""Comparing and splitting text, in any script."""

import unicodedata
from collections.abc import Sequence

import regex
import sentencex
from rapidfuzz.distance import Indel

# Scripts without spaces between words are compared character by character.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(
    rf"""(?V1) (?=[{_UNSPACED}])\X
    | (?:(?<!\w)-)? \d+(?:[.,]\d+)* (?![\w--[{_UNSPACED}]])
    | [\w--[{_UNSPACED}]]+ [+\#]* | \p{{So}}""",
    regex.VERBOSE,
)
# Quotes and the ends of sentences. A sign, as in "-5", ".5", "C#" or "5%", is part of the answer.
_MARK = r"""[\s"'`*_\p{Pi}\p{Pf}\p{Terminal_Punctuation}¿¡「」『』]"""
_OPENING, _CLOSING = regex.compile(rf"(?:(?!\.\d){_MARK})*"), regex.compile(rf"(?r){_MARK}*")
_POWER, _FRACTION = regex.compile("⁻?[⁰¹²³⁴-⁹]+"), regex.compile(r"(?<=\d)(?=[¼-¾⅐-⅞])")
_SIGNS = str.maketrans("−٫٪", "-.%")


def fold(text: str) -> str:
    """One form for each character, with every number's value kept: NFKC alone makes 102 of 10².

    Examples:
        >>> fold("８５％"), fold("−10²")
        ('85%', '-10^2')
    """
    text = _FRACTION.sub(" ", _POWER.sub(r"^\g<0>", text))
    return unicodedata.normalize("NFKC", text).translate(_SIGNS)


def normalise(text: str) -> str:
    """An answer without differences of case, width, spacing or surrounding punctuation.

    Examples:
        >>> normalise('“ＳＴＲＡßE”. '), normalise("-5."), normalise("東京。")
        ('strasse', '-5', '東京')
    """
    text = " ".join(fold(text).casefold().split())
    return text[_OPENING.match(text).end() : _CLOSING.match(text).start()] or text


def words(text: str) -> list[str]:
    """The normalised words of a text.

    Examples:
        >>> words("Déjà vu: -3.5°, 東京")
        ['déjà', 'vu', '-3.5', '°', '東', '京']
    """
    return _WORD.findall(normalise(text)) or normalise(text).split()


def names(text: str, answer: str) -> bool:
    """Whether the words of one of the two occur in the other, in order and unbroken."""
    short, long = sorted((f" {' '.join(words(each))} " for each in (text, answer)), key=len)
    return short in long


def naming(guesses: Sequence[str], answer: str) -> set[str]:
    """The guesses of one list that are the answer or, if none is, those that name it."""
    same = {guess for guess in guesses if normalise(guess) == normalise(answer)}
    return same or {guess for guess in guesses if names(guess, answer)}


def rouge_l(first: Sequence[str], second: Sequence[str]) -> float:
    """The F1 of the longest common subsequence of two lists of words; 1 if both are empty."""
    return Indel.normalized_similarity(first, second)


def jaccard(first: Sequence[str], second: Sequence[str]) -> float:
    """The share of two lists' words that both have; 1 if both are empty."""
    union = {*first, *second}
    return len(set(first) & set(second)) / len(union) if union else 1.0


def sentences(text: str) -> list[tuple[int, int]]:
    """The character span of each sentence, without the white space around it.

    Examples:
        >>> sentences("Dr. Li came. 好。はい。")
        [(0, 12), (13, 15), (15, 18)]
    """
    spans = []
    for found in sentencex.get_sentence_boundaries("en", text):
        start, end = found["start_index"], found["end_index"]
        if sentence := text[start:end].strip():
            start = text.index(sentence, start)
            spans.append((start, start + len(sentence)))
    return spans
