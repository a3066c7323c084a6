"""Wall time and peak memory of whole commands, with the models downloaded already (Unix only)."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from experiments.runner import ROOT, Experiment, arguments

README_COMMAND = ["score", "examples/questions.jsonl", "--posterior", "dropout"]
TINY = ["--model", "tests/data/checkpoints/smollm2", "--nli", "tests/data/checkpoints/deberta-v3"]
TINY += ["--system", ""]


def run(command: list[str], cache: str, repeats: int) -> dict:
    """The median seconds, and the largest resident memory in GB."""
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    seconds, kilobytes = [], []
    for _ in range(repeats):
        began, program = time.perf_counter(), Path(sys.executable).with_name("bayes-uq")
        process = subprocess.Popen(
            [program, *command], cwd=ROOT, env=environment, stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"bayes-uq {' '.join(command)} failed.")
        seconds.append(time.perf_counter() - began)
        kilobytes.append(usage.ru_maxrss / (1024 if sys.platform == "darwin" else 1))
    return {"seconds": statistics.median(seconds), "gigabytes": max(kilobytes) * 1024 / 1e9}


def many_rows(count: int, cache: str) -> dict:
    """The default scores of a tiny model, on questions that all differ."""
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "questions.txt"), Path(folder, "scored.jsonl")
        source.write_text("".join(f"Who is {number}?\n" for number in range(count)))
        command = ["score", str(source), *TINY, "--samples", "2", "--max-new-tokens", "2"]
        run([*command, "--limit", "500"], cache, 1)  # so that compiling is in neither peak
        return {"gigabytes": run([*command, "--out", str(out)], cache, 1)["gigabytes"]}


def main(options: argparse.Namespace) -> None:
    experiment = Experiment("startup", options)
    with tempfile.TemporaryDirectory() as cache:
        experiment.measure("`--help`", run, ["score", "--help"], cache, 5)
        cold, warm = "README command, first run", "README command, later runs"
        experiment.measure(cold, run, README_COMMAND, cache, 1)
        if experiment.wants(warm) and not any(Path(cache).iterdir()):
            run(README_COMMAND, cache, 1)
        experiment.measure(warm, run, README_COMMAND, cache, 2)
        halved = [*README_COMMAND, "--dtype", "bfloat16"]
        experiment.measure("the same with `--dtype bfloat16`, first run", run, halved, cache, 1)
        for count in (5_000, 50_000):
            experiment.measure(f"{count:,} rows", many_rows, count, cache)
    long = [name for name in experiment.cells if name.endswith("rows")]
    rows = [[name, f"{experiment.cells[name]['gigabytes']:.2f}"] for name in long]
    experiment.table("flat_memory", ["input", "peak memory, GB"], rows)
    rows = [  # a child's peak starts at this process's size, which is more than `--help` takes
        [name, f"{found['seconds']:.1f}", "" if "help" in name else f"{found['gigabytes']:.2f}"]
        for name, found in experiment.cells.items()
        if name not in long
    ]
    experiment.table("startup", ["command", "seconds", "peak memory, GB"], rows)


if __name__ == "__main__":
    main(arguments(__doc__).parse_args())
