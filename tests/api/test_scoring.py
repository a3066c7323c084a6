from functools import partial

import numpy as np
import pytest
from flax import nnx

import bayes_uq as bq
from bayes_uq.scoring.table import DEFAULTS

NLI = "tests/data/checkpoints/deberta-v3"
QUESTIONS = ["Who?", "Where is it?", "When?"]
score = partial(bq.score, nli=NLI, max_new_tokens=3, system="")


@pytest.fixture(scope="module")
def plain(lm):
    return score(lm, QUESTIONS)


def test_a_posterior_adds_its_scores_and_leaves_the_rest(lm, plain):
    for before, after in zip(plain, score(lm, QUESTIONS, posterior="dropout"), strict=True):
        scores = after.pop("scores")
        assert list(scores) == list(DEFAULTS) and None not in scores.values()
        assert after | {"scores": {k: scores[k] for k in before["scores"]}} == before
        assert (
            0
            < scores["epistemic"]
            == pytest.approx(scores["total"] - scores["aleatoric"], abs=1e-5)
        )


def test_identical_members_have_exactly_no_epistemic_uncertainty(lm):
    for record in score(bq.wrap(lm, bq.mc_dropout(0.0)), QUESTIONS):
        scores = record["scores"]
        assert scores["epistemic"] == scores["semantic_epistemic"] == 0
        assert scores["total"] == pytest.approx(3 * scores["mean_token_entropy"], abs=1e-4)


def test_samples_follow_the_seed_and_the_row_but_not_its_place(lm, plain):
    assert [r["samples"] for r in score(lm, QUESTIONS[::-1])] == [r["samples"] for r in plain[::-1]]
    assert score(lm, QUESTIONS[0], seed=1)[0]["samples"] != plain[0]["samples"]


@pytest.mark.parametrize("option", [{"top_k": 1}, {"top_p": 1e-6}, {"temperature": 1e-4}])
def test_each_sampling_option_at_its_extreme_gives_the_greedy_answer(lm, option):
    [record] = score(lm, "Who?", scores="discrete_semantic_entropy", **option)
    assert record["samples"] == [record["answer"]] * 10
    assert record["scores"] == {"discrete_semantic_entropy": 0}


def test_a_bad_row_costs_only_itself(lm, plain):
    empty, first, long, second = score(lm, [" ", QUESTIONS[0], "word " * 400, QUESTIONS[1]])
    assert (empty["answer"], empty["errors"]["answer"]) == (None, "The question is empty.")
    assert "context holds 256" in long["errors"]["answer"]
    assert set(long["scores"].values()) == {None}
    assert [first["samples"], second["samples"]] == [record["samples"] for record in plain[:2]]


def test_an_answer_that_the_limit_cut_off_is_marked(plain):
    assert plain[0]["truncated"] is True


def test_given_text_is_scored_and_kept(lm):
    row = {"question": "Who?", "answer": "the", "samples": ["a", "a", "the"], "note": 1}
    [record], [(answer, samples)] = score(lm, row), bq.generate(lm, row, system="")
    assert record == row | {name: record[name] for name in ("scores", "score_details")}
    assert answer.ids == samples[2].ids == (*lm.tokenizer.encode_plain("the"), lm.end_ids[0])
    assert record["scores"]["sequence_nll"] == pytest.approx(-answer.log_probs.sum(), abs=1e-4)


def test_samples_too_long_for_the_models_cost_only_their_scores(lm):
    [record] = score(lm, {"question": "Who?", "samples": ["a", "word " * 600]})
    assert record["scores"]["sequence_nll"] > 0
    assert "do not fit the NLI model" in record["errors"]["degree"]
    assert "context holds" in record["errors"]["predictive_entropy"]


def test_only_the_work_that_the_scores_need_is_done(lm):
    [record] = score(lm, "Who?", scores=["perplexity"], nli="no/such-model")
    assert record["samples"] == [] and list(record["scores"]) == ["perplexity"]
    [again] = score(lm, record)
    assert len(again["samples"]) == 10 and "errors" not in again


def test_changed_weights_are_noticed(lm):
    model = nnx.clone(lm)
    bq.generate(model, "Who?", max_new_tokens=1)
    model.output.norm.scale[...] *= 0
    [(answer, _)] = bq.generate(model, "Who?", max_new_tokens=1)
    assert answer.log_probs[0, 0] == pytest.approx(-np.log(lm.config.vocab_size), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scores": ["semantic_entropi"]}, "Did you mean 'semantic_entropy'"),
        ({"scores": ["epistemic"]}, "needs a posterior"),
        ({"members": 4}, "needs a posterior"),
        ({"num_beams": 4}, "no option 'num_beams'"),
        ({"temperature": 1e-40}, "from 1e-6"),
        ({"top_p": None}, "top_p must be"),
        ({"scores": ""}, "at least one"),
        ({"samples": 10**6}, "from 0 to 1000"),
        ({"stop": [""]}, "not empty"),
    ],
)
def test_bad_options_are_refused(lm, options, message):
    with pytest.raises(bq.InputError, match=message):
        score(lm, QUESTIONS, **options)
