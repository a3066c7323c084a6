"""A local model behind the OpenAI chat protocol, so that a notebook needs no account.

Like many hosted models, it gives text and no probabilities.
"""

import json
import threading
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby
from queue import SimpleQueue

import bayes_uq as bq


def serve(lm):
    """Serve `lm` on this machine alone, until Python exits. It returns the base URL."""
    waiting = SimpleQueue()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            waiting.put((body, choices := Future()))
            reply = json.dumps({"choices": choices.result()}).encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    server = Server(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    threading.Thread(target=_answer, args=(lm, waiting), daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1"


def _answer(lm, waiting):
    """Take all the requests that wait, since many together are much faster than one by one."""

    def settings(request):
        body, _ = request
        return body.get("temperature", 1), body.get("n", 1), body.get("max_tokens", 32)

    while True:
        requests = [waiting.get() for _ in range(max(waiting.qsize(), 1))]
        for (temperature, count, most), alike in groupby(sorted(requests, key=settings), settings):
            bodies, futures = zip(*alike, strict=True)
            rows = [{"messages": body["messages"], "id": body.get("seed")} for body in bodies]
            sampling = {"temperature": temperature, "samples": count} if temperature else {}
            try:
                made = bq.generate(lm, rows, max_new_tokens=most, **sampling)
            except bq.InputError as error:
                for future in futures:
                    future.set_exception(error)
                continue
            for future, (answer, samples) in zip(futures, made, strict=True):
                future.set_result([*map(_choice, samples or [answer])])


def _choice(completion):
    finish = "length" if completion.truncated else "stop"
    return {"message": {"content": completion.text}, "finish_reason": finish}
