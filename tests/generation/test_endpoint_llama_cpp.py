"""Against a real server. Set LLAMA_SERVER to its binary, and LLAMA_GGUF to a small chat model."""

import os
import socket
import subprocess
import time
from contextlib import suppress
from urllib.request import urlopen

import numpy as np
import pytest

from bayes_uq.errors import InputError
from bayes_uq.generation.endpoint import Endpoint
from bayes_uq.generation.generator import Query
from bayes_uq.generation.options import Options

BINARY, GGUF, KEY = os.environ.get("LLAMA_SERVER"), os.environ.get("LLAMA_GGUF"), "sk-llama-test"
pytestmark = pytest.mark.skipif(not (BINARY and GGUF), reason="needs LLAMA_SERVER and LLAMA_GGUF")
SHORT = Options(max_new_tokens=8)


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = f"-t 1 -np 3 -c 1536 --host 127.0.0.1 --port {port} --alias small --api-key {KEY}"
    command = [BINARY, "-m", GGUF, *options.split()]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


@pytest.fixture
def endpoint(url, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    return Endpoint(url, "small", timeout=600, cache=tmp_path)


def test_a_chat_answer_has_its_tokens_and_their_alternatives(endpoint):
    assert endpoint.abilities == {"text", "log_probs", "alternatives"}
    query = Query({"question": "What is the capital of France?"}, SHORT, alternatives=5)
    [(answer,)] = endpoint.complete([query])
    assert answer.text == "Paris" and not answer.truncated
    assert "".join(answer.pieces) == "Paris" and answer.pieces[-1] == ""
    assert [len(place) for place in answer.alternatives] == [5] * len(answer.pieces)
    assert answer.log_probs[0] == pytest.approx([place[0][1] for place in answer.alternatives])


def test_more_samples_than_slots_are_distinct_and_kept(endpoint, tmp_path):
    query = Query({"prompt": "Some random words:"}, SHORT, greedy=False, draws=range(7))
    [samples] = endpoint.complete([query])
    assert len({sample.text for sample in samples}) == 7
    assert any(sample.truncated for sample in samples)
    again = Endpoint(endpoint.url, "small", cache=tmp_path)
    assert [s.text for s in next(again.complete([query]))] == [s.text for s in samples]
    assert again.usage.calls == 0


def test_samples_come_from_the_whole_distribution_and_keep_the_models_probabilities(endpoint):
    row, hot = {"prompt": "The capital of France is"}, Options(max_new_tokens=1, temperature=100)
    [samples] = endpoint.complete([Query(row, hot, greedy=False, draws=range(6))])
    log_probs = [sample.log_probs.sum() for sample in samples if sample.log_probs is not None]
    assert np.median(log_probs) < -13  # a uniform choice would have -11, and the top 40 more


def test_a_stop_string_ends_the_answer(endpoint):
    [(answer,)] = endpoint.complete([Query({"prompt": "1, 2, 3, 4,"}, Options(stop=","))])
    assert (answer.text, "".join(answer.pieces), answer.truncated) == ("5", " 5", False)


def test_characters_of_several_tokens_get_no_wrong_probability(endpoint):
    [(answer,)] = endpoint.complete([Query({"prompt": "鑫 " * 8 + "鑫"}, SHORT)])
    assert "鑫" in answer.text
    assert answer.log_probs is None or len(answer.pieces) == SHORT.max_new_tokens


def test_a_prompt_that_is_too_long_costs_its_own_row(endpoint):
    queries = [Query({"prompt": "word " * n}, SHORT, draws=range(2)) for n in (3000, 1)]
    long, short = endpoint.complete(queries)
    assert "context" in str(long) and len(short) == 3


def test_a_wrong_key_stops_the_run(url, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong")
    with pytest.raises(InputError, match="OPENAI_API_KEY"):
        list(Endpoint(url, "small", cache=False).complete([Query({"prompt": "A"}, SHORT)]))
