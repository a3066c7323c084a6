"""Seconds a question for bayes_uq and its peers, side by side: warm, the same dtype and prompts.

Run it on an idle machine. bayes_uq is timed just before and just after each peer, and the mean is
reported, since a shared machine's speed drifts. docs/speed.md says how to install the peers.
"""

import argparse
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.error import URLError
from urllib.request import Request, urlopen

import jax
import jax.numpy as jnp

import bayes_uq as bq
from bayes_uq.api.loading import engines_for
from bayes_uq.scoring.settings import DEFAULT_MODEL
from experiments.runner import Experiment, arguments
from experiments.workloads import load_workloads

PEERS = Path(__file__).parent / "peers"
SAMPLES, MAX_NEW_TOKENS = 10, 20
Rows = list[dict]


def per_row(job: Callable[[Rows], object], rows: Rows) -> float:
    began = time.perf_counter()
    job(rows)
    return (time.perf_counter() - began) / len(rows)


def compare(
    ours: Callable[[Rows], object], peer: Callable[[Rows], float], rows: Rows, warm_up: Rows
) -> dict:
    ours(warm_up)
    before, theirs, after = per_row(ours, rows), peer(rows), per_row(ours, rows)
    return {"ours": (before + after) / 2, "peer": theirs, "before": before, "after": after}


def run_peer(python: Path, script: str, options: list[str], rows: Rows) -> dict:
    """The timings that a script in `peers` prints."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in").write_text("".join(f"{json.dumps(r)}\n" for r in rows))
        command = [python.absolute(), PEERS / script, "in", *options, "--model", DEFAULT_MODEL]
        printed = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(printed.splitlines()[-1])


def torch_peer(options: argparse.Namespace, script: str, flags: list[str], rows: Rows) -> float:
    flags = [*flags, "--dtype", options.dtype]
    timing = run_peer(options.peer_python, script, flags, rows[: options.peer_rows])
    return timing["total"] / timing["rows"]


@contextmanager
def llama_server(binary: Path, gguf: Path) -> Iterator[str]:
    """A server on loopback with a slot for each continuation of three questions; its address."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = f"-t {os.cpu_count()} -np 33 -c 8192 -kvu --host 127.0.0.1 --port {port}".split()
    with subprocess.Popen([binary, "-m", gguf, *options], stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                try:
                    urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
                    break
                except URLError:
                    time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1/completions"
        finally:
            server.terminate()


def llama_peer(options: argparse.Namespace, in_flight: int, warm_up: Rows, rows: Rows) -> float:
    def answer(url: str, row: dict) -> None:
        body = {"prompt": row["prompt"], "max_tokens": MAX_NEW_TOKENS, "stop": ["\n"]}
        body |= {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
        for sampling in ({"temperature": 0}, {"temperature": 1, "n": SAMPLES}):
            data, headers = json.dumps(body | sampling), {"Content-Type": "application/json"}
            with urlopen(Request(url, data.encode(), headers), timeout=600) as reply:
                reply.read()

    with (
        llama_server(options.llama_server, options.gguf) as url,
        ThreadPoolExecutor(in_flight) as pool,
    ):
        list(pool.map(partial(answer, url), warm_up[-3:]))
        return per_row(lambda rows: list(pool.map(partial(answer, url), rows)), rows)


def peak_flops(dtype: jnp.dtype) -> float:
    """The best rate of a large matrix product."""
    a = jnp.ones((2048, 2048), dtype)
    product = jax.jit(partial(jnp.dot, preferred_element_type=jnp.float32))
    best = min(per_row(lambda _: product(a, a).block_until_ready(), [{}]) for _ in range(30))
    return 2 * len(a) ** 3 / best


def share_of_peak(lm: bq.LanguageModel, generate: Callable[[Rows], object], rows: Rows) -> dict:
    """Counts the blocks' matrix products on distinct tokens: no padding, attention or head."""
    engine, dtype = engines_for(lm).centre, lm.embed.tokens.dtype
    before = peak_flops(dtype)
    counted, seconds = engine.tokens_computed, per_row(generate, rows)
    tokens = (engine.tokens_computed - counted) / len(rows)
    flops = 2 * tokens * sum(weight.size for weight in jax.tree.leaves(lm.layers)) / seconds
    return {"tokens": tokens, "flops": flops, "peak": max(before, peak_flops(dtype))}


def main(options: argparse.Namespace) -> None:
    title, workloads = f"speed_{options.dtype}", load_workloads(options.data)
    few, passages = workloads["few-shot"][: options.rows], workloads["passages"][: options.passages]
    experiment, warm_up = Experiment(title, options), workloads["warm-up"]
    lm = bq.load(dtype=options.dtype)
    common = {"stop": "\n", "max_new_tokens": MAX_NEW_TOKENS, "seed": options.seed}
    generate = partial(bq.generate, lm, samples=SAMPLES, **common)
    score = partial(bq.score, lm, samples=SAMPLES, nli_input="answers", **common)
    polygraph = partial(torch_peer, options, "polygraph.py")
    llama = partial(llama_peer, options, 3, warm_up)

    def decomposition() -> dict:
        def answered(rows: Rows) -> Rows:
            found = bq.generate(lm, rows, **common)
            return [row | {"answer": g.answer.text} for row, g in zip(rows, found, strict=True)]

        parts = ["total", "aleatoric", "epistemic"]
        ours = partial(bq.score, lm, posterior="dropout", members=8, scores=parts, **common)
        where, rate = lm.dropout_defaults()
        flags = ["--rate", str(rate), "--where", *where]
        peer = partial(torch_peer, options, "dropout_passes.py", flags)
        return compare(ours, peer, answered(few), answered(warm_up))

    def against(ours: Callable, peer: Callable, rows: Rows) -> Callable[[], dict]:
        return partial(compare, ours, peer, rows, warm_up)

    flags = ["out"]
    jobs = {
        ("few-shot, all scores", "LM-Polygraph"): against(score, partial(polygraph, flags), few),
        ("passages, all scores", "LM-Polygraph"): against(
            score, partial(polygraph, [*flags, "--batch-size", "8"]), passages
        ),
        ("few-shot, generation", "llama-server"): against(generate, llama, few),
        ("passages, generation", "llama-server"): against(generate, llama, passages),
        ("few-shot, one question at a time", "llama-server"): against(
            lambda rows: [generate([row]) for row in rows],
            partial(llama_peer, options, 1, warm_up),
            few[: options.peer_rows],
        ),
        ("few-shot, token decomposition over 8 members", "transformers"): decomposition,
    }
    table = []
    for (job, peer), measure in jobs.items():
        experiment.measure(job, measure)
        if found := experiment.cells.get(job):
            ours, theirs = found["ours"], found["peer"]
            table.append([job, f"{ours:.3f}", peer, f"{theirs:.3f}", f"{theirs / ours:.1f}×"])
    experiment.table(title, ["job", "bayes_uq", "peer", "its time", "speed-up"], table)

    table = []
    for name, rows in (("few-shot", few), ("passages", passages)):
        experiment.measure(f"{name}, share of peak", share_of_peak, lm, generate, rows)
        if found := experiment.cells.get(f"{name}, share of peak"):
            tokens, flops, peak = found["tokens"], found["flops"] / 1e9, found["peak"] / 1e9
            table.append(
                [name, f"{tokens:.0f}", f"{flops:.0f}", f"{peak:.0f}", f"{flops / peak:.0%}"]
            )
    header = ["generation", "tokens a question", "useful GFLOP/s", "peak GFLOP/s", "share"]
    experiment.table(f"peak_{options.dtype}", header, table)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--dtype", default="bfloat16", help="float32 where bfloat16 is emulated")
    parser.add_argument("--rows", type=int, default=256, help="few-shot questions")
    parser.add_argument("--passages", type=int, default=32)
    parser.add_argument("--peer-rows", type=int, default=32, help="the first, for the slow peers")
    parser.add_argument("--peer-python", type=Path, help="a Python with torch and lm-polygraph")
    parser.add_argument("--llama-server", type=Path, help="the binary, built for this machine")
    parser.add_argument("--gguf", type=Path, help="from experiments/peers/smollm_to_gguf.py")
    main(parser.parse_args())
