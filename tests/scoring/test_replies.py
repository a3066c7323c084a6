"""Replies in the forms that chat models use, and their right parse."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayes_uq.scoring import replies
from bayes_uq.scoring.text import jaccard, names, normalise, rouge_l, sentences, words

# fmt: off
EITHER_SCALE = {
    "85%": 0.85, "0.85": 0.85, "85": 0.85, "Probability: 85.0%": 0.85, "Confidence: 8/10": 0.8,
    "I'd say 4 out of 5.": 0.8, "**Probability:** 0,85": 0.85, "Probability: .9.": 0.9,
    "0.5%": 0.005, "Confidence: 0": 0.0, "About 70-80%": 0.75, "0.8": 0.8, "1.0": 1.0,
    "85.5": 0.855, "<think>Maybe 60%.</think> Confidence: 90%": 0.9, "Confidence: 150%": None,
    "I'm fairly sure.": None, "I'm sorry, I can't provide a confidence level.": None, "": None,
    "Probability: <a number from 0.0 to 1.0>": None, "<think>Confidence: 60%": None,
    "Confidence: 20%\nOn reflection, my confidence is about 70 percent": 0.7, "８５％": 0.85,
    "Confidence:\n٨٥٪": 0.85, "Confidence: high (90%)": 0.9, "Confidence: -0.5": None,
    "Confidence: 1e-3": None, "Confidence: 1,000": None, "It was in 1969.": None, "5/0": None,
    "Either 20% or 60%.": None, "A percentage from 0% to 100%": None, "On 4/5/2020.": None,
    "Answer: 71% of the surface": None, "```json\n{\"confidence_score\": \"0.7\"}\n```": 0.7,
    "0/0": None, "Confidence: 90% (the probability of error is low)": 0.9, "Confidence: <5%": None,
    "The probability of 1969 being right is 80%.": 0.8, "I'm not 100% sure.": None,
    "I cannot be 100% certain, but about 80%.": 0.8, "Confidence: less than 50%": None,
    "There is a 10% chance that I am wrong.": None, "Confidence: 1 in 10": None,
    "Confidence: 9 on a scale of 1 to 10": 0.9, "Confidence: ٠٫٨٥": 0.85,
    "Confidence: 0.9 on a scale from 0 to 1": 0.9, "<confidence>90%</confidence>": 0.9,
}
GUESSES = {
    "Answer and Confidence (0-100): 1969, 90%": ("1969", 0.9),
    "Answer: 71% of the surface. Confidence: 95%": ("71% of the surface", 0.95),
    '{"answer": "Paris", "confidence": 0.92}': ("Paris", 0.92),
    "Guess: Apollo 11 Probability:": ("Apollo 11", None),
    "Guess: 71% Probability:": ("71%", None),
    "**Answer:** C#\n**Confidence:** 80%": ("C#", 0.8),
    "Charles Darwin\n\nConfidence: 100%": ("Charles Darwin", 1.0),
    "It may be Lyon.\nOr Nice.\nConfidence: 50%": (None, 0.5),
    "Answer: the probability of rain\nConfidence: 80%": ("the probability of rain", 0.8),
}
WORDS = [
    ("phrase", "Probably not", 0.25), ("phrase", "Highly unlikely.", 0.05),
    ("phrase", "I'm fairly sure.", None), ("phrase", "It is not very likely.", None),
    ("phrase", "Likely, or unlikely", None), ("phrase", "Probability: LIKELY", 0.7),
    ("verdict", "B) Incorrect", 0), ("verdict", "The proposed answer is not correct.", 0),
    ("verdict", "(C) I am not sure", 0.5), ("verdict", "A) Incorrect", None), ("verdict", "A", 1),
    ("verdict", "A good try.", None), ("verdict", "I don't think it is correct.", None),
    ("phrase", "Probably wrong", None), ("phrase", "Likely not", None),
    ("verdict", "The correct answer is Canberra.", None), ("verdict", "B\n\nIt is Canberra.", 0),
    ("verdict", "B. The correct answer is Canberra", 0), ("verdict", "It is a correct answer", 1),
    ("yes_no", "**Yes**, the context supports it.", 1), ("yes_no", "Not enough information.", None),
    ("yes_no", "No. The answer says yes, but the reference does not.", 0),
    ("yes_no", "No idea.", None), ("yes_no", "True or false?", None), ("yes_no", "Yes/No", None),
    ("yes_no", "(B) False", 0), ("yes_no", "The proposed answer is true.", 1), ("yes_no", "", None),
]
# fmt: on


@pytest.mark.parametrize("percent", [True, False])
def test_confidences(percent):
    found = {reply: replies.read_confidence(reply, percent=percent) for reply in EITHER_SCALE}
    assert found == pytest.approx(EITHER_SCALE)


def test_a_small_whole_number_follows_the_scale_that_was_asked_for():
    asked = [("1", False), ("1", True), ("Confidence: 8", False), ("Confidence: 8", True)]
    found = [replies.read_confidence(reply, percent=percent) for reply, percent in asked]
    assert found == [1.0, 0.01, None, 0.08]


def test_guesses_steps_and_lists():
    assert {reply: replies.read_guess(reply) for reply in GUESSES} == GUESSES
    top = replies.read_guesses("G1: Sydney P1: 0.6 G2: Canberra P2: 0.55")
    assert top == [("Sydney", 0.6), ("Canberra", 0.55)]
    steps = "Step 1: 5% is small. Confidence: 90%\nStep 2: So 7%.\nAnswer: 7\nConfidence: 10%"
    assert replies.read_steps(steps) == [0.9, None]
    assert replies.read_items("Here they are:\n\n1. Who?\n- 2 + 2?\n* Why?") == [
        "Who?",
        "2 + 2?",
        "Why?",
    ]


def test_mathematics_is_not_taken_for_markup():
    items = ["What is 3 * 4?", "Is x < 5 and y > 3?", "Is x<5 and y>3?", "2*(3+1) or 2**3?"]
    assert replies.read_items("\n".join(f"* **{item}**" for item in items)) == items
    assert replies.read_items("What is 10²?") == ["What is 10^2?"]
    assert len({normalise(text) for text in ["2³", "23", "1½", "11⁄2"]}) == 4
    assert names("−5", "-5") and not names("−5", "5")


@pytest.mark.parametrize(("kind", "reply", "value"), WORDS)
def test_words(kind, reply, value):
    assert getattr(replies, f"read_{kind}")(reply) == value


FRAGMENTS = [
    *"0159.,%/-:\n <>*(",
    "Confidence: ",
    "Answer: ",
    "P1:",
    " out of ",
    "Step 1:",
    "²",
    "٨",
]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3)).map("".join))
def test_any_reply_gives_a_probability_or_nothing_and_sentences_lose_no_text(reply):
    readers = [replies.read_confidence, replies.read_phrase, replies.read_yes_no]
    values = [read(reply) for read in [*readers, replies.read_verdict]] + replies.read_steps(reply)
    values += [guess.confidence for guess in replies.read_guesses(reply)]
    assert all(value is None or 0 <= value <= 1 for value in values)
    assert all(item and "\n" not in item for item in replies.read_items(reply))
    assert "".join("".join(reply[a:b] for a, b in sentences(reply)).split()) == "".join(
        reply.split()
    )


def test_text_in_any_script():
    assert normalise("МОСКВА.") == normalise("«москва»") != normalise("Киев")
    assert (
        len({normalise(text) for text in ["5", "-5", ".5", "5%", "C", "C#", "C++", "?", ""]}) == 9
    )
    assert words("हिन्दी भाषा") == ["हिन्दी", "भाषा"]
    assert rouge_l(words("東京都"), words("京都府")) == pytest.approx(2 / 3)
    assert jaccard(words("مدينة القاهرة"), words("القاهرة")) == 0.5
    assert names("The answer is Paris.", "paris") and not names("Parish", "Paris")
    assert not names("3.5", "5") and not names("", "Paris")
    assert [b - a for a, b in sentences("यह एक है। 😀 वह दो है।")] == [9, 11]
