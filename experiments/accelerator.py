"""The tests and the benchmark on one GPU, at Llama-3-8B shapes with random weights.

It needs pytest-xdist, and for the peer torch and transformers. Nothing is downloaded. With
`--model toy` it runs anywhere, and its figures mean nothing.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

import bayes_uq as bq
from bayes_uq.api.loading import engines_for
from bayes_uq.generation.engine import Engine
from bayes_uq.generation.options import Sampling
from bayes_uq.generation.requests import Continuation, Request
from bayes_uq.models.language_model import LanguageModel
from experiments.random_llama import CONFIGS, random_llama, random_prompts
from experiments.runner import ROOT, Experiment, arguments

SAMPLES, MEMBERS = 10, 8
# Bytes and dense bfloat16 operations a second, from NVIDIA's data sheets for the SXM modules.
PEAKS = {"NVIDIA H100 80GB HBM3": (3.35e12, 989e12), "NVIDIA H200": (4.8e12, 989e12)}
PEER_BATCHES = {"greedy": [64, 128, 256], "samples": [8, 16, 32, 48]}
TESTS = ["devices/test_accelerator.py", "generation/test_engine.py", "generation/test_readout.py"]
TESTS += ["models", "measures", "layers", "posteriors/test_methods.py", "api/test_fine_tuning.py"]


def seconds(job: Callable[[], Any]) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def run_tests() -> dict:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not hub", "-n", "logical", "--tb=short"]
    shared = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    paths = [f"tests/{path}" for path in TESTS]
    run = subprocess.run([*command, *paths], cwd=ROOT, env=shared, capture_output=True, text=True)
    print(run.stdout, run.stderr)
    counts = re.findall(r"(\d+) (passed|failed|skipped|error)", run.stdout.splitlines()[-1])
    return {outcome: int(count) for count, outcome in counts}


class Benchmark:
    """Each method measures one cell. Every run gets new prompts, so none finds them cached."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.config, self.runs = options, CONFIGS[options.model], options.seed << 16

    @cached_property
    def lm(self) -> LanguageModel:
        return random_llama(self.config)

    def prompts(self, count: int, length: int) -> list[list[int]]:
        self.runs += 1
        return random_prompts(self.config, count, length, self.runs).tolist()

    def run(self, engine: Engine, count: int, length: int, samples: int, tokens: int) -> float:
        """Seconds for a greedy answer and some samples, which the members take turns at drawing."""
        draws = [Continuation(seed=(n,), member=n % engine.members) for n in range(samples)]
        asked = [
            Request(tuple(prompt), (Continuation(), *draws), tokens)
            for prompt in self.prompts(count, length)
        ]
        return seconds(lambda: list(engine.run(asked, Sampling())))

    def warm(self, *job: Any, repeats: int = 3) -> float:
        """The median of some runs, after one that compiles."""
        return float(np.median([self.run(*job) for _ in range(1 + repeats)][1:]))

    def transformers(self) -> dict:
        options = self.options
        job = {"config": self.config, "prompts": self.prompts(options.prompts, options.length)}
        job |= {"samples": SAMPLES, "tokens": options.tokens, "batches": PEER_BATCHES}
        command = [options.peer_python, ROOT / "experiments/peers/transformers_generate.py"]
        own = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        given = json.dumps(job).encode()
        run = subprocess.run(command, input=given, env=own, stdout=subprocess.PIPE, check=True)
        return json.loads(run.stdout.splitlines()[-1])

    def generation(self) -> dict:
        """Through `bq.generate`, from text to text."""
        options, lm = self.options, self.lm

        def job() -> float:
            prompts = self.prompts(options.prompts, options.length)
            rows = [{"prompt": " ".join(map(str, prompt))} for prompt in prompts]
            asked = {"samples": SAMPLES, "max_new_tokens": options.tokens}
            made: list[Any] = []
            taken = seconds(lambda: made.extend(bq.generate(lm, rows, **asked)))
            assert {len(c.ids) for g in made for c in (g.answer, *g.samples)} == {options.tokens}
            return taken

        cold, *warm = (job() for _ in range(3))
        return {"cold": cold, "runs": warm, "seconds": float(np.mean(warm))}

    def _block_weights(self) -> int:
        return sum(weight.size for weight in jax.tree.leaves(self.lm.layers))

    def prefill(self) -> dict:
        """The prompts and one token each. Only the causal half of attention is counted."""
        count, length, config = self.options.prompts, self.options.length, self.lm.config
        taken = self.warm(engines_for(self.lm).centre, count, length, 0, 1, repeats=2)
        attention = 2 * length * config.num_heads * config.head_dim * config.num_layers
        operations = count * length * (2 * self._block_weights() + attention)
        return {"seconds": taken, "operations_a_second": operations / taken}

    def decoding(self, count: int, samples: int) -> dict:
        """A step must read the blocks, the head and each cached token once."""
        engine, length, many = engines_for(self.lm).centre, self.options.length, self.options.tokens
        few = many // 4
        short, long = (self.warm(engine, count, length, samples, n) for n in (few, many))
        cached = count * (length + (1 + samples) * (few + many) / 2)
        size = 2 * (self._block_weights() + self.lm.output.lm_head.kernel.size)
        size += cached * engine.stacks[0].footprint.slot
        step = (long - short) / (many - few)
        return {"seconds_a_step": step, "bytes_a_second": size / step}

    def members(self, members: int) -> dict:
        """Adapters of rank 8 on every linear layer. Prompts times members stays the same."""
        options = self.options
        ensemble = bq.wrap(self.lm, bq.deep_ensemble(members, rank=8))
        normal = np.random.default_rng(0).standard_normal
        params = jax.tree.map(lambda w: 0.01 * normal(w.shape, np.float32), ensemble.params)
        engine = Engine(ensemble.updated(params=jax.device_put(params)), key=jax.random.key(0))
        count = options.prompts // 2 // members
        job = engine, count, options.length, SAMPLES, options.tokens
        return {"prompts": count, "seconds": self.warm(*job, repeats=1)}


def write_table(experiment: Experiment, options: argparse.Namespace) -> None:
    cells, rows = experiment.cells, []
    bandwidth, peak = PEAKS.get(jax.devices()[0].device_kind, (np.nan, np.nan))
    if {"generation", "transformers"} <= cells.keys():
        ours, theirs = cells["generation"]["seconds"], cells["transformers"]["seconds"]
        job = f"greedy and {SAMPLES} samples of {options.tokens} tokens, {options.prompts} prompts"
        rows.append([job, f"{ours:.1f} s; `transformers` {theirs:.1f} s", f"{theirs / ours:.1f}×"])
        rows.append(["the same, with compiling", f"{cells['generation']['cold']:.0f} s", ""])
    if "prefill" in cells:
        rate = cells["prefill"]["operations_a_second"]
        rows.append(["prefill", f"{rate / 1e12:.0f} TFLOP/s", f"{rate / peak:.0%} of the peak"])
    for name in (name for name in cells if name.startswith("decoding")):
        step, rate = cells[name]["seconds_a_step"], cells[name]["bytes_a_second"]
        rows.append([name, f"{1e3 * step:.1f} ms a step", f"{rate / bandwidth:.0%} of bandwidth"])
    if {"one member", "members"} <= cells.keys():
        one, many = cells["one member"], cells["members"]
        job = f"{MEMBERS} LoRA members on {many['prompts']} prompts; one on {one['prompts']}"
        times = f"{many['seconds']:.1f} s; {one['seconds']:.1f} s"
        rows.append([job, times, f"{many['seconds'] / one['seconds']:.2f}×"])
    if "tests" in cells:
        rows.append(["tests", ", ".join(f"{n} {what}" for what, n in cells["tests"].items()), ""])
    experiment.table("accelerator", ["job", "measured", "ratio"], rows)


def main(options: argparse.Namespace) -> None:
    experiment, benchmark = Experiment("accelerator", options), Benchmark(options)
    # Other processes go first: JAX takes most of the device's memory with its first array.
    experiment.measure("tests", run_tests)
    experiment.measure("transformers", benchmark.transformers)
    experiment.measure("one member", benchmark.members, 1)
    experiment.measure("members", benchmark.members, MEMBERS)
    experiment.measure("generation", benchmark.generation)
    experiment.measure("prefill", benchmark.prefill)
    experiment.measure("decoding one answer", benchmark.decoding, 1, 0)
    experiment.measure("decoding one prompt's 11", benchmark.decoding, 1, SAMPLES)
    experiment.measure("decoding 11 prompts' 121", benchmark.decoding, 11, SAMPLES)
    write_table(experiment, options)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--peer-python", type=Path, default=Path(sys.executable))
    parser.add_argument("--model", choices=CONFIGS, default="8B")
    parser.add_argument("--prompts", type=int, default=256)
    parser.add_argument("--length", type=int, default=512, help="of each prompt, in tokens")
    parser.add_argument("--tokens", type=int, default=32, help="of each answer and sample")
    main(parser.parse_args())
