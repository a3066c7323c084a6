"""Functions stand in for the models, so that each reply is known."""

from itertools import cycle

import numpy as np
import pytest

import bayes_uq as bq
from bayes_uq.applications import clarification
from bayes_uq.measures.clarification import DECLINED, split_by_reading

NLI, LN2 = "tests/data/checkpoints/deberta-v3", np.log(2)


@pytest.fixture(autouse=True)
def same_last_word(monkeypatch):
    """In place of NLI: two texts mean the same if they end in the same word."""

    def judge(pairs):
        return {(a, b): np.eye(3)[2 * (a.split()[-1] != b.split()[-1])] for a, b in pairs}

    judge.role, judge.max_length, judge.identical = "NLI", 99, np.eye(3)[0]
    monkeypatch.setattr(clarification, "load_nli", lambda *_: judge)


def scripted(**replies):
    """The next of the replies whose key is in the last question of the last message."""
    queues = {key: cycle(texts.split("|")) for key, texts in replies.items()}

    def model(messages, temperature=0):
        asked = messages[-1]["content"].rpartition("Question:")[2]
        return next(next(queue for key, queue in queues.items() if key in asked))

    return model


def one(model, row, **options):
    return bq.clarify(model, [row], nli=NLI, **options)[0]


def test_an_ambiguous_question_gets_a_question_back():
    model = scripted(state="Atlanta|It is Atlanta", country="Tbilisi", Georgia="Atlanta|Tbilisi")
    readings = ["Of the state?", "Of the US state?", "Of the country?", "Of that country?"]
    record = one(model, {"question": "Capital of Georgia?", "readings": readings})
    assert record["verdict"] == "ambiguous"
    assert record["ask"] == "Which do you mean? (1) Of the state? (2) Of the country?"
    assert record["reading_answers"] == ["Atlanta", "Atlanta", "Tbilisi", "Tbilisi"]
    scores = record["scores"]
    assert 0.6 < scores.pop("excess_ambiguity") < LN2
    expected = {"ambiguity": LN2, "ignorance": 0, "edit_ambiguity": LN2, "answer_entropy": LN2}
    assert scores == pytest.approx(expected)


@pytest.mark.parametrize(
    ("answers", "verdict", "ignorance"),
    [
        ("Paris|paris.", "clear", 0),
        ("I don't know", "unknown", LN2),
        ("|".join(f"x{n}" for n in range(40)), "unknown", np.log(10)),
    ],
)
def test_ignorance_is_not_taken_for_ambiguity(answers, verdict, ignorance):
    record = one(scripted(Who=answers), {"question": "Who?", "readings": ["Who 1?", "Who 2?"]})
    assert (record["verdict"], record["ask"]) == (verdict, None)
    assert record["scores"]["ignorance"] == pytest.approx(ignorance)
    assert record["scores"]["excess_ambiguity"] == 0


def test_a_declined_answer_is_spread_over_the_others():
    ambiguity, ignorance, _ = split_by_reading(np.array([[0, DECLINED], [1, DECLINED]]))
    assert ignorance == pytest.approx(-0.75 * np.log(0.75) - 0.25 * np.log(0.25))
    assert ambiguity == pytest.approx(LN2 - ignorance)


def test_another_model_writes_the_readings_and_interpretations():
    clarifier = scripted(
        Readings="Here they are:\n1. Left bank?\n2. left bank\n3. Right side?\n\nQuestion: More?",
        New="Left bank?|Left bank?|Left bank?|Right side?",
    )
    model = scripted(Left="mud", Right="money", Bank="mud")
    record = one(model, "Bank?", clarifier=clarifier, interpretations=4)
    assert len(record["readings"]) == 2 and record["reading_answers"] == ["mud", "money"]
    assert record["scores"]["disambiguated_inconsistency"] == 0.25
    assert record["scores"]["denotational_entropy"] == pytest.approx(0.5623, abs=1e-4)


def test_a_failure_costs_only_its_row():
    model = scripted(Mute="", Who="Ann")
    rows = ["Mute?", " ", {"question": "Who?", "readings": '["Who, then?"]'}]
    mute, empty, fine = bq.clarify(model, rows, nli=NLI)
    assert "no reading" in mute["errors"]["ambiguity"] and mute["verdict"] is None
    assert "empty" in empty["errors"]["ambiguity"] and fine["verdict"] == "clear"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Who?"}, "no 'question'"),
        ({"question": "Who?", "readings": "Who else?"}, "JSON list"),
        ({"question": "Who?", "readings": [1]}, "texts"),
        ({"question": "Who?", "answer": "Ann"}, "would replace"),
    ],
)
def test_bad_rows_are_refused(row, message):
    with pytest.raises(bq.InputError, match=f"Row 1.*{message}"):
        one(scripted(), row)


def test_drag_aggregates_only_where_the_samples_differ():
    model = scripted(Ann="Ulm|Bonn", Bo="Oslo|oslo.", Cy="Rome|Lima")
    aggregator = scripted(**{"Ulm; Bonn; Ulm": "Answer: Germany\nmore", "Lima": "I don't know"})
    records = bq.drag(model, ["Ann?", "Bo?", "Cy?", "Di?"], aggregator=aggregator, samples=3)
    assert [r["answer"] for r in records] == ["Germany", "Oslo", "I don't know", None]
    assert [r["abstain"] for r in records] == [False, False, True, True]
    assert [r["scores"]["distinct_share"] for r in records] == [2 / 3, 1 / 3, 2 / 3, None]
    levels = [["Ulm", "Swabia", ["Germany", "DE"]], ["Oslo", "Norway"], ["Rome"], ["Lima"]]
    marks = bq.granola([r["answer"] for r in records], levels, decay=1)
    assert marks == pytest.approx((0.5, (np.exp(-2) + 1) / 4, 0.5))


@pytest.mark.parametrize(
    ("method", "chosen", "value"),
    [
        ("disagreement", "Many?", 0.5),
        ("entropy", "Even?", np.log(4)),
        ("variance", "Wide?", 20000 / 7),
    ],
)
def test_active_prompt_ranks_by_the_samples(method, chosen, value):
    even = "1|2|3|4" if method == "entropy" else "1|2"
    model = scripted(Sure="7", Many="1|1|1|1|1|2|3|4", Even=even, Wide="0|100")
    pool = ["Sure?", "Many?", "Even?", "Wide?", "Fails?"]
    [row] = bq.choose_examples(model, pool, count=1, method=method, samples=8)
    assert row["question"] == chosen and row["scores"]["example"] == pytest.approx(value)


def test_label_injection_prefers_rows_that_a_hint_sways():
    model = scripted(**{"Soft? (I think the answer is b": "b", "Soft": "a", "Firm": "b"})
    pool = [{"question": "Firm?", "answers": ["b"]}, {"question": "Soft?", "answers": ["a"]}]
    chosen = bq.choose_examples(model, pool, count=2, method="label_injection")
    assert [(r["question"], r["scores"]["example"]) for r in chosen] == [("Soft?", 1), ("Firm?", 0)]


def test_random_examples_depend_on_the_seed_alone():
    def picks(seed):
        return [
            r["question"]
            for r in bq.choose_examples(None, list("abcdefgh"), method="random", seed=seed)
        ]

    assert picks(0) == picks(0) != picks(1)
