"""The parts that run a checkpoint, against the same model called directly."""

import json
import shutil

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import bayes_uq as bq
from bayes_uq.applications.entities import entities_in
from bayes_uq.generation.options import Options
from bayes_uq.generation.prompts import make_prompt
from bayes_uq.models.checkpoint import open_checkpoint
from bayes_uq.models.encoder_batches import compile_encoder
from bayes_uq.models.encoder_families import load_encoder
from bayes_uq.models.tokenizer import load_tokenizer

DECODER, TAGGER = "tests/data/checkpoints/smollm2", "tests/data/checkpoints/bert"


def test_a_decoders_embeddings_are_means_of_its_last_layer(lm):
    last_layer = jax.jit(lambda lm, ids: lm.output.norm(lm.features(ids)))

    def mean(before, own):
        states = np.asarray(last_layer(lm, np.resize([*before, *own], 128)))
        states = states[len(before) : len(before) + len(own)].mean(0)
        return pytest.approx(np.asarray(states / np.linalg.norm(states)), abs=1e-4)

    options = {"system": "Answer in a few words.", "max_new_tokens": 16}
    prompt = make_prompt(lm, {"question": "Who?"}, Options(**options)).ids
    [(answer, _)] = bq.generate(lm, "Who?", **options)
    assert bq.embed("Who?", DECODER, embedding="answer", dtype="float32")[0] == mean(
        prompt, answer.ids
    )
    own = lm.tokenizer.encode_plain("Who?")
    assert bq.embed(["So it is", "Who?"], DECODER, dtype="float32")[1] == mean(
        [lm.tokenizer.bos_id], own
    )
    with pytest.raises(bq.InputError, match=r"Text 2: .* Split it"):
        bq.embed(["Who?", "a " * 600], DECODER, dtype="float32")


def test_perplexity_goes_both_ways(lm):
    pool = ["Who?", "What is it?", "Why so?"]
    high, low = (
        bq.choose_examples(lm, pool, count=3, method=f"{e}_perplexity") for e in ("high", "low")
    )
    assert high == low[::-1] and high[0]["scores"]["example"] > low[0]["scores"]["example"]
    ids = np.array([lm.tokenizer.bos_id, *lm.tokenizer.encode_plain(high[0]["question"])])
    log_p = log_softmax(np.asarray(jax.jit(lambda lm, ids: lm(ids))(lm, ids)), -1)[
        np.arange(len(ids) - 1), ids[1:]
    ]
    assert high[0]["scores"]["example"] == pytest.approx(np.exp(-log_p.mean()), rel=1e-3)


def test_a_spans_doubt_pools_its_tokens_and_both_tags_of_a_type():
    tags = ["O", "B-x", "I-x", "B-y"]
    p = np.array([[0.1, 0.6, 0.2, 0.1], [0.3, 0.1, 0.5, 0.1], [1, 0, 0, 0]])
    [entity] = entities_in(["New", "York", "is"], p, tags)
    entropy = -np.dot([0.2, 0.7, 0.1], np.log([0.2, 0.7, 0.1]))
    where = {"start": 0, "end": 2, "text": "New York", "type": "x"}
    assert entity == where | {"doubt": pytest.approx(0.3), "entropy": pytest.approx(entropy)}


def test_a_tagger_learns_its_training_rows():
    train = [
        {"tokens": ["a", "paris", "rome", "is"], "tags": ["O", "B-x", "I-x", "O"]},
        {"tokens": ["the", "\u200b", "yes"], "tags": ["O", "O", "B-y"]},
    ]
    tagger = bq.Tagger(TAGGER, train * 20, dtype="float32")
    found = tagger([train[1], "", "a paris rome is"])
    listed = [[(e["text"], e["type"]) for e in row["entities"]] for row in found]
    assert listed == [[("yes", "y")], [], [("paris rome", "x")]] and tagger.types == ["x", "y"]
    with pytest.raises(bq.InputError, match=r"Row 1 has \d+ pieces"):
        tagger(["a " * 200])
    with pytest.raises(bq.InputError, match="Row 1 needs a tag for each"):
        bq.Tagger(TAGGER, [{"tokens": ["a"], "tags": ["PER"]}])


def test_a_pretrained_tagger_reads_each_words_first_piece(tmp_path):
    folder = shutil.copytree(TAGGER, tmp_path / "tagger")
    shutil.copytree(f"{TAGGER}-token", folder, dirs_exist_ok=True)
    with pytest.raises(bq.InputError, match="no BIO tag"):
        bq.Tagger(folder, dtype="float32")
    config = json.loads((folder / "config.json").read_text())
    config["id2label"] = {"0": "B-x", "1": "B-y", "2": "B-z"}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = load_tokenizer(checkpoint := open_checkpoint(folder))
    logits = compile_encoder(load_encoder(checkpoint))(tokenizer.encode_texts(["strange is"]))
    firsts = [1, 1 + len(tokenizer.encode_plain("strange"))]
    _, row = bq.Tagger(folder, dtype="float32")(["yes", "strange is"])
    doubts = 1 - softmax(logits[firsts], 1).max(1)
    assert firsts[1] > 2 and [e["doubt"] for e in row["entities"]] == pytest.approx(
        doubts, abs=1e-4
    )


def test_only_doubtful_spans_are_routed(lm):
    replies = {"Ulm": "A place.", "Bo": "None", "Cy": "person or place", "Di": "not a person"}
    doubts = {"Ann": 0.1} | dict.fromkeys(replies, 0.5)
    entities = [{"text": text, "type": "PER", "doubt": doubt} for text, doubt in doubts.items()]
    rows, types = [{"tokens": ["a"], "entities": entities}], {"PER": "person", "LOC": "place"}
    [row] = bq.route_entities(lambda prompt: replies[prompt.split()[-1]], rows, types)
    assert [e["type"] for e in row["entities"]] == ["PER", "LOC", None, "PER", "PER"]
    assert ["error" in e for e in row["entities"]] == [False, False, False, True, True]
    assert entities[1]["type"] == "PER"
    [row] = bq.route_entities(lm, rows, types, templates={"entity": "$types $text $phrase"})
    assert ["tagged_type" in e for e in row["entities"]] == [False, True, True, True, True]
