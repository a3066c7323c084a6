from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bayes_uq.errors import InputError
from bayes_uq.models import encoder_batches, encoder_layers
from bayes_uq.models.checkpoint import open_checkpoint
from bayes_uq.models.encoder_batches import compile_encoder
from bayes_uq.models.encoder_families import load_encoder
from bayes_uq.models.tokenizer import Encoding, load_tokenizer

ROOT = Path(__file__).parents[1] / "data" / "checkpoints"


def load(name):
    return load_encoder(open_checkpoint(ROOT / name))


def random_encodings(lengths):
    rng = np.random.default_rng(0)
    return [
        Encoding(rng.integers(5, 90, length).tolist(), [int(i > 2) for i in range(length)])
        for length in rng.permutation(lengths)
    ]


def one_at_a_time(encoder, encodings):
    width, call = max(len(ids) for ids, _ in encodings), jax.jit(lambda f, *inputs: f(*inputs))
    for ids, type_ids in encodings:
        padded = (np.pad(x, (0, width - len(x))) for x in (ids, [1] * len(ids), type_ids))
        yield np.atleast_2d(call(encoder, *padded))[: len(ids)]


@pytest.mark.parametrize(
    ("name", "lengths"),
    [
        ("deberta-v3", [512, 300, 129, *range(30, 70, 2), *range(1, 33), *[4] * 200]),
        ("bert-token", [96, 1, 5, 7, 12, 30]),
        ("distilbert-pooled", [96, 1, 5, 7, 12, 30]),
    ],
)
def test_packed_equals_one_at_a_time(name, lengths):
    encoder, encodings = load(name), random_encodings(lengths)
    with jax.default_matmul_precision("highest"):
        expected = np.concatenate(list(one_at_a_time(encoder, encodings)))
        np.testing.assert_allclose(compile_encoder(encoder)(encodings), expected, atol=2e-5)


def test_layers_share_a_program_and_new_inputs_trace_nothing(monkeypatch):
    jax.clear_caches()  # another test may have run this model
    traces, call = [], encoder_layers.MLP.__call__
    monkeypatch.setattr(encoder_layers.MLP, "__call__", lambda *a: traces.append(1) or call(*a))
    run = compile_encoder(load("roberta-token"))
    for lengths in ([5, 9], [40, 3, 3, 17]):
        run([Encoding([7] * length, [0] * length) for length in lengths])
    assert len(traces) == 1


@pytest.mark.parametrize(("shortest", "longest"), [(5, 20), (30, 70), (5, 512)])
def test_the_plan_places_each_input_once_in_few_shapes_with_little_padding(shortest, longest):
    lengths = np.random.default_rng(0).integers(shortest, longest + 1, 1000).tolist()
    plan = list(encoder_batches._plan(lengths))
    assert sorted(i for _, rows in plan for row in rows for i in row) == list(range(1000))
    assert all(sum(lengths[i] for i in row) <= width for (_, width), rows in plan for row in rows)
    assert len({shape for shape, _ in plan}) <= 5
    assert sum(lengths) > 0.9 * sum(count * width for (count, width), _ in plan)


def test_edge_cases():
    run = compile_encoder(load("bert"))
    assert run([]).shape == (0, 3)
    with pytest.raises(InputError, match="at most 96"):
        run(random_encodings([5, 97]))
    with pytest.raises(InputError, match="no tokens"):
        run([Encoding([], [])])


@pytest.mark.hub
def test_the_default_nli_model_in_bfloat16_stays_close_to_float32():
    checkpoint = open_checkpoint("cross-encoder/nli-deberta-v3-small")
    pairs = load_tokenizer(checkpoint).encode_pairs(
        [
            ("A man is eating pizza.", "A man is eating."),
            ("The capital is Paris.", "The capital is Rome."),
            ("A woman reads a book.", "The book is about gardening."),
        ]
    )
    encoder = load_encoder(checkpoint, dtype=jnp.bfloat16)
    logits = compile_encoder(encoder)(pairs)
    labels = [encoder.labels[index] for index in logits.argmax(-1)]
    assert labels == ["entailment", "contradiction", "neutral"]
    np.testing.assert_allclose(logits, compile_encoder(load_encoder(checkpoint))(pairs), atol=0.05)
