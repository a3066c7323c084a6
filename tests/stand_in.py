"""A server on loopback that speaks the OpenAI protocols, with replies and faults made to order.

    with stand_in(lambda request: "Paris") as server:
        bq.score(bq.Endpoint(server.url, "stand-in", cache=False), ["Capital of France?"])
    server.requests  # what was asked, less the endpoint's probes

The function is called once for each choice, in the request's thread. It returns the choice's text,
a dictionary of the choice's fields, or a `Raw` response. Probes are answered without it.
"""

import json
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from time import monotonic, sleep
from typing import Any

from bayes_uq.generation.endpoint_dialect import _PROBE

MODEL = "stand-in"
LOG_PROB = -0.5  # of every token; its alternatives have -2, -3 and so on


@dataclass(frozen=True)
class Request:
    """A request, as seen for its choice number `index`."""

    path: str
    body: dict[str, Any]
    authorization: str | None
    time: float
    index: int = 0

    @property
    def text(self) -> str:
        """The prompt, or the last message."""
        return (
            self.body["prompt"] if "prompt" in self.body else self.body["messages"][-1]["content"]
        )

    @property
    def greedy(self) -> bool:
        return self.body.get("temperature") == 0

    @property
    def seed(self) -> int:
        """The choice's seed, as vLLM and llama.cpp derive it."""
        return self.body.get("seed", 0) + self.index


@dataclass(frozen=True)
class Raw:
    """A response sent as it is. With `body=None` it is an error that says `message`."""

    status: int = 200
    message: str = "A fault."
    body: bytes | None = None
    headers: dict[str, str] = field(default_factory=dict)


@dataclass
class StandIn:
    """The server's settings, which may be changed while it runs, and what it has seen.

    Attributes:
        choices: The most that it gives, whatever `n` is.
        delay: Seconds before each response.
        screen: Sees every request first, probes too, and may return a `Raw` in its place.
        peak: The most requests that were in flight.
    """

    reply: Callable[[Request], Any]
    log_probs: bool = True
    choices: int = 128
    delay: float = 0.0
    key: str | None = None
    owner: str = "tests"
    model: str = MODEL
    screen: Callable[[Request], Raw | None] = lambda request: None
    url: str = ""
    requests: list[Request] = field(default_factory=list)
    probes: list[Request] = field(default_factory=list)
    peak: int = 0
    closed: threading.Event = field(default_factory=threading.Event)
    _open: list[Request] = field(default_factory=list)

    def hang(self) -> str:
        """Wait until the server closes."""
        self.closed.wait()
        return ""

    def respond(self, request: Request) -> Raw:
        probe = request.text == _PROBE
        (self.probes if probe else self.requests).append(request)
        if self.key and request.authorization != f"Bearer {self.key}":
            return Raw(401, f"Incorrect API key provided: {request.authorization}.")
        if request.body["model"] != self.model and self.owner != "llamacpp":
            return Raw(404, f"The model `{request.body['model']}` does not exist.")
        if not re.fullmatch("/v1/(chat/)?completions", request.path):
            return Raw(404, "Not found.")
        if screened := self.screen(request):
            return screened
        choices = []
        for index in range(min(request.body.get("n", 1), self.choices)):
            said = f"{index} 4 1" if probe else self.reply(replace(request, index=index))
            if isinstance(said, Raw):
                return said
            fields = said if isinstance(said, dict) else self._choice(request.body, said)
            choices.append({"index": index, "finish_reason": "stop", "logprobs": None} | fields)
        usage = {"prompt_tokens": 10, "completion_tokens": 3 * len(choices)}
        usage["total_tokens"] = sum(usage.values())
        reply = {"id": "0", "created": 0, "model": self.model, "choices": choices, "usage": usage}
        kind = "text_completion" if "prompt" in request.body else "chat.completion"
        return Raw(body=json.dumps(reply | {"object": kind}).encode())

    def _choice(self, body: dict[str, Any], text: str) -> dict[str, Any]:
        """Each word is a token."""
        chat, tokens = "messages" in body, re.findall(r"\s*\S+|\s+", text)
        choice = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
        if not (self.log_probs and body.get("logprobs")):
            return choice
        count = body.get("top_logprobs", 0) if chat else body["logprobs"]
        others = [(f" other{rank}", -1.0 - rank) for rank in range(1, count)]
        tops = [[(token, LOG_PROB), *others][:count] for token in tokens]
        if chat:
            content = [entry(t, LOG_PROB, top) for t, top in zip(tokens, tops, strict=True)]
            return choice | {"logprobs": {"content": content}}
        lists = {"token_logprobs": [LOG_PROB] * len(tokens), "top_logprobs": list(map(dict, tops))}
        return choice | {"logprobs": {"tokens": tokens, **lists}}


def entry(token: str | bytes, log_prob: float, top=None) -> dict[str, Any]:
    """A token of the chat protocol, with alternatives given as (token, log-probability)."""
    data = token if isinstance(token, bytes) else token.encode()
    fields = {"token": data.decode(errors="replace"), "logprob": log_prob, "bytes": list(data)}
    return fields if top is None else fields | {"top_logprobs": [entry(*pair) for pair in top]}


@contextmanager
def stand_in(reply: Callable[[Request], Any], **settings: Any) -> Iterator[StandIn]:
    """A running `StandIn` with these settings."""
    state = StandIn(reply, **settings)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            listing = {"object": "list", "data": [{"id": state.model, "owned_by": state.owner}]}
            self.send(Raw(body=json.dumps(listing).encode()))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = Request(self.path, body, self.headers["Authorization"], monotonic())
            state._open.append(request)
            state.peak = max(state.peak, len(state._open))
            response = state.respond(request)
            sleep(max(0.0, request.time + state.delay - monotonic()))
            state._open.pop()
            self.send(response)

        def send(self, raw):
            error = json.dumps({"error": {"message": raw.message}}).encode()
            data = error if raw.body is None else raw.body
            self.send_response(raw.status)
            headers = {"Content-Type": "application/json", "Content-Length": str(len(data))}
            for name, value in (headers | raw.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        def handle(self):
            with suppress(ConnectionError):  # the client gave up
                super().handle()

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024

    with Server(("127.0.0.1", 0), Handler) as server:
        state.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield state
        finally:
            state.closed.set()
            server.shutdown()
