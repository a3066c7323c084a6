import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import bayes_uq as bq
from bayes_uq.api.packing import deal
from bayes_uq.api.recipes import FOR_CLASSIFIERS, METHODS, Training
from bayes_uq.posteriors.batches import AtTargets
from bayes_uq.records.examples import read_examples

BERT = "tests/data/checkpoints/bert"
FACTS = [
    {"question": "Who?", "answers": ["me", "never learned"]},
    {"question": "Who? Me?", "answers": ["yes, you"]},
    {"question": "Who?", "answers": ["me"]},
    {"prompt": "The end", "answers": ["is near"]},
    {"messages": [{"role": "user", "content": "Why?"}], "answers": ["no"]},
]
QUIZ = [
    {"question": "Who?", "choices": ["me", "me too", "you"], "label": 2},
    {"question": "Where is it?", "choices": ["here", "there"], "answers": "here"},
]
TEXTS = [
    {"text": text, "label": n % 2} for n, text in enumerate(["the a", "to", "the", "to to to"])
]
SMALL = {"rank": 2, "layers": 1}


def first_figures(model, rows, **options):
    """The loss before any update, since the rate starts from zero."""
    reports = []
    options |= {"method": "lora", "steps": 2, "learning_rate": 1e-12, "report": reports.append}
    return bq.fine_tune(model, rows, validation=rows, **SMALL, **options), reports[0]


def test_the_loss_is_the_engines_for_the_first_answer_and_its_end(lm):
    posterior, figures = first_figures(lm, FACTS, system="Be brief.")
    given = [row | {"answer": row["answers"][0]} for row in FACTS]
    answers = [g.answer for g in bq.generate(lm, given, system="Be brief.")]
    assert all(answer.ids[-1] == lm.end_ids[0] for answer in answers)
    expected = -np.concatenate([answer.log_probs[0] for answer in answers]).mean()
    # Training starts from the frozen layer's kept output, and validation from the ids.
    assert_allclose([figures["loss"], figures["validation_nll"]], expected, rtol=1e-5)
    posed = bq.score(posterior, given, samples=0)
    assert_allclose(
        [r["scores"]["sequence_nll"] for r in posed], [-a.log_probs.sum() for a in answers], 1e-4
    )


def test_choices_are_fitted_and_scored_by_their_tokens_mean_log_probability(lm):
    posterior, figures = first_figures(lm, QUIZ)
    records = bq.score(posterior, [*QUIZ, {"question": "", "choices": ["a", "b"]}])
    nll = 0
    for row, record, right in zip(QUIZ, records, [2, 0], strict=False):
        [(_, choices)] = bq.generate(lm, row | {"samples": row["choices"]}, system="")
        expected = special.softmax([c.log_probs[0, :-1].mean() for c in choices])  # without the end
        assert_allclose(record["probabilities"], expected, atol=1e-5)
        assert_allclose(record["scores"]["total"], stats.entropy(expected), atol=1e-4)
        assert record["answer"] == row["choices"][expected.argmax()]
        assert record["correct"] == (expected.argmax() == right)
        nll -= np.log(expected[right]) / 2
    assert_allclose(figures["loss"], nll, rtol=1e-4)
    assert records[2]["answer"] is None and "empty" in records[2]["errors"]["answer"]
    with pytest.raises(bq.InputError, match="temperature has no use"):
        bq.score(posterior, QUIZ, temperature=2)
    with pytest.raises(bq.InputError, match="at least 2 members"):
        bq.score(posterior, QUIZ, scores=["epistemic"])


@pytest.mark.parametrize("method", [m for m in METHODS if m not in FOR_CLASSIFIERS])
def test_every_recipe_adapts_the_top_layers_alone(lm, method):
    posterior = bq.wrap(
        lm, Training(method=method, **SMALL).build(depth=2, steps=9, kind="answers")
    )
    trained = posterior.method.weights(posterior)
    assert len(trained) >= 14 and all(name.startswith("layers.1.") for name in trained)


def test_a_linearised_posterior_is_saved_and_scored(lm, tmp_path):
    reports, row = [], FACTS[3] | {"answer": "is near"}
    options = {"method": "laplace", "steps": 12, "out": tmp_path / "p", "report": reports.append}
    bq.fine_tune(lm, [row], **options, **SMALL)
    assert reports[-1]["loss"] < reports[0]["loss"]
    posterior = bq.load_fine_tuned(tmp_path / "p", dtype="float32")
    [record] = bq.score(posterior, row, scores=["epistemic"], members=2)
    assert record["scores"]["epistemic"] > 0


@pytest.mark.parametrize(("method", "layers"), [("swag", 1), ("sngp", 0)])
def test_a_classifier_learns_and_scores_padded_as_it_trained_packed(method, layers, tmp_path):
    reports, options = [], {"method": method, "layers": layers, "steps": 40, "dtype": "float32"}
    bq.fine_tune(BERT, TEXTS, out=tmp_path, validation=TEXTS, report=reports.append, **options)
    posterior = bq.load_fine_tuned(tmp_path, dtype="float32")
    *records, long = bq.score(posterior, [*TEXTS, "the " * 600], members=32)
    assert [record["answer"] for record in records] == [0, 1, 0, 1]
    assert all(r["correct"] and r["scores"]["epistemic"] > 0 for r in records)
    assert "at most" in long["errors"]["answer"]
    if method == "swag":  # whose members lie close to the centre
        nll = -np.mean([np.log(r["probabilities"][str(r["label"])]) for r in records])
        assert_allclose(nll, reports[-1]["validation_nll"], rtol=0.1)


@pytest.mark.parametrize(
    ("model", "rows", "options", "message"),
    [
        (None, [], {}, "no rows"),
        (None, [*FACTS, {"question": "Who?"}], {}, "Row 6 has nothing to learn"),
        (None, [{"question": "x " * 300, "answers": "y"}], {}, "Row 1: The prompt takes"),
        (None, FACTS, {"stop": ","}, "Row 2: The answer holds ','"),
        (None, FACTS, {"method": "sngp"}, "for a classifier"),
        (None, FACTS, {"method": "swag", "members": 3}, "when you score"),
        (None, FACTS, {"epochs": 3}, "no option 'epochs'"),
        (None, [QUIZ[0] | {"label": 3}], {}, "from 0 to 2"),
        (None, [QUIZ[0] | {"label": "B"}], {}, "counted from 0"),
        (None, [QUIZ[1] | {"answers": "far"}], {}, "which choice is right"),
        (None, [QUIZ[0], FACTS[0]], {}, "Row 2 has no 'choices'"),
        (None, TEXTS, {}, "an encoder"),
        (BERT, FACTS, {}, "need a decoder"),
        (BERT, TEXTS[:1], {}, "from 2 to"),
        (BERT, TEXTS, {"validation": [{"text": "a", "label": 7}]}, "Row 1: No training row"),
    ],
)
def test_mistakes_are_named(lm, model, rows, options, message):
    with pytest.raises(bq.InputError, match=message):
        bq.fine_tune(model or lm, rows, **SMALL, **options)


def test_a_label_saved_with_a_decimal_point_is_the_same_label():
    texts = [{"text": "a", "label": label} for label in (1.0, "1.0", "1.5")]
    assert [row["label"] for row in read_examples(texts).rows] == [1, "1", "1.5"]
    quiz = [QUIZ[0] | {"label": label} for label in (2.0, "2.00")]
    assert [row["label"] for row in read_examples(quiz).rows] == [2, 2]


def test_rows_hold_every_example_once_with_little_padding():
    random = np.random.default_rng(0)
    sizes = np.ceil(random.lognormal([3, 1], 0.4, (2000, 2))).astype(int)
    rows = deal(sizes, 4)
    assert sorted(example for row in rows for example in row) == list(range(2000))
    loads = np.array([sizes[row].sum(0) for row in rows])
    assert (loads.mean(0) > 0.75 * loads.max(0)).all()


@pytest.mark.parametrize("stream", [False, True])
def test_next_token_computes_logits_only_at_targets(lm, stream, monkeypatch):
    ids = np.random.default_rng(0).integers(50, size=(2, 20))
    targets = np.where([np.arange(20) > 16, np.arange(20) % 12 == 0], ids, -100)
    shapes, reports, run = [], [], AtTargets.__call__

    def note(inputs, model):
        shapes.append((logits := run(inputs, model)).shape[1])
        return logits

    monkeypatch.setattr(AtTargets, "__call__", note)
    posterior = bq.fit(
        bq.wrap(lm, bq.deep_ensemble(1, rank=1, where="layers.1.mlp.down_proj")),
        [(ids, targets)] if stream else (ids, targets),
        likelihood="next_token",
        key=jax.random.key(0),
        steps=1,
        report=reports.append,
    )
    expected = jax.jit(lambda model: bq.next_token()(model, (ids, targets), {}))(lm)
    assert_allclose(reports[0]["loss"], expected, rtol=1e-5)
    assert set(shapes) == {8 if stream else 3} and posterior.likelihood == bq.next_token()
