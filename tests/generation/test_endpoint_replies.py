"""The shapes that servers give a choice."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayes_uq.generation.endpoint_replies import MALFORMED, Choice, as_completion, read_choice
from bayes_uq.generation.remote import QueryError
from tests.stand_in import entry


def chat(content, tokens=(), finish="stop", **message):
    listed = [entry(token, -1.0 - place, [(token, -1.0)]) for place, token in enumerate(tokens)]
    return {
        "message": {"role": "assistant", "content": content, **message},
        "logprobs": {"content": listed} if tokens else None,
        "finish_reason": finish,
    }


def read(choice, stop=(), sample=False):
    kept = Choice(*json.loads(json.dumps(read_choice(choice))))
    return as_completion(kept, stop, sample=sample)


THOUGHT = ["<think>", "Au", ".", "</think>", "\n\n"]


@pytest.mark.parametrize(
    ("choice", "stop", "text", "pieces", "first"),
    [
        (chat(" Au", [" A", "u"]), (), "Au", (" A", "u"), -1),
        (chat("Au", ["Au", "<|im_end|>"]), (), "Au", ("Au", ""), -1),
        (chat("<b>", ["<b>"]), (), "<b>", ("<b>",), -1),
        (chat("金", [b"\xe9\x87", b"\x91"]), (), "金", ("", "金"), -1),
        (chat("Au. It is", ["Au", ".", " It", " is"]), ["."], "Au", ("Au", "."), -1),
        (chat("".join(THOUGHT) + "Au", [*THOUGHT, "Au"]), ["."], "Au", ("Au",), -6),
        (chat("".join(THOUGHT[1:]) + "Au", [*THOUGHT[1:], "Au"]), (), "Au", ("Au",), -5),
        (chat("Au", [*THOUGHT, "Au", ""], reasoning_content="Au."), (), "Au", ("Au", ""), -6),
        (chat("Au", [*THOUGHT, "Au"], reasoning="Au."), (), "Au", ("Au",), -6),
        (chat("Au", ["Au"], reasoning="Gold."), (), "Au", ("Au",), -1),
        (chat("", [""]), (), "", ("",), -1),
    ],
)
def test_an_answer_has_its_own_tokens(choice, stop, text, pieces, first):
    answer = read(choice, stop)
    assert (answer.text, answer.pieces, answer.truncated) == (text, pieces, False)
    assert answer.log_probs.tolist() == [[first - place for place in range(len(pieces))]]
    assert len(answer.alternatives) == len(pieces)


def test_the_completions_protocol_lists_tokens_in_columns():
    tokens = ["bytes:\\xe9\\x87", "bytes:\\x91"]
    listed = {
        "tokens": tokens,
        "token_logprobs": [-1, -2],
        "top_logprobs": [{"a": -3, "b": -1}, None],
    }
    answer = read({"text": "金", "logprobs": listed, "finish_reason": "stop"})
    assert (answer.pieces, answer.log_probs.tolist()) == (("", "金"), [[-1, -2]])
    assert answer.alternatives == ((("b", -1), ("a", -3)), ())


@pytest.mark.parametrize(
    "listed",
    [
        None,
        {"content": None},
        {"content": []},
        {"content": [{"token": "金"}]},
        {"content": [entry("金", None)]},
        {"content": [entry("金", -9999.0)]},
        {"content": [entry("金", float("nan"))]},
        {"content": [entry("金", -0.1, [(b"\x91", -0.1)])]},  # the first two bytes are not listed
    ],
    ids=str,
)
def test_log_probabilities_that_are_not_all_known_are_left_out(listed):
    answer = read(chat("金") | {"logprobs": listed})
    assert (answer.text, answer.log_probs, answer.pieces) == ("金", None, None)


def test_a_cut_off_answer_is_marked_unless_a_stop_string_came_first():
    assert read(chat("It is. Or", finish="length")).truncated
    assert not read(chat("It is. Or", finish="length"), ["."]).truncated


def test_content_may_be_a_list_of_parts():
    parts = [{"type": "thinking", "thinking": "Gold."}, {"type": "text", "text": "Au"}]
    assert read(chat(parts)).text == "Au"


@pytest.mark.parametrize(
    ("choice", "message", "as_sample"),
    [
        (
            chat(None, refusal="I can't\x1b help."),
            "The model refused: I can't help.",
            "I can't\x1b help.",
        ),
        (chat(None), "no content", ""),
        (chat("Par", finish="content_filter"), "content filter", None),
        (chat(None, finish="length", reasoning_content="Hm"), "Raise max_new_tokens", None),
        (chat("<think>Hm", finish="length"), "Raise max_new_tokens", None),
        (chat("", finish="length"), "Raise max_new_tokens", None),
    ],
)
def test_a_reply_without_an_answer_says_why(choice, message, as_sample):
    with pytest.raises(QueryError, match=message):
        read(choice)
    if as_sample is None:
        with pytest.raises(QueryError, match=message):
            read(choice, sample=True)
    else:
        assert read(choice, sample=True).text == as_sample


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.text(max_size=4)
    | st.sampled_from([-1, 300, 10**400]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)
SOUND = [
    chat("".join(THOUGHT) + "Au.", [*THOUGHT, "Au", "."], refusal=None),
    chat([{"type": "text", "text": "金"}], [b"\xe9\x87", b"\x91"]),
    {
        "text": "Au",
        "logprobs": {"tokens": ["Au"], "token_logprobs": [-1], "top_logprobs": [{"A": -2}]},
    },
]


def mutated(value, data):
    """The value with any one part of it replaced."""
    if not (isinstance(value, dict | list) and value) or data.draw(st.integers(0, 9)) == 9:
        return data.draw(JSON)
    value = value.copy()
    place = data.draw(
        st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))
    )
    value[place] = mutated(value[place], data)
    return value


@settings(max_examples=600, derandomize=True, deadline=None)
@given(st.sampled_from(SOUND), st.data())
def test_any_choice_is_refused_or_gives_text_and_true_log_probabilities(sound, data):
    try:
        kept = Choice(*json.loads(json.dumps(read_choice(mutated(sound, data)))))
    except MALFORMED:
        return
    with suppress(QueryError):
        found = as_completion(kept, ["."], sample=data.draw(st.booleans()))
        found.text.encode()
        if found.log_probs is not None:
            assert found.log_probs.shape == (1, len(found.pieces))
            assert (np.isfinite(found.log_probs) & (found.log_probs <= 0)).all()
