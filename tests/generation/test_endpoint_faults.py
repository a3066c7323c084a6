"""Whose fault a failure is, what it costs, and that it never shows the key."""

import logging
import socket
import traceback
from collections import Counter
from itertools import count

import pytest

from bayes_uq.errors import InputError
from bayes_uq.generation.endpoint import Endpoint
from bayes_uq.generation.generator import Query
from bayes_uq.generation.options import Options
from tests.stand_in import MODEL, Raw, stand_in

KEY = "sk-test-Zq81Lm0Tx7Ab4Rw2"
SOON = {"Retry-After": "0.01"}


def ask(endpoint, prompts):
    replies = endpoint.complete(Query({"prompt": str(prompt)}, Options()) for prompt in prompts)
    return [reply if isinstance(reply, InputError) else reply[0].text for reply in replies]


def failing(prompt, fault):
    return lambda request: fault if request.text == prompt else request.text


@pytest.mark.parametrize(
    ("fault", "message", "attempts"),
    [
        (Raw(500, "Oops", headers=SOON), "answered 500: Oops.", 3),
        (Raw(502, body=b"<html>\x1b[2J\nBad gateway", headers=SOON), "<html> [2J Bad gateway", 3),
        (Raw(400, "The prompt is too long."), "answered 400: The prompt is too long.", 1),
        (Raw(403, "Flagged"), "answered 403: Flagged.", 1),
        (Raw(429, headers={"Retry-After": "3600"}), "answered 429", 1),
        (Raw(body=b'{"choices": [{"te'), "cannot be read", 2),
        (Raw(body=b'{"choices": []}'), "cannot be read", 2),
        (Raw(body=b'{"error": {"message": "Busy"}}'), "Busy", 2),
        ({"text": "Par", "finish_reason": "abort"}, "cannot be read", 2),
    ],
)
def test_a_failed_request_costs_its_own_row_and_is_not_kept(tmp_path, fault, message, attempts):
    with stand_in(failing("b", fault)) as server:
        endpoint = Endpoint(server.url, MODEL, retries=2, cache=tmp_path)
        a, b, c = ask(endpoint, "abc")
        assert (a, c) == ("a", "c") and message in str(b)
        assert Counter(r.text for r in server.requests) == {"a": 1, "b": attempts, "c": 1}
        assert isinstance(ask(endpoint, "abc")[1], InputError)  # even as the only request
        server.reply = lambda request: "mended"
        assert ask(endpoint, "abc") == ["a", "mended", "c"]


def test_a_refusal_is_paid_for_and_so_is_kept(tmp_path):
    with stand_in(lambda r: {"message": {"content": None, "refusal": "No."}}) as server:
        for _ in range(2):
            assert "refused: No." in str(ask(Endpoint(server.url, MODEL, cache=tmp_path), "a")[0])
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("fault", "wait"),
    [(Raw(429, headers={"Retry-After": "1"}), 1), (Raw(500), 0.3), (Raw(body=b"{"), 0)],
)
def test_a_passing_fault_is_waited_out(fault, wait):
    replies = iter([fault, "Au"])
    with stand_in(lambda request: next(replies)) as server:
        assert ask(Endpoint(server.url, MODEL, cache=False), "a") == ["Au"]
    assert server.requests[1].time - server.requests[0].time >= wait


def test_a_rate_limit_costs_no_row_while_others_get_through():
    attempts = count()

    def reply(request):
        if request.text != "a" or next(attempts) == 3:
            return request.text
        ask(endpoint, "b")
        return Raw(429, headers=SOON)

    with stand_in(reply) as server:
        endpoint = Endpoint(server.url, MODEL, retries=0, cache=False)
        assert ask(endpoint, "a") == ["a"]


def test_a_hang_costs_its_own_row():
    with stand_in(lambda r: server.hang() if r.text == "b" else r.text) as server:
        a, b, c = ask(Endpoint(server.url, MODEL, timeout=2, retries=1, cache=False), "abc")
    assert (a, c) == ("a", "c") and "within the timeout of 2 s" in str(b)


def test_a_slow_row_does_not_hold_up_the_requests_after_it():
    def reply(request):
        if request.text == "0":
            assert server.closed.wait(60)
        if request.text == "39":
            server.closed.set()
        return request.text

    with stand_in(reply) as server:
        endpoint = Endpoint(server.url, MODEL, concurrency=2, retries=0, cache=False)
        assert ask(endpoint, range(40)) == list(map(str, range(40)))


@pytest.mark.parametrize(
    ("key", "model", "path", "message"),
    [
        ("sk-wrong", MODEL, "/v1", "401.*Set OPENAI_API_KEY"),
        ("", MODEL, "/v1", "401.*Set OPENAI_API_KEY"),
        (KEY, "gpt-0", "/v1", "`gpt-0` does not exist.*It serves stand-in."),
        (KEY, MODEL, "", "404.*ends in /v1"),
    ],
)
def test_a_wrong_key_model_or_path_stops_the_run_at_once(monkeypatch, key, model, path, message):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    with stand_in(lambda request: "Au", key=KEY) as server:
        endpoint = Endpoint(server.url.removesuffix("/v1") + path, model, cache=False)
        with pytest.raises(InputError, match=message):
            ask(endpoint, count())
        assert not server.requests and len(server.probes) <= 2
        with pytest.raises(InputError, match=message):
            _ = endpoint.abilities


def test_a_port_without_a_server_stops_the_run():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"
        with pytest.raises(InputError, match="could not be reached"):
            ask(Endpoint(url, MODEL, retries=0, cache=False), count())


@pytest.mark.parametrize("status", [400, 401, 404, 429, 503])
def test_a_server_that_stops_answering_stops_the_run_and_can_come_back(tmp_path, status):
    with stand_in(lambda request: request.text) as server:
        endpoint = Endpoint(server.url, MODEL, concurrency=4, retries=0, cache=tmp_path)
        ask(endpoint, range(3))
        screen, server.screen = server.screen, lambda request: Raw(status)
        with pytest.raises(InputError, match=f"answered {status}"):
            ask(endpoint, count())
        assert len(server.requests) <= 3 + 4
        server.screen = screen
        assert ask(endpoint, range(5)) == list("01234")


def test_without_a_key_none_is_sent(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with stand_in(lambda request: str(request.authorization)) as server:
        assert ask(Endpoint(server.url, MODEL, cache=False), "a") == ["None"]


def test_the_key_is_in_no_output_log_cache_or_error(monkeypatch, tmp_path, caplog, capfd):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    caplog.set_level(logging.DEBUG)
    padded = f"{'x' * 380} {KEY}"  # a message is shortened only after the key is taken out
    echoes = [f"It is {KEY}", Raw(400, padded), Raw(500, KEY), Raw(body=KEY.encode())]
    echoes += [{"message": {"content": None, "refusal": KEY}}]
    with stand_in(lambda request: echoes[int(request.text)], key=KEY) as server:
        endpoint = Endpoint(server.url, MODEL, retries=0, cache=tmp_path)
        replies = list(endpoint.complete(Query({"prompt": i}, Options()) for i in "01234"))
        server.key = "another"
        with pytest.raises(InputError) as caught:
            ask(endpoint, "5")
    assert replies[0][0].text == "It is [key]"
    kept = [path.read_text() for path in tmp_path.rglob("*.log")]
    shown = [replies, traceback.format_exception(caught.value), caplog.text, capfd.readouterr()]
    assert kept and caplog.text and KEY[:12] not in repr([*shown, kept, endpoint, endpoint.usage])


def test_a_key_that_no_header_can_hold_is_refused_unseen(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\nmore")
    with pytest.raises(InputError, match=r"^OPENAI_API_KEY has a line break"):
        Endpoint("http://127.0.0.1:1/v1", MODEL)
