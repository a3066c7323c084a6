"""Training steps and predictions beside the torch libraries. See docs/posterior_speed.md.

Run it on an idle machine. bayes_uq is timed just before and just after the peers, and the mean is
reported, since a shared machine's speed drifts.
"""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

import bayes_uq as bq
from bayes_uq.api.loading import keep_compiled_programs
from bayes_uq.devices.precision import choose_dtype
from bayes_uq.models.checkpoint import open_checkpoint
from bayes_uq.models.encoder_families import load_encoder
from experiments.runner import Experiment, arguments
from experiments.uci import read_table

PEER = Path(__file__).parent / "peers" / "torch_posteriors.py"
MODEL, CLASSES, BATCH, LENGTH = "sentence-transformers/all-MiniLM-L6-v2", 4, 16, 32
RANK, MEMBERS, LAPLACE_BATCHES, SIZE = 8, 8, 4, 10_000
INDUCING, GP_BATCH, GP_MEMBERS = 100, 256, 100
BURST = 0.5  # seconds for which a call is repeated
DTYPE = choose_dtype(None).name  # where bfloat16 is emulated, nobody's best dtype is bfloat16
LINEAR = ("*_proj", "pooler", "head")
KEY = jax.random.key(0)
IDS = np.random.default_rng(0).integers(1000, 20_000, (BATCH, LENGTH), np.int32)
LABELS = np.arange(BATCH, dtype=np.int32) % CLASSES


class Case(NamedTuple):
    """A method, the peers that have it, and which jobs are compared."""

    title: str
    method: Any
    peers: tuple[str, ...]
    jobs: tuple[str, ...] = ("train", "predict")
    target: int = 2


CASES = {
    "lora": Case("Plain LoRA", bq.deep_ensemble(1, rank=RANK), ("PEFT",), ("train",)),
    "dropout_lora": Case("MC dropout, LoRA", bq.mc_dropout(rank=RANK), ("PEFT",)),
    "dropout": Case("MC dropout, all layers", bq.mc_dropout(0.1, where=LINEAR), ("probly",)),
    "ensemble_lora": Case("Ensemble, LoRA", bq.deep_ensemble(MEMBERS, rank=RANK), ("PEFT",)),
    "ensemble_head": Case(
        "Ensemble, head", bq.deep_ensemble(MEMBERS, on="head"), ("probly",), ("predict",)
    ),
    "variational_lora": Case(
        "Variational, LoRA", bq.variational(estimator="draws", rank=RANK), ("posteriors",)
    ),
    "variational": Case(
        "Variational, all layers",
        bq.variational(estimator="draws", where=LINEAR),
        ("probly", "posteriors", "bayesian-torch"),
    ),
    "flipout": Case(
        "Flipout, all layers", bq.variational(where=LINEAR), ("bayesian-torch",), ("train",)
    ),
    "sghmc_lora": Case(
        "SGHMC, LoRA",
        bq.mcmc(rank=RANK, chains=1, draws=1, step_size=1e-6),
        ("posteriors",),
        ("train",),
    ),
    "laplace_head": Case(
        "Laplace, head", bq.laplace(structure="kronecker", prior_std=1.0), ("laplace-torch",)
    ),
    "laplace_lora": Case("Laplace, LoRA", bq.laplace(rank=RANK, prior_std=1.0), ("laplace-torch",)),
    "deep_gp": Case("Deep GP", bq.deep_gp(2, inducing=INDUCING), ("GPyTorch",), target=5),
}


@cache
def classifier() -> nnx.Module:
    checkpoint = open_checkpoint(MODEL)
    return load_encoder(checkpoint, num_labels=CLASSES, key=KEY, dtype=DTYPE)


def seconds(call: Callable[[], Any]) -> float:
    """The median of the calls that fill a burst, after one to warm up."""
    jax.block_until_ready(call())
    times: list[float] = []
    while not times or sum(times) < BURST:
        began = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return float(np.median(times))


def step_seconds(fit: Callable[..., Any], steps: int) -> float:
    """Within `fit`: the median of the last three of four stretches of this many steps."""
    times: list[float] = []
    fit(steps=4 * steps, report_every=steps, report=lambda _: times.append(time.perf_counter()))
    return float(np.median(np.diff(times))) / steps


def ours(name: str, job: str, table: np.ndarray) -> Callable[[], float]:
    """A function that times the job."""
    method, options = CASES[name].method, {"key": KEY, "progress": False}
    if name == "deep_gp":
        posterior = bq.wrap(nnx.Linear(table.shape[1] - 1, 1, rngs=nnx.Rngs(0)), method)
        x, y = table[:, :-1], table[:, -1:]
        fit = partial(bq.fit, posterior, (x, y), likelihood="gaussian", batch_size=GP_BATCH)
        if job == "train":
            return partial(step_seconds, partial(fit, **options), 50)
        predict = partial(bq.predict_gaussian, fit(steps=50, **options), x[:GP_BATCH])
        return partial(seconds, partial(predict, key=KEY, members=GP_MEMBERS))

    posterior = bq.wrap(classifier(), method)
    options |= {"likelihood": "categorical", "batch_size": BATCH, "optimizer": optax.adam(1e-5)}
    data = np.tile(IDS, (LAPLACE_BATCHES, 1)), np.tile(LABELS, LAPLACE_BATCHES)
    fit = partial(bq.fit, posterior, data, size=SIZE, **options)
    if name.startswith("laplace"):
        if job == "train":
            return partial(seconds, lambda: fit(steps=0).params)
        posterior = fit(steps=0)
    elif job == "train":
        return partial(step_seconds, fit, 1)
    return partial(seconds, partial(bq.predict, posterior, IDS, key=KEY, members=MEMBERS))


def compare(name: str, job: str, table: np.ndarray, worker: subprocess.Popen) -> dict[str, Any]:
    assert worker.stdin and worker.stdout
    timer, peers = ours(name, job, table), {}
    before = timer()
    for peer in CASES[name].peers:
        print(peer, name, job, file=worker.stdin, flush=True)
        peers[peer] = json.loads(worker.stdout.readline())
    after = timer()
    return {"ours": (before + after) / 2, "before": before, "after": after, "peers": peers}


def head_cost(method: Any) -> dict[str, float]:
    """Eight members of a head against one compiled pass of the plain model, call by call."""
    model, posterior = classifier(), bq.wrap(classifier(), method)
    if isinstance(method, type(bq.laplace())):
        posterior = bq.fit(posterior, (IDS, LABELS), likelihood="categorical", key=KEY, steps=0)
    graph, state = nnx.split(model)
    plain = partial(jax.jit(lambda state, ids: nnx.merge(graph, state)(ids)), state, IDS)
    members = partial(bq.predict, posterior, IDS, key=KEY, members=MEMBERS)
    times = np.empty((12, 2))
    for place in np.ndindex(times.shape):
        began = time.perf_counter()
        jax.block_until_ready((plain, members)[place[1]]())
        times[place] = time.perf_counter() - began
    return dict(zip(("plain", "members"), np.median(times[1:], 0), strict=True))


def memory(name: str, members: int) -> dict[str, int]:
    """The bytes that XLA allocates to predict one input of eight tokens."""
    method = CASES[name].method
    if name.startswith("ensemble"):
        method = bq.deep_ensemble(members, on=method.on, rank=method.rank)
    predict = jax.jit(partial(bq.predict, key=KEY, members=members), keep_unused=True)
    found = predict.lower(bq.wrap(classifier(), method), IDS[:1, :8]).compile().memory_analysis()
    return {"held": found.argument_size_in_bytes, "scratch": found.temp_size_in_bytes}


HEADS = {
    "Ensemble": CASES["ensemble_head"].method,
    "Laplace": CASES["laplace_head"].method,
    "SNGP": bq.sngp(on="head"),
    "Deep GP": bq.deep_gp(on="head"),
}
MEMORY = dict.fromkeys(("dropout", "ensemble_lora", "ensemble_head"), (1, 64))


def report(experiment: Experiment) -> None:
    cells = experiment.cells
    for job in ("train", "predict"):
        rows = []
        for name, case in CASES.items():
            if cell := cells.get(f"{name}/{job}"):
                best, peer, dtype = min(
                    (value, peer, dtype)
                    for peer, times in cell["peers"].items()
                    for dtype, value in times.items()
                )
                ratio, times = best / cell["ours"], [f"{1e3 * t:.1f}" for t in (cell["ours"], best)]
                verdict = _verdict(ratio >= case.target)
                rows.append([case.title, *times, f"{peer}, {dtype}", f"{ratio:.2f}×", verdict])
        header = ["Method", "bayes_uq", "Peer", "Fastest peer", "Speed-up", "Target"]
        experiment.table(f"posterior-{job}", header, rows)
    rows = []
    for title in HEADS:
        if cell := cells.get(f"head/{title}"):
            ratio = cell["members"] / cell["plain"]
            times = [f"{1e3 * cell[part]:.1f}" for part in ("plain", "members")]
            rows.append([title, *times, f"{ratio:.2f}×", _verdict(ratio < 1.2)])
    experiment.table("posterior-heads", ["Head", "Plain", "8 members", "Cost", "Target"], rows)
    rows = [
        [CASES[name].title, members, *(f"{size / 1e6:.1f}" for size in cell.values())]
        for name, counts in MEMORY.items()
        for members in counts
        if (cell := cells.get(f"memory/{name}/{members}"))
    ]
    experiment.table("posterior-memory", ["Method", "Members", "Weights", "Scratch"], rows)


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--peer-python", type=Path, required=True)
    options = parser.parse_args()
    if options.data is None:
        parser.error("--data is required")
    experiment = Experiment("training_speed", options)
    keep_compiled_programs()
    rows = read_table(options.data / "uci_kin8nm").rows
    table = np.float32((rows - rows.mean(0)) / rows.std(0))
    settings = {name.lower(): v for name, v in globals().items() if type(v) in (int, float, str)}
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "table.npy"), table)
        settings |= {"table": str(path), "columns": table.shape[1] - 1}
        command = [options.peer_python.absolute(), PEER, json.dumps(settings)]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as worker:
            assert worker.stdout
            versions = json.loads(worker.stdout.readline())  # also waits for its imports
            experiment.measure("versions", dict, versions)
            for name, case in CASES.items():
                for job in case.jobs:
                    experiment.measure(f"{name}/{job}", compare, name, job, table, worker)
    for title, method in HEADS.items():
        experiment.measure(f"head/{title}", head_cost, method)
    for name, counts in MEMORY.items():
        for members in counts:
            experiment.measure(f"memory/{name}/{members}", memory, name, members)
    report(experiment)


if __name__ == "__main__":
    main()
