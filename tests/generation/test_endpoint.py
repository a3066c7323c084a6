"""What is sent to an endpoint, what comes back, and what is kept."""

import asyncio
import subprocess
import sys
import threading
from itertools import count, islice

import pytest

from bayes_uq.errors import InputError
from bayes_uq.generation.endpoint import Endpoint
from bayes_uq.generation.generator import Query
from bayes_uq.generation.options import Options
from tests.stand_in import MODEL, Raw, stand_in


def query(text="Gold?", *, field="question", draws=0, greedy=True, alternatives=0, **options):
    draws = range(draws) if isinstance(draws, int) else draws
    return Query({field: text}, Options(**options), greedy, (), draws, alternatives=alternatives)


def texts(endpoint, *queries):
    return [[completion.text for completion in reply] for reply in endpoint.complete(queries)]


def seeded(request):
    return "Au" if request.greedy else f"draw {request.seed}"


def refusing(**checks):
    """A screen that rejects a request if any of these fields fails its check."""

    def screen(request):
        bad = [
            name
            for name, ok in checks.items()
            if name in request.body and not ok(request.body[name])
        ]
        return Raw(400, f"Unsupported: {bad}") if bad else None

    return screen


def never(value):
    return False


@pytest.mark.parametrize(
    ("field", "path"), [("question", "/v1/chat/completions"), ("prompt", "/v1/completions")]
)
def test_an_answer_and_its_samples_take_two_requests(field, path):
    with stand_in(seeded) as server:
        endpoint = Endpoint(f"{server.url}/", MODEL, cache=False)
        asked = query(field=field, draws=3, alternatives=2, temperature=0.7, top_p=0.9, stop="\n")
        [(answer, *samples)] = endpoint.complete([asked])
    assert (answer.text, answer.pieces, answer.log_probs.tolist()) == ("Au", ("Au",), [[-0.5]])
    assert answer.alternatives == ((("Au", -0.5), (" other1", -2.0)),)
    assert [(s.log_probs.shape, s.alternatives) for s in samples] == [((1, 2), None)] * 3
    assert {request.path for request in server.requests} == {path}
    sent = sorted(
        [r.body.get(name) for name in ("temperature", "top_p", "n", "max_tokens", "stop")]
        for r in server.requests
    )
    assert sent == [[0, 1, None, 32, ["\n"]], [0.7, 0.9, 3, 32, ["\n"]]]
    assert str(endpoint.usage) == (
        "3 calls used 30 prompt and 18 completion tokens; 0 replies came from the cache."
    )


def test_messages_are_sent_as_they_are_and_an_empty_query_sends_nothing():
    messages = [{"role": "system", "content": "Judge."}, {"role": "user", "content": "金は?"}]
    with stand_in(seeded) as server:
        endpoint = Endpoint(server.url, MODEL, cache=False)
        assert texts(endpoint, query(greedy=False)) == [[]] and not server.probes
        assert texts(endpoint, query(messages, field="messages")) == [["Au"]]
        [given] = endpoint.complete([query()._replace(given=("Au",))])
    assert [request.body["messages"] for request in server.requests] == [messages]
    assert "weights" in str(given)


@pytest.mark.parametrize(
    "settings",
    [
        {"choices": 1},
        {"choices": 3},
        {"screen": refusing(n=never)},
        {"screen": refusing(n=lambda n: n <= 4)},
    ],
    ids=["ignored", "capped", "refused", "limited"],
)
def test_samples_are_complete_and_distinct_whatever_the_server_does_with_n(settings):
    with stand_in(seeded, **settings) as server:
        replies = texts(
            Endpoint(server.url, MODEL, cache=False), *(query(q, draws=10) for q in "ab")
        )
    for _, *samples in replies:
        seeds = [int(sample.split()[1]) for sample in samples]
        assert seeds == list(range(seeds[0], seeds[0] + 10))


def test_no_seed_is_sent_with_n_if_it_would_make_the_choices_alike():
    alike = b'{"choices": [{"message": {"content": "1"}}, {"message": {"content": "1"}}]}'
    with stand_in(seeded, screen=lambda r: Raw(body=alike)) as server:
        texts(Endpoint(server.url, MODEL, cache=False), query(draws=2, greedy=False))
    assert ["seed" in request.body for request in server.requests] == [False]


@pytest.mark.parametrize(
    ("settings", "abilities"),
    [
        ({}, {"text", "log_probs", "alternatives"}),
        (
            {"screen": refusing(top_logprobs=lambda n: n <= 5)},
            {"text", "log_probs", "alternatives"},
        ),
        ({"screen": refusing(top_logprobs=never)}, {"text", "log_probs"}),
        ({"screen": refusing(logprobs=never)}, {"text"}),
        ({"log_probs": False}, {"text"}),
    ],
)
def test_abilities_are_what_the_server_gives(settings, abilities):
    with stand_in(seeded, **settings) as server:
        endpoint = Endpoint(server.url, MODEL, cache=False)
        assert endpoint.abilities == abilities
        [(answer,)] = endpoint.complete([query(alternatives=3)])
    assert (answer.log_probs is not None) == ("log_probs" in abilities)
    assert (answer.alternatives is not None) == ("alternatives" in abilities)


def test_a_reasoning_model_gets_only_the_fields_that_it_takes():
    screen = refusing(**dict.fromkeys(["max_tokens", "temperature", "top_p", "stop", "n"], never))
    with stand_in(lambda r: "Au. It is", screen=screen, log_probs=False) as server:
        endpoint = Endpoint(server.url, MODEL, cache=False, extra_body={"reasoning_effort": "low"})
        with pytest.warns(UserWarning, match="takes no temperature"):
            assert texts(endpoint, query(draws=2, stop=".")) == [["Au"] * 3]
        with pytest.raises(InputError, match="does not take temperature"):
            texts(endpoint, query(draws=2, temperature=0.5))
    fields = {"model", "messages", "max_completion_tokens", "seed", "reasoning_effort"}
    assert [set(request.body) for request in server.requests] == [fields] * 3


@pytest.mark.parametrize(("owner", "off"), [("llamacpp", 0), ("vllm", -1)])
def test_a_server_is_told_not_to_cut_the_tail_unless_asked(owner, off):
    with stand_in(seeded, owner=owner) as server:
        endpoint = Endpoint(server.url, MODEL, cache=False)
        for top_k in (None, 5):
            texts(endpoint, query(draws=2, greedy=False, top_k=top_k))
    assert [(r.body["top_k"], r.body["min_p"]) for r in server.requests] == [(off, 0), (5, 0)]


def test_top_k_is_refused_where_the_protocol_lacks_it():
    with stand_in(seeded) as server, pytest.raises(InputError, match="does not take top_k"):
        texts(Endpoint(server.url, MODEL, cache=False), query(draws=2, top_k=5))


def test_a_model_with_one_route_answers_the_rows_that_fit_it():
    def screen(request):
        return Raw(400, "No chat template") if "messages" in request.body else None

    with stand_in(seeded, screen=screen) as server:
        endpoint = Endpoint(server.url, MODEL, cache=False)
        assert "log_probs" in endpoint.abilities
        chat, (answer,) = endpoint.complete([query(), query(field="prompt")])
    assert "No chat template. Give this model rows with a 'prompt'." in str(chat)
    assert answer.text == "Au"


def test_requests_fill_the_limit_and_never_pass_it():
    together = threading.Barrier(8, timeout=60)

    def reply(request):
        together.wait()
        return request.text

    with stand_in(reply) as server:
        endpoint = Endpoint(server.url, MODEL, concurrency=8, cache=False)
        replies = texts(endpoint, *(query(str(i), field="prompt") for i in range(48)))
    assert replies == [[str(i)] for i in range(48)]
    assert server.peak == 8


def test_one_stream_feeds_another_and_both_read_a_bounded_way_ahead():
    numbers = count()
    with stand_in(lambda request: f"{request.text}!") as server:
        endpoint = Endpoint(server.url, MODEL, concurrency=1, cache=False)
        first = endpoint.complete(query(str(i), field="prompt") for i in numbers)
        second = endpoint.complete(query(answer.text, field="prompt") for (answer,) in first)
        assert [answer.text for (answer,) in islice(second, 3)] == ["0!!", "1!!", "2!!"]
        second.close(), first.close()
    assert next(numbers) < 140


def test_it_works_inside_a_running_event_loop():
    async def cell(url):
        return texts(Endpoint(url, MODEL, cache=False), query())

    with stand_in(seeded) as server:
        assert asyncio.run(cell(server.url)) == [["Au"]]


def test_nothing_is_asked_for_twice(tmp_path):
    numbers = count()  # this server pays no heed to the seed
    with stand_in(lambda request: f"reply {next(numbers)}") as server:

        def run(*queries):
            endpoint = Endpoint(server.url, MODEL, cache=tmp_path)
            return texts(endpoint, *queries), endpoint.usage

        (first, twin), usage = run(query(draws=3), query(draws=3))
        assert first == twin and len(set(first)) == 4 and usage.calls == 3
        [again], usage = run(query(draws=3, alternatives=5))
        assert again == first and (usage.calls, usage.cached) == (0, 4)
        [late], _ = run(query(draws=range(4, 5), greedy=False))
        [more], usage = run(query(draws=6))
        assert more[:4] == first and more[5:6] == late and len(set(more)) == 7
        assert next(numbers) == 7 and usage.calls == 2
    assert run(query(draws=6))[0] == [more]  # with the server gone


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"temperature": 0.5}, {"max_new_tokens": 9}, {"system": "Be brief."}]
)
def test_other_settings_get_other_samples(tmp_path, change):
    with stand_in(seeded) as server:
        endpoint = Endpoint(server.url, MODEL, cache=tmp_path)
        texts(endpoint, query(draws=2, greedy=False), query(draws=2, greedy=False, **change))
    assert len(server.requests) == 2


def test_replies_of_a_model_that_llama_cpp_has_replaced_are_not_reused(tmp_path):
    with stand_in(lambda request: server.model, owner="llamacpp") as server:
        for server.model in ("small.gguf", "large.gguf", "small.gguf"):
            with pytest.warns(UserWarning, match=f"answered by the model '{server.model}'"):
                assert texts(Endpoint(server.url, "any", cache=tmp_path), query()) == [
                    [server.model]
                ]
    assert len(server.requests) == 2


def test_a_damaged_cache_costs_only_what_is_damaged(tmp_path):
    with stand_in(seeded) as server:
        before = texts(Endpoint(server.url, MODEL, cache=tmp_path), query(draws=3))
        for path in tmp_path.rglob("*.log"):
            path.write_bytes(path.read_bytes()[:-5])
        for cached in (2, 4):
            endpoint = Endpoint(server.url, MODEL, cache=tmp_path)
            assert texts(endpoint, query(draws=3)) == before and endpoint.usage.cached == cached


def test_a_cache_that_cannot_be_written_costs_a_warning(tmp_path):
    (tmp_path / "file").touch()
    with stand_in(seeded) as server, pytest.warns(UserWarning, match="not being kept"):
        assert texts(Endpoint(server.url, MODEL, cache=tmp_path / "file"), query()) == [["Au"]]


@pytest.mark.parametrize(
    "arguments",
    [
        {"url": "127.0.0.1:1/v1"},
        {"url": "http://127.0.0.1:port/v1"},
        {"url": "http://me:hunter2@127.0.0.1:1/v1"},
        {"url": "http://127.0.0.1:1/v1?key=hunter2"},
        {"model": ""},
        {"concurrency": 0},
        {"timeout": 0},
        {"extra_body": {"n": 2}},
    ],
    ids=str,
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(InputError) as caught:
        Endpoint(**{"url": "http://127.0.0.1:1/v1", "model": MODEL} | arguments)
    assert "hunter2" not in str(caught.value)


def test_the_client_library_is_imported_only_for_an_endpoint():
    code = "import sys, bayes_uq as bq; bq.score, bq.Endpoint; assert 'openai' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
