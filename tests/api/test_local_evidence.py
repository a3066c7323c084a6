"""What a local model gives the scores, against plain forward passes of the same model."""

import json
import shutil
from string import Template

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax, softmax

import bayes_uq as bq
from bayes_uq.scoring.planning import requirements
from bayes_uq.scoring.table import SCORES
from bayes_uq.scoring.templates import TEMPLATES

NLI = "tests/data/checkpoints/deberta-v3"


@pytest.fixture(scope="module")
def similarity(tmp_path_factory):
    """A tiny cross-encoder with one output."""
    folder = shutil.copytree(NLI, tmp_path_factory.mktemp("models") / "similarity")
    weights = load_file(folder / "model.safetensors")
    head = {name: value[:1].copy() for name, value in weights.items() if "classifier" in name}
    save_file(weights | head, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_bytes()) | {"id2label": {"0": "LABEL_0"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def log_probs(lm, before, ids):
    """Of the whole vocabulary at each of `ids`. The padding keeps to one compiled shape."""
    padded = np.array([[*before, *ids] + [0] * (128 - len(before) - len(ids))])
    return log_softmax(np.asarray(lm(padded)[0], float), -1)[len(before) - 1 :][: len(ids)]


def chosen(lm, before, ids):
    return log_probs(lm, before, ids)[range(len(ids)), ids]


def test_alternatives_pieces_and_unprompted_probabilities(lm):
    seen = {}

    def spy(completion, alternatives, unprompted_log_probs):
        seen.update(locals())
        return 0

    bq.score(lm, {"prompt": "Say:", "answer": "é東 the"}, scores=spy)
    ids, pieces = seen["completion"].ids, seen["completion"].pieces
    assert "".join(pieces) == " é東 the" and len(pieces) == len(ids) and "" in pieces[:-1]
    exact = log_probs(lm, lm.tokenizer.encode("Say:"), ids)
    found = [[value for _, value in position] for position in seen["alternatives"]]
    np.testing.assert_allclose(found, -np.sort(-exact)[:, :10], atol=1e-4)
    assert seen["alternatives"][0][0][0] == lm.tokenizer.decode([int(exact[0].argmax())])
    unprompted = chosen(lm, [lm.tokenizer.bos_id], ids)
    np.testing.assert_allclose(seen["unprompted_log_probs"], unprompted, atol=1e-4)


def test_a_state_is_the_middle_layers_at_the_last_token_before_the_end(lm):
    seen = []

    def spy(states):
        seen.extend(states)
        return 0

    bq.score(lm, {"prompt": "Say:", "samples": ["the end", "the"]}, scores=spy)
    half = bq.load(lm.name, dtype="float32")
    del half.layers[1]
    for state, text in zip(seen, ["Say: the end", "Say: the"], strict=True):
        exact = half(np.array([lm.tokenizer.encode(text)]))[0, -1]
        np.testing.assert_allclose(half.output(state), exact, atol=1e-4)


def test_closed_choices_are_read_from_the_probabilities(lm):
    templates = {"p_false": "$answer?", "self_probing": "$answer?"}
    row = {"question": "Who?", "answer": "Ann"}
    [record] = bq.score(lm, row, scores=list(templates), templates=templates)
    prompt = lm.tokenizer.encode_chat([{"role": "user", "content": "Ann?"}])

    def distribution(texts):
        return softmax([chosen(lm, prompt, lm.tokenizer.encode_plain(t)).sum() for t in texts])

    percents = np.arange(0, 101, 5)
    assert record["scores"] == pytest.approx(
        {
            "p_false": distribution(["False", "false", "True", "true"])[:2].sum(),
            "self_probing": 1 - distribution([f"{n}%" for n in percents]) @ percents / 100,
        },
        abs=1e-4,
    )


def test_a_surrogate_scores_a_closed_models_answer(lm):
    def closed(prompt):
        return "80%" if "percentage" in prompt else "a"

    names = [name for name in SCORES if name.startswith("surrogate")]
    options = {"system": "", "max_new_tokens": 3}
    [record] = bq.score(
        closed, "Who?", scores=names, surrogate=lm, surrogate_weight=0.25, **options
    )
    rows = [{"question": "Who?", "answer": "a"}, "Who?"]
    given, own = (r["scores"]["sequence_nll"] for r in bq.score(lm, rows, samples=0, **options))
    mixed = [(1 - w) * 0.2 + w * (1 - np.exp(-given)) for w in (0.25, 0.001)]
    assert list(record["scores"].values()) == pytest.approx([given, own, *mixed], abs=1e-4)


def test_every_score_runs_and_only_those_that_parse_a_random_models_text_fail(lm, similarity):
    fields = {name: Template(text).get_identifiers() for name, text in TEMPLATES.items()}
    short = {n: " ".join(f"${f}" for f in fs if f != "phrases") or "?" for n, fs in fields.items()}
    [record] = bq.score(
        lm,
        {"question": "Who?", "answers": ["Ann"]},
        scores="all",
        **{"system": "", "samples": 3, "max_new_tokens": 3, "max_reply_tokens": 8},
        **{"nli": NLI, "similarity": similarity, "verifier": lm, "surrogate": lm},
        templates=short,
    )
    assert list(record["scores"]) == [n for n in SCORES if "posterior" not in requirements(n)]
    assert {SCORES[name].family for name in record["errors"]} <= {"stated", "adversarial"}
    assert record["scores"]["sac3_model"] == 0 and record["scores"]["stated_doubt"] > 0


def test_the_wrong_kind_of_cross_encoder_is_refused(lm):
    with pytest.raises(bq.InputError, match="no similarity model"):
        bq.score(lm, "Who?", scores="token_sar", similarity=NLI, max_new_tokens=1, system="")


@pytest.mark.hub
def test_the_default_similarity_model_tells_paraphrases_from_other_sentences():
    def spread(similarities):
        return similarities[0, 1] - similarities[0, 2]

    texts = ["A man plays the guitar.", "A man is playing a guitar.", "Stocks fell sharply."]
    [record] = bq.score(None, {"question": "", "answer": "", "samples": texts}, scores=spread)
    assert record["scores"]["spread"] > 0.8
