"""The guarantees over seeded resamples of known populations, and the time that `evaluate` takes."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
from scipy.special import expit, softmax
from scipy.stats import norm

import bayes_uq as bq
from bayes_uq.evaluation.fitting import fit_threshold
from experiments.runner import Experiment, arguments

RISK, COVERAGE = 0.1, 0.9
POPULATION = 20_000
# The log-odds of error, from two standard normal scores.
ERRORS = {
    "informative": lambda a, b: 1.5 * a + b - 1.5,
    "useless, 10.1% wrong": lambda a, b: 0 * a + np.log(0.101 / 0.899),
}


def abstention(population: str, rows: int, resamples: int, seed: int) -> dict:
    """Fit the model and its threshold on each resample, and judge them on the whole population."""
    random, outcomes = np.random.default_rng(seed), []
    a, b = random.normal(size=(2, POPULATION))
    error, asked = expit(ERRORS[population](a, b)), {"risk": RISK, "confidence": 0.95}
    for number, drawn in enumerate(random.integers(POPULATION, size=(resamples, rows))):
        data = {"a": a[drawn], "b": b[drawn]}, random.random(rows) > error[drawn], np.arange(rows)
        model, threshold, _ = fit_threshold(*data, seed=number, **asked)
        if model is not None:
            given = model({"a": a, "b": b}) <= threshold
            outcomes.append((error[given].mean(), given.mean()))
    risks, shares = np.reshape(outcomes, (-1, 2)).T
    return {
        "found": len(risks) / resamples,
        "broken": (risks > RISK).sum() / resamples,
        "answered": shares.mean() if len(shares) else 0,
    }


def sets(method: str, resamples: int, seed: int) -> dict:
    """Ten classes, and a model that is twice as bold as it should be."""
    random, outcomes = np.random.default_rng(seed), []
    for _ in range(resamples):
        logits = random.normal(0, 2, (120, 10))
        labels, stated = (logits + random.gumbel(size=(120, 10))).argmax(1), softmax(2 * logits, 1)
        fitted = bq.conformal_sets(stated[:99], labels[:99], coverage=COVERAGE, method=method)
        truths = zip(softmax(logits[99:], 1), fitted(stated[99:]), strict=True)
        outcomes += [(truth[found].sum(), len(found)) for truth, found in truths]
    return dict(zip(("coverage", "size"), np.mean(outcomes, 0), strict=True))


def intervals(scaled: bool, resamples: int, seed: int) -> dict:
    """Noise that varies by row, and a model whose std is a third of it."""
    random, outcomes, mean = np.random.default_rng(seed), [], np.zeros(99)
    for _ in range(resamples):
        seen, new = random.lognormal(0, 0.7, (2, 99))
        std = seen / 3 if scaled else None
        fitted = bq.conformal_intervals(mean, random.normal(0, seen), std=std, coverage=COVERAGE)
        low, high = fitted(mean, new / 3 if scaled else None)
        outcomes.append((np.mean(norm.cdf(high / new) - norm.cdf(low / new)), np.mean(high - low)))
    return dict(zip(("coverage", "size"), np.mean(outcomes, 0), strict=True))


def write_scored(path: Path, rows: int, seed: int) -> None:
    """Invented records with 30 scores, three of them probabilities, ten samples and details."""
    random = np.random.default_rng(seed)
    names = ["error_probability", "p_false", "p_wrong", "aleatoric", "epistemic"]
    names += [f"score_{number}" for number in range(25)]
    doubt = random.normal(size=rows)
    values = expit(doubt[:, None] + random.normal(size=(rows, 30)) * np.linspace(0.3, 2, 30))
    wrong, words = random.random(rows) < expit(doubt), random.integers(10**5, size=(rows, 3))
    with path.open("w") as file:
        for n, (right, other, third) in enumerate(words.tolist()):
            answer = f"item {other if wrong[n] else right}"
            record = {
                "question": f"Which item of the catalogue was filed under number {n}?",
                "answers": [f"item {right}"],
                "answer": f"The {answer}",
                "samples": [answer] * 6 + [f"item {third}"] * 4,
                "scores": dict(zip(names, values[n].tolist(), strict=True)),
                "score_details": {
                    "meanings": [0] * 6 + [1] * 4,
                    "tokens": [["The", -0.1], [" item", -0.5], [answer[4:], -1.2], ["", -0.01]],
                },
            }
            print(json.dumps(record), file=file)


def speed(rows: int, seed: int) -> dict:
    """The whole command, from its start, with and without the report."""
    with tempfile.TemporaryDirectory() as folder:
        scored, report = Path(folder, "scored.jsonl"), Path(folder, "report.html")
        write_scored(scored, rows, seed)
        command, found = [Path(sys.executable).with_name("bayes-uq"), "evaluate", scored], {}
        for name, more in {"seconds": [], "with_report": ["--report", report]}.items():
            start = time.perf_counter()
            subprocess.run([*command, "--json", *more], check=True, capture_output=True)
            found[name] = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
        sizes = {"file": scored.stat().st_size, "report": report.stat().st_size, "peak": peak}
        return found | {name: size / 1e6 for name, size in sizes.items()}


def main(options: argparse.Namespace) -> None:
    experiment, shared = Experiment("evaluation", options), (options.resamples, options.seed)
    table = []
    for population, rows in product(ERRORS, (500, 2000)):
        experiment.measure(
            cell := f"risk {population} {rows}", abstention, population, rows, *shared
        )
        if found := experiment.cells.get(cell):
            table.append([population, rows, *(f"{share:.1%}" for share in found.values())])
    header = ["scores", "rows", "a threshold is found", "its risk is over 10%", "answers given"]
    experiment.table("abstention", header, table)

    table = []
    for cell, function, setting in [
        ("sets, smallest", sets, "smallest"),
        ("sets, adaptive", sets, "adaptive"),
        ("intervals", intervals, False),
        ("intervals with std", intervals, True),
    ]:
        experiment.measure(cell, function, setting, *shared)
        if found := experiment.cells.get(cell):
            table.append([cell, f"{found['coverage']:.1%}", f"{found['size']:.2f}"])
    experiment.table("conformal", ["method", "coverage", "classes, or width"], table)

    experiment.measure("speed", speed, options.rows, options.seed)
    if found := experiment.cells.get("speed"):
        times = [f"{found[name]:.1f} s" for name in ("seconds", "with_report")]
        sizes = [f"{found[name]:,.0f} MB" for name in ("file", "report", "peak")]
        header = ["rows × scores", "time", "with `--report`", "file", "report", "peak memory"]
        experiment.table("evaluate_speed", header, [[f"{options.rows:,} × 30", *times, *sizes]])


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--resamples", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=100_000, help="of the timed file")
    main(parser.parse_args())
