"""The engine against the decoder's plain forward pass, which has no cache, packing or sharing."""

import itertools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import bayes_uq as bq
from bayes_uq.generation import lane
from bayes_uq.generation.engine import Engine
from bayes_uq.generation.job import Job
from bayes_uq.generation.options import Sampling
from bayes_uq.generation.requests import Continuation, Request
from bayes_uq.generation.sizes import ACCELERATOR, CPU
from bayes_uq.layers.graph import split
from bayes_uq.layers.lora import LoRA
from bayes_uq.layers.select import replace_layers, select
from bayes_uq.posteriors.method import Method
from tests.generation.reference import assert_frequencies, forward

# An accelerator's way of working, in sizes that suit the tiny models.
AHEAD = replace(ACCELERATOR, steps=(16, 256), reads=(16,), caches=(2048,), grid_bytes=2**20)
KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
PREFIX = tuple(RANDOM.integers(5, 200, 140).tolist())  # longer than one chunk of the cache


@dataclass(frozen=True, kw_only=True)
class RandomLoRA(Method):
    where: tuple[str, ...]
    linearised: bool = False

    def attach(self, model, key):
        paths = list(select(model, self.where))
        model = replace_layers(model, paths, lambda _, x: LoRA(x, rank=2, alpha=2, key=KEY))
        return model, {k: v for k, v in split(model)[1].items() if k.endswith(".b")}

    def draw(self, params, key, index):
        key = jax.random.fold_in(key, index)
        return {name: 0.3 * jax.random.normal(key, b.shape) for name, b in params.items()}


def requests(count, *, members=1):
    made = []
    for number in range(count):
        own = np.random.default_rng(number).integers(5, 200, 1 + 3 * number).tolist()
        draws = [Continuation(seed=(number, i), member=i % members) for i in range(4)]
        given = Continuation(given=(9, *own[:11], 7), decompose=members > 1)
        prompt = (*PREFIX[: (0, 30, 140)[number % 3]], *own)
        made.append(Request(prompt, (Continuation(), given, *draws), 5))
    return made


@pytest.fixture(scope="module", params=[CPU, AHEAD], ids=["tiles", "grid"])
def sizes(request):
    return request.param


@pytest.fixture(scope="module")
def engine(lm, sizes):
    return Engine(lm, sizes=sizes)


def assert_same(found, expected):
    for a, b in zip(itertools.chain(*found), itertools.chain(*expected), strict=True):
        assert a.ids == b.ids
        np.testing.assert_allclose(a.log_probs, b.log_probs, atol=1e-4)


@pytest.mark.parametrize("family", ["smollm2", "gpt2", "gemma2"])
def test_cached_decoding_equals_the_plain_forward_pass(family, sizes):
    model = bq.load(f"tests/data/checkpoints/{family}", dtype="float32")
    asked = [r for r in requests(7) if len(r.prompt) + 14 < model.config.max_length]
    for request, found in zip(
        asked, Engine(model, sizes=sizes).run(asked, Sampling()), strict=True
    ):
        for completion in found:
            log_p = log_softmax(forward(model, request.prompt, completion.ids), -1)
            chosen = log_p[np.arange(len(log_p)), completion.ids]
            np.testing.assert_allclose(completion.log_probs[0], chosen, atol=1e-4)
            np.testing.assert_allclose(
                completion.entropies, -(np.exp(log_p) * log_p).sum(-1), atol=1e-4
            )
        assert found[0].ids == tuple(forward(model, request.prompt, found[0].ids).argmax(-1))
        assert found[1].ids == request.continuations[1].given


@pytest.mark.parametrize(
    "method",
    [
        RandomLoRA(where=("layers.1.*.v_proj", "layers.1.*.down_proj")),
        RandomLoRA(where=("k_proj",), linearised=True),
        RandomLoRA(where=("lm_head",)),
        bq.mc_dropout(0.2, where="mlp"),
    ],
    ids=["lora above a shared layer", "linearised", "head alone", "dropout"],
)
def test_each_member_decodes_as_it_would_alone(lm, method, sizes):
    posterior, asked = bq.wrap(lm, method), requests(3, members=3)
    engine = Engine(posterior, key=KEY, members=3, sizes=sizes)
    for request, found in zip(asked, engine.run(asked, Sampling()), strict=True):
        logits = [forward(posterior, request.prompt, c.ids, key=KEY, members=3) for c in found]
        for completion, each in zip(found, logits, strict=True):
            chosen = log_softmax(each, -1)[:, np.arange(each.shape[1]), completion.ids]
            np.testing.assert_allclose(completion.log_probs, chosen, atol=2e-4)
        assert np.ptp(found[1].log_probs, axis=0).max() > 0.01
        padding = 13 - len(found[1].ids)  # one shape, so one compilation
        expected = bq.decompose_tokens(
            np.pad(logits[1], [(0, 0), (0, padding), (0, 0)]), np.pad(found[1].ids, (0, padding))
        )
        np.testing.assert_allclose(
            found[1].uncertainty, np.array(expected)[:, : 13 - padding], atol=2e-4
        )


def test_batching_order_and_a_cramped_cache_change_nothing(lm, engine, sizes):
    asked = requests(9)
    together = list(engine.run(asked, Sampling()))
    assert_same([next(engine.run([request], Sampling())) for request in asked], together)
    assert_same(list(engine.run(asked[::-1], Sampling()))[::-1], together)
    assert_same(
        list(Engine(lm, slots=48, sizes=replace(sizes, steps=(16,))).run(asked, Sampling())),
        together,
    )


def test_each_distinct_token_is_computed_once(lm, sizes):
    engine, ends = Engine(lm, sizes=sizes), [(3, 4), (3, 5), (6, 7)]
    asked = [Request((*PREFIX, *end), (Continuation(),) * 5, 3) for end in ends]
    found = list(engine.run(asked, Sampling()))
    assert all(len(completions[0].ids) == 3 for completions in found)
    assert engine.tokens_computed == len(PREFIX) + 2 + 3 * 3  # prefix, 3 and 6, three short chains


def test_new_requests_compile_nothing(engine, caplog):
    list(engine.run(requests(9), Sampling()))
    with jax.log_compiles():
        list(engine.run([r._replace(prompt=(*r.prompt[1:], 8)) for r in requests(9)], Sampling()))
    assert not [record for record in caplog.records if "Compiling" in record.message]


def test_requests_are_read_only_as_there_is_room(engine):
    taken = itertools.count()
    endless = (Request((5, 6, next(taken) % 200), (Continuation(),), 2) for _ in itertools.count())
    assert len(list(itertools.islice(engine.run(endless, Sampling()), 1500))) == 1500
    assert next(taken) < 1600 + engine.stacks[0].sizes.ahead


def test_sampled_pairs_of_tokens_have_their_exact_probabilities(lm, engine):
    prompt, draws = (5, 6, 7), tuple(Continuation(seed=(i,)) for i in range(4000))
    [found] = engine.run([Request(prompt, draws, 2)], Sampling(top_k=3, temperature=2.0))

    def top_three(*before):
        logits = forward(lm, (*prompt, *before), (0,))[0]
        best = np.argsort(-logits)[:3]
        return zip(best.tolist(), np.exp(log_softmax(logits[best] / 2)), strict=True)

    exact = {(a, b): p * q for a, p in top_three() for b, q in top_three(a)}
    assert_frequencies([completion.ids for completion in found], exact)


def test_a_stop_string_ends_a_continuation_across_tokens(lm, engine):
    draws = tuple(Continuation(seed=(i,)) for i in range(20))
    [free] = engine.run([Request((5, 6), draws, 12)], Sampling())
    number, pieces = next(
        (number, pieces)
        for number, completion in enumerate(free)
        if (pieces := [lm.tokenizer.decode([i]) for i in completion.ids[:2]])
        and all(piece.isascii() and piece for piece in pieces)
    )
    stop = pieces[0][-1] + pieces[1][0]
    [stopped] = engine.run([Request((5, 6), draws, 12, (stop,))], Sampling())
    assert stopped[number].ids == free[number].ids[:2]
    assert stopped[number].text == pieces[0][:-1].strip()
    assert len(free[number].ids) > 2 and not stopped[number].truncated


def test_the_end_token_is_counted_but_not_shown(lm):
    [[free]] = Engine(lm).run([Request((5, 6), (Continuation(),), 4)], Sampling())
    engine = Engine(lm)
    engine.model.end_ids = (free.ids[0],)
    [[ended]] = engine.run([Request((5, 6), (Continuation(),), 1)], Sampling())
    assert (ended.text, ended.ids, ended.truncated) == ("", free.ids[:1], False)


def test_bfloat16_stays_close_to_float32(engine, sizes):
    asked = [r._replace(continuations=r.continuations[1:2]) for r in requests(3)]
    half = bq.load("tests/data/checkpoints/smollm2", dtype="bfloat16")
    assert half.embed.tokens.dtype == jnp.bfloat16
    for [a], [b] in zip(
        Engine(half, sizes=sizes).run(asked, Sampling()), engine.run(asked, Sampling()), strict=True
    ):
        np.testing.assert_allclose(a.log_probs, b.log_probs, atol=0.2)


def test_a_full_cache_sends_requests_back_instead_of_growing(lm, engine, sizes, monkeypatch):
    draws = tuple(Continuation(seed=(i,)) for i in range(4))
    brief = Request((5, 6), draws, 12, tuple(lm.tokenizer.decode([i]) or "x" for i in range(300)))
    asked = [brief] * 30 + [Request()] * 600 + [Request((7, i), draws, 12) for i in range(9, 19)]
    cramped, restarts = Engine(lm, slots=64, sizes=sizes), []
    restart = Job.restart
    monkeypatch.setattr(Job, "restart", lambda job: restarts.append(job) or restart(job))
    monkeypatch.setattr(lane, "widen", None)
    found = list(cramped.run(asked, Sampling()))
    assert len(restarts) > len(asked)
    assert_same(found, engine.run(asked, Sampling()))


def test_a_stop_string_is_seen_after_a_character_spelled_in_bytes():
    model = bq.load("tests/data/checkpoints/llama2")
    job = Job(Request((5,), (Continuation(),), 99, ("\n",)), model, 1)
    for token in model.tokenizer.encode_plain("ok 😀\n"):
        job.advance(job.waiting.pop(), job.strands[0], token)
    assert not job.waiting
