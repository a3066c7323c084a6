"""Questions a second through an endpoint, beside the ideal rate and UQLM.

The server is the tests' stand-in, in a process of its own. It works on 32 requests at a time, for
200 ms each, and draws each sample from eight of the data set's answers. Run it on an idle machine.
"""

import argparse
import json
import multiprocessing
import random
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path

import bayes_uq as bq
from experiments.runner import Experiment, arguments, read_jsonl
from tests.stand_in import MODEL, Request, stand_in

DELAY, SLOTS, SAMPLES, POOL = 0.2, 32, 10, 8
SLOW_ROWS = 128  # where each sample takes a request
NLI = "cross-encoder/nli-deberta-v3-small"
PEER = Path(__file__).parent / "peers" / "uqlm_black_box.py"
PEER_SCORERS = {"mismatch_rate": "exact_match", "discrete_semantic_entropy": "semantic_negentropy"}


def serve(answers: list[str], choices: int, seed: int, parent: Connection) -> None:
    slots, chance = threading.Semaphore(SLOTS), random.Random(seed)

    def work(request: Request) -> None:
        with slots:
            time.sleep(DELAY)

    def reply(request: Request) -> str:
        pool = random.Random(request.text.removeprefix("Question: ")).sample(answers, POOL)
        weights = [1 / rank for rank in range(1, POOL + 1)]
        return pool[0] if request.greedy else chance.choices(pool, weights)[0]

    with stand_in(reply, screen=work, choices=choices) as server:
        parent.send(server.url)
        parent.recv()


@contextmanager
def server(answers: list[str], choices: int, seed: int) -> Iterator[str]:
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    process = context.Process(target=serve, args=(answers, choices, seed, there))
    process.start()
    there.close()
    try:
        yield here.recv()
    finally:
        process.kill()


def ours(url: str, questions: list[str], score: str) -> dict:
    """From a new endpoint with an empty cache, so the probe and the keeping of replies count."""
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        endpoint = bq.Endpoint(url, MODEL, concurrency=SLOTS, cache=cache)
        records = bq.score(
            endpoint, questions, samples=SAMPLES, scores=[score], nli=NLI, nli_input="answers"
        )
        seconds = time.perf_counter() - began
    assert all(record["scores"][score] is not None for record in records)
    return {"rows": len(records), "seconds": seconds, "calls": endpoint.usage.calls}


def theirs(python: Path, url: str, questions: list[str], score: str) -> dict:
    command = [python.absolute(), PEER, url, MODEL, PEER_SCORERS[score], NLI]
    asked = json.dumps(questions[:SLOW_ROWS]).encode()
    printed = subprocess.run(command, input=asked, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def main(options: argparse.Namespace) -> None:
    experiment, table = Experiment("endpoint_speed", options), []
    rows = read_jsonl(options.data / "sciq/test.jsonl")
    answers, questions = [row["answers"][0] for row in rows], [row["question"] for row in rows]

    def measure(score: str, choices: int, peer: bool) -> dict:
        asked = questions[: options.rows if choices > 1 else min(options.rows, SLOW_ROWS)]
        with server(answers, choices, options.seed) as url:
            if peer:
                return theirs(options.peer_python, url, asked, score)
            ours(url, [f"{question} Briefly." for question in asked[:40]], score)
            return ours(url, asked, score)

    for score, (n, choices) in product(PEER_SCORERS, {"honours": SAMPLES, "ignores": 1}.items()):
        # UQLM never sends `n`, so one timing of it serves for both.
        cells = {f"{score}, {n} n": (choices, False), f"{score}, UQLM": (SAMPLES, True)}
        for cell, inputs in cells.items():
            experiment.measure(cell, measure, score, *inputs)
        if all(cell in experiment.cells for cell in cells):
            rate, peer = (
                experiment.cells[c]["rows"] / experiment.cells[c]["seconds"] for c in cells
            )
            ideal = SLOTS / DELAY / (1 + SAMPLES // choices)
            figures = [f"{rate:.1f}", f"{rate / ideal:.0%}", f"{peer:.1f}", f"{rate / peer:.1f}×"]
            table.append([f"`{score}`", f"{n} `n`", *figures])
    header = ["score", "the server", "bayes_uq", "share of the ideal", "UQLM", "speed-up"]
    experiment.table("endpoint", header, table)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--peer-python", type=Path, help="a Python with uqlm and langchain-openai")
    main(parser.parse_args())
