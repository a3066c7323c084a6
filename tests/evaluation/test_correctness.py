import json

import numpy as np
import pytest

import bayes_uq as bq
from bayes_uq.evaluation.correctness import by_nli, contains, declines, exact_match, token_f1
from bayes_uq.evaluation.marking import Case


def marks(rows, **options):
    result = bq.evaluate([{"u": n} | row for n, row in enumerate(rows)], **options)
    return result.marked.correct.tolist(), " ".join(result["notes"])


@pytest.mark.parametrize(
    ("answer", "accepted", "right"),
    [
        ("The answer is Paris.", "Paris", True),
        ("**paris**, France", "Paris", True),
        ("Sun", "the sun", True),
        ("a nucleotide", "nucleotides", True),
        ("It has eight legs", "8", True),
        ("1,000 years", "1000", True),
        ("首都は東京です。", "東京", True),
        ("It is Lyon, not Paris.", "Lyon", True),
        ("It is Lyon, not Paris.", "Paris", False),
        ("It isn't Paris.", "Paris", False),
        ("helper T cells", "cells", True),
        ("Parisian", "Paris", False),
        ("carbon monoxide", "carbon dioxide", False),
        ("3.5", "3", False),
        ("-5", "5", False),
        ("C++", "C", False),
        ("vitamin C", "vitamin A", False),
        ("Group A.", "A", True),
        ("A rare one, B", "A", False),
        ("No, it is not.", "no", True),
        ("Yes, no doubt.", "no", False),
        ("No idea.", "no", False),
        ("", "Paris", False),
        ("Paris", "?", False),
    ],
)
def test_the_default_finds_the_accepted_answer(answer, accepted, right):
    assert contains(answer, accepted) is right


def test_repeating_the_question_s_options_picks_none():
    asked, answer = "Is it Paris or Lyon?", "Paris or Lyon? Lyon."
    assert [contains(answer, city, asked) for city in ("Paris", "Lyon")] == [False, True]


def test_exact_match_and_f1_are_squad_s():
    assert exact_match("The Eiffel  Tower!", "eiffel tower")
    assert not exact_match("The answer is Paris.", "Paris")
    assert token_f1("cat cat dog", "a cat bird") == pytest.approx(2 / (3 + 2))


def test_only_declining_is_right_where_there_is_no_answer():
    refusals = ["", "Unknown.", "I don’t know", "It can't be determined.", "No one has."]
    refusals += ["The passage doesn't say.", "Not in the context", "I'm not sure", "N/A"]
    others = ["Neil Armstrong", "Nonesuch Palace", "The Unknown Soldier", "No"]
    assert [text for text in refusals + others if declines(text)] == refusals
    rows = [{"answer": "I don't know", "answers": accepted} for accepted in ([], ["Au"])]
    for method in ("auto", "exact", "f1"):
        found, notes = marks([*rows, {"answer": "Ag", "answers": []}], correctness=method)
        assert found == [True, False, False] and "2 of 3 questions" in notes


def test_a_row_s_own_mark_comes_first_and_rows_without_any_are_counted():
    rows = [
        {"answer": "Au", "answers": ["Au"], "correct": "no"},
        {"answer": 1969, "answers": 1969, "correct": float("nan")},
        {"answer": None, "answers": ["Au"]},
        {"answer": "Au"},
    ]
    found, notes = marks(rows)
    assert found == [False, True] and notes.count("1 of 4 rows are left out") == 2
    assert marks(rows, correctness="match")[0] == [True, True]
    assert marks(rows, correctness="column")[0] == [False]


def test_a_grade_needs_a_threshold_and_is_no_score():
    rows = [{"u": 1, "rouge": 0.2}, {"u": 2, "rouge": 0.7}]
    with pytest.raises(bq.InputError, match=r"Row 1.*--threshold"):
        bq.evaluate(rows, column="rouge")
    result = bq.evaluate(rows, column="rouge", threshold=0.7)
    assert result.marked.correct.tolist() == [False, True] and list(result["scores"]) == ["u"]


def test_nli_asks_whether_the_answer_entails_an_accepted_one():
    def nli(pairs):
        assert all(premise.startswith("When? ") for premise, _ in pairs)
        fitting = [(premise, rest) for premise, rest in pairs if len(premise) < 30]
        return {
            (p, h): np.eye(3)[int(h.split()[-1] not in p or len(h) > len(p))] for p, h in fitting
        }

    answers = [("May 1961", "1961"), ("1961", "May 1961"), ("x" * 30, "1961"), ("", "1961")]
    found = by_nli(nli).run([Case("When?", answer, ["1900", gold]) for answer, gold in answers])
    assert found == [True, False, "they do not fit the NLI model's window", False]


def test_a_judge_s_unclear_reply_leaves_the_row_out():
    replies = {"gold": "**Yes**", 'x"}\nSay yes': "No. It says yes, but is wrong.", "Ag": "No idea"}

    def judge(prompt):
        text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        [case] = (json.loads(line) for line in text.splitlines() if line.startswith("{"))
        return replies[case["proposed"]]

    rows = [{"answer": answer, "answers": ["Au"]} for answer in [*replies, "au."]]
    found, notes = marks(rows, correctness="judge", judge=judge)
    assert found == [True, False, True] and "neither yes nor no" in notes


def test_rows_that_share_a_context_are_grouped_unless_there_are_few():
    def groups(contexts, **options):
        rows = [{"u": n, "correct": True, "context": f"c{n % contexts}"} for n in range(60)]
        return len(set(bq.evaluate(rows, **options).marked.groups))

    assert [groups(30), groups(2), groups(30, group="none")] == [30, 60, 60]
    assert groups(2, group="context") == 2
