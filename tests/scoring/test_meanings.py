"""The decomposition over meanings, against enumeration of everything a tiny model can say."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax
from scipy.stats import entropy

import bayes_uq as bq
from bayes_uq.measures.semantic import decompose_meanings
from bayes_uq.models.checkpoint import open_checkpoint
from bayes_uq.scoring.nli import NLI

MEMBERS = MEANINGS = 3


def test_the_estimate_converges_to_the_enumerated_decomposition(lm):
    posterior, vocab = bq.wrap(lm, bq.mc_dropout(0.4, where="mlp")), lm.config.vocab_size
    prompt, tokens = lm.tokenizer.encode("The answer"), np.arange(vocab)
    ids = np.array([[*prompt, first] for first in tokens])
    logits = bq.predict(posterior, ids, key=jax.random.key(0), members=MEMBERS)
    log_p = log_softmax(np.asarray(logits, float), -1)
    joint = np.exp(log_p[:, 0, -2, :, None] + log_p[:, :, -1])  # [members, first, second]
    meanings = joint.argmax(0)  # any grouping would do; on this one the members disagree
    meanings[list(lm.end_ids)] = 0  # nothing follows an end token
    p = np.stack([joint[:, meanings == c].sum(-1) for c in range(MEANINGS)], -1)
    total, aleatoric = entropy(p.mean(0)), entropy(p, axis=-1).mean()
    assert total - aleatoric > 0.03

    rows = [{"prompt": "The answer", "id": i} for i in range(3)]
    found = bq.generate(posterior, rows, samples=999, members=MEMBERS, max_new_tokens=2)
    pool = [sample for generation in found for sample in generation.samples]
    estimate = decompose_meanings(
        np.stack([sample.log_probs.sum(-1) for sample in pool], -1),
        np.array([meanings[s.ids] if len(s.ids) == 2 else 0 for s in pool]),
    )
    assert estimate == pytest.approx((total, aleatoric, total - aleatoric), abs=0.015)


def test_a_pool_in_the_mixtures_exact_proportions_gives_the_exact_decomposition():
    p = np.array([[0.6, 0.3, 0.1], [0.2, 0.1, 0.7]])
    pool = np.repeat([0, 1, 2], [4, 2, 4])
    merged = np.array([[0.9, 0.1], [0.3, 0.7]])
    total, aleatoric = entropy(merged.mean(0)), entropy(merged, axis=-1).mean()
    estimate = decompose_meanings(np.log(p[:, pool]) - 500, pool // 2)
    assert estimate == pytest.approx((total, aleatoric, total - aleatoric), abs=1e-4)


def test_nli_labels_follow_the_checkpoints_config():
    def columns(*labels):
        checkpoint = open_checkpoint("tests/data/checkpoints/deberta-v3")
        checkpoint.config["id2label"] = {str(place): label for place, label in enumerate(labels)}
        return NLI.columns(checkpoint)

    assert columns("CONTRADICTION", "Neutral", "entailment") == [2, 1, 0]
    with pytest.raises(bq.InputError, match="entailment, neutral and contradiction"):
        columns("LABEL_0", "LABEL_1", "LABEL_2")


@pytest.mark.hub
def test_the_default_nli_model_tells_entailment_from_contradiction():
    pairs = [("A dog runs.", "An animal moves."), ("A dog runs.", "The dog is asleep.")]
    found = NLI("cross-encoder/nli-deberta-v3-small", "float32")(pairs)
    assert [found[pair].argmax() for pair in pairs] == [0, 2]
