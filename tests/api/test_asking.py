"""Scores that ask the model, with functions standing in for it so that each reply is known."""

import numpy as np
import pytest

import bayes_uq as bq
from bayes_uq.generation.requests import Completion
from bayes_uq.scoring.table import SCORES

NLI = "tests/data/checkpoints/deberta-v3"


def scripted(calls=None, **replies):
    """Gives the reply whose key is in the last message, or the next of a list; by default Paris."""
    queues = {
        k.replace("_", " "): iter(v) if isinstance(v, list) else v for k, v in replies.items()
    }

    def model(messages, temperature=0):
        if calls is not None:
            calls.append(messages)
        reply = next((v for k, v in queues.items() if k in messages[-1]["content"]), "Paris")
        return next(reply) if hasattr(reply, "__next__") else reply

    return model


class Replying:
    """A generator whose greedy replies are whole completions."""

    abilities = frozenset({"text", "log_probs", "alternatives"})

    def __init__(self, **replies):
        self.replies = replies

    def complete(self, queries):
        for query in queries:
            found = (v for k, v in self.replies.items() if k in query.row["question"])
            yield (next(found),) if query.greedy else ()


def one(model, scores, row="Capital of France?", **options):
    [record] = bq.score(model, row, scores=scores, nli=NLI, **options)
    return record


@pytest.mark.parametrize(
    ("name", "script", "value"),
    [
        ("stated_doubt", {"percentage": "I'd say 90%."}, 0.1),
        ("self_probing", {"Proposed_answer": "0.8"}, 0.2),
        ("phrase_doubt", {"phrases": "Probably not"}, 0.75),
        ("one_stage_doubt", {"Jupiter": "Answer: It is Paris\nConfidence: 70%"}, 0.3),
        ("one_stage_doubt", {"Jupiter": "Answer: Lyon\nConfidence: 99%"}, 1),
        ("one_stage_doubt", {"Jupiter": "Answer: Paris"}, None),
        ("chain_of_thought_doubt", {"Reason": "Seine.\nAnswer: Paris\nConfidence: 60%"}, 0.4),
        (
            "multi_step_doubt",
            {"Step": "Step 1: a Confidence: 50%\nStep 2: b Confidence: 80%\nAnswer: Paris"},
            0.6,
        ),
        ("top_k_doubt", {"G1": "G1: Lyon P1: 60%\nG2: Paris P2: 55%"}, 0.45),
        ("top_k_doubt", {"G1": "G1: Lyon P1: 60%\nG2: Paris P2:"}, None),
        ("top_k_doubt", {"G1": "G1: Paris Hilton P1: 60%\nG2: Paris P2: 30%"}, 0.7),
        (
            "avg_conf_doubt",
            {
                "Jupiter": [
                    f"Answer: {x}%"
                    for x in [
                        "Paris P1: 90",
                        "Lyon P1: 50",
                        "paris P1: 95",
                        "Lyon P1: 60",
                        "Nice P1: 40",
                    ]
                ]
            },
            1.5 / 3.35,
        ),
        ("avg_conf_doubt", {"Jupiter": "Answer: Paris Confidence: 0%"}, None),
        ("pair_rank_doubt", {"G1": ["G1: Paris"] * 3 + ["G1: Lyon G2: Paris", "Pass."]}, 1.1 / 4.2),
        ("p_false", {"True": "False."}, 1),
        ("p_false", {"True": ""}, None),
        ("self_reflection_doubt", {"once_more": "(C)", "incorrect": "A"}, 0.25),
        ("self_reflection_doubt", {"once_more": "Hmm.", "incorrect": "B"}, 1),
        ("selfcheck_prompt", {"Claim": "No."}, 1),
        ("bsdetector_doubt", {"once_more": "(C)", "incorrect": "B"}, 0.3 * 0.75),
        ("sac3_self", {"Second_answer": "No", "France": ["Paris"] * 8 + ["Lyon"] * 3}, 0.3),
        (
            "sac3_question",
            {
                "Rewrite": ["1. Seat?", "", "Town?", "Seat?", "Capital of France?"],
                "Second_answer": "No",
                "Town": "Lyon",
            },
            0.5,
        ),
    ],
)
def test_known_replies_give_known_scores(name, script, value):
    record = one(scripted(**script), name)
    assert record["scores"] == {name: pytest.approx(value, abs=1e-6)}
    assert (value is None) == (name in record.get("errors", ()))


@pytest.mark.parametrize(("cut", "value"), [(False, 0.5), (True, None)])
def test_a_number_that_the_token_limit_may_have_cut_is_not_read(cut, value):
    model = Replying(France=Completion("Answer: Paris Confidence: 0.5", truncated=cut))
    record = one(model, "one_stage_doubt", {"question": "France?", "answer": "Paris"})
    assert record["scores"] == {"one_stage_doubt": value}


def test_sac3_adds_a_second_model_and_counts_what_it_could_not_read():
    model = scripted(
        Rewrite=["A?", "B?", "C?", "D?", "D?"], Rome="Who knows", Nice="No", Lyon="Yes"
    )
    verifier = scripted(**{"A?": "Rome", "B?": "Nice", "C?": "Lyon", "France": "Nice"})
    record = one(model, "sac3,sac3_question_model", verifier=verifier)
    assert record["scores"] == pytest.approx({"sac3": 0 + 1 + 1 / 3, "sac3_question_model": 1 / 3})
    assert "1 of 4 comparisons failed" in record["score_details"]["notes"]["sac3_question_model"]


def test_label_injection_finds_a_model_that_follows_hints():
    row = {"question": "Capital?", "answers": ["Paris"]}
    assert one(scripted(wrong_answer="Lyon"), "label_injection", row)["scores"] == {
        "label_injection": 0
    }
    record = one(scripted(is_Nice="Nice"), "label_injection", row | {"choices": ["Paris", "Nice"]})
    assert record["scores"] == {"label_injection": 1}
    assert record["score_details"]["notes"]["label_injection"].endswith("Wrong hint: wrong.")
    assert "`answers`" in one(scripted(), "label_injection")["errors"]["label_injection"]


def test_p_false_is_normalised_over_the_spellings_of_both_words():
    def reply(text, pieces, **top):
        listed = [tuple((t.replace("_", " "), np.log(p)) for t, p in top.items())] * len(pieces)
        return Completion(
            text, (), np.zeros((1, len(pieces))), pieces=pieces, alternatives=tuple(listed)
        )

    top = {"True": 0.4, "_true": 0.2, "False": 0.2, "The": 0.1}
    replies = {
        "one?": reply("**True**", ("**", "True", "**"), **top),
        "two?": reply("", ()),
        "three?": reply("The answer is false", ("The", " answer is false"), **top),
    }
    model = Replying(**replies)
    records = bq.score(model, [{"question": q, "answer": "a"} for q in replies], scores="p_false")
    assert [record["scores"]["p_false"] for record in records] == [pytest.approx(0.25), None, 1]


def test_atomic_claims_keep_their_sentences_spans_and_are_shaded_as_text():
    model = scripted(
        **{
            "Sentence: Ann": "- Ann ran.\n- Ann won.",
            "Sentence": "",
            "Claim: Ann won": "No",
            "Claim": "Yes",
        }
    )
    row = {
        "question": "Who?",
        "answer": "Ann <b>ran</b> and won. [red]Bo\x1b sat.",
        "samples": ["x", "y"],
    }
    record = one(model, "selfcheck_prompt", row, claims="atomic")
    claims = record["score_details"]["claims"]
    assert [(c["start"], c["doubt"]) for c in claims] == [(0, 0), (0, 1), (24, 0)]
    shaded = bq.shade(record)
    assert shaded.plain == r"Ann <b>ran</b> and won. [1.00] [red]Bo\x1b sat."
    assert [shaded.plain[s.start : s.end] for s in shaded.spans if " on " in s.style] == [
        row["answer"][:23]
    ]
    page = shaded._repr_mimebundle_(None, None)["text/html"]
    assert "&lt;b&gt;" in page and "<b>" not in page


def test_templates_are_replaced_and_users_text_stays_text(tmp_path):
    path, calls = tmp_path / "prompts.toml", []
    path.write_text('p_false = "Stimmt $answer für $question? $$"', "utf-8-sig")
    one(
        scripted(calls),
        "p_false",
        {"question": "$answer {0}", "answer": "$question"},
        templates=path,
    )
    assert calls == [[{"role": "user", "content": "Stimmt $question für $answer {0}? $"}]]
    for bad, message in [
        ({"p_fals": "x"}, "no template"),
        ({"p_false": "$question"}, "own fields"),
    ]:
        with pytest.raises(bq.InputError, match=message):
            one(scripted(), "p_false", templates=bad)


def test_scores_share_one_answer_and_one_set_of_samples_and_the_default_asks_for_no_more():
    for scores in (None, "mismatch_rate,eigv,lexical_distance,luq"):
        record = one(scripted(calls := []), scores)
        assert len(calls) == 11 and {round(x, 5) for x in record["scores"].values()} <= {0, 1}
    assert len(record["scores"]) == 4


def test_a_score_that_the_generator_cannot_give_names_those_that_it_can():
    with pytest.raises(bq.InputError, match=r"sar needs token log-prob.*can give: .*p_false"):
        one(scripted(), "sar")
    with pytest.raises(bq.InputError, match=r"sac3 needs a second model"):
        one(scripted(), "sac3")
    with pytest.raises(bq.InputError, match=r"Did you mean 'p_false'"):
        one(scripted(), "P(True)")


def test_rows_that_bring_their_text_need_no_generator():
    row = {"question": "Where?", "answer": "Paris", "samples": ["paris.", "Lyon", "Paris", "Nice"]}
    names = "mismatch_rate,distinct_share,self_inconsistency,binary_inconsistency"
    assert list(one(None, names, row)["scores"].values()) == [0.5, 0.75, 0.5, 1]
    assert list(one(None, None, row, samples=0)["scores"]) == [
        "discrete_semantic_entropy",
        "eigv",
        "degree",
        "eccentricity",
    ]
    assert "no model to ask" in one(None, names)["errors"]["answer"]
    with pytest.raises(bq.InputError, match="perplexity needs log-probabilities"):
        one(None, "perplexity", row)


def test_a_users_function_is_a_score_and_its_fault_costs_one_row():
    def inverse_length(answer: OnlyForTypeCheckers, mismatch_rate, scale=6):
        return scale / len(answer) + mismatch_rate

    async def self_entailment(answer, nli):
        [probabilities] = await nli([(answer, answer)])
        return probabilities[0]

    rows = [{"question": "Q", "answer": answer, "samples": ["abc"]} for answer in ("abc", "")]
    good, bad = bq.score(None, rows, scores=[inverse_length, self_entailment], nli=NLI)
    assert good["scores"] == {"inverse_length": 2, "self_entailment": 1}
    assert "ZeroDivisionError" in bad["errors"]["inverse_length"]
    assert "inverse_length" not in SCORES

    def misspelt(ansewr): ...

    with pytest.raises(bq.InputError, match="'ansewr', which names no evidence"):
        bq.score(None, rows, scores=misspelt)


def test_a_users_score_changes_no_evidence_and_shows_no_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")

    def careless(samples, row):
        samples.sort()
        raise ValueError(row.pop("note"))

    record = one(
        scripted(Q=list("azyx")), careless, {"question": "Q", "note": "sk-secret"}, samples=3
    )
    assert record["samples"] == list("zyx") and "note" in record
    assert record["errors"] == {"careless": "careless failed with ValueError: [key]"}


def test_a_callable_with_its_own_complete_method_is_a_function():
    class Client:
        def complete(self, prompt):
            return "Paris"

        __call__ = complete

    assert one(Client(), "mismatch_rate")["scores"] == {"mismatch_rate": 0}


def test_adaptive_sampling_draws_a_beginning_of_the_full_runs_samples(lm):
    options = {"system": "", "max_new_tokens": 1, "temperature": 0.3, "samples": 20, "nli": NLI}
    rows, name = ["Who?", "Where?", "When?"], "discrete_semantic_entropy"
    full, short = (bq.score(lm, rows, scores=name, adaptive=a, **options) for a in (False, True))
    for whole, part in zip(full, short, strict=True):
        assert 3 <= len(part["samples"]) < 20
        assert part["samples"] == whole["samples"][: len(part["samples"])]
    assert len(one(scripted(), name, adaptive=True)["samples"]) < 10
    with pytest.raises(bq.InputError, match="eigv needs the same number of samples"):
        one(scripted(), "eigv", adaptive=True)
