"""Each application's command at two sizes, and BatchBALD beside baal's."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np
from scipy.special import entr, softmax

from bayes_uq.measures.acquisition import batch_bald
from experiments.runner import ROOT, Experiment, arguments, read_jsonl

SIZES = {"ood": 15000, "audit": 3000, "select": 3000, "clarify": 10}  # the larger of each
POOL, MEMBERS, CLASSES, PICKS, LABELLINGS = 5000, 20, 10, 10, 500
PROGRAM = "import sys; from bayes_uq.cli.main import main; sys.exit(main())"
PICKING = f"""import sys, jax, numpy
from bayes_uq.measures.acquisition import batch_bald
batch_bald(numpy.load(sys.argv[1]), {PICKS}, key=jax.random.key(0))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])"""


def command(options: argparse.Namespace, folder: Path, name: str, size: int) -> dict:
    def written(source: str, count: int, labels: int | None = None) -> Path:
        rows = np.random.default_rng(0).permutation(read_jsonl(options.data / f"{source}.jsonl"))
        rows = [
            r if n < (labels or count) else {"text": r["text"]} for n, r in enumerate(rows[:count])
        ]
        path = folder / source.replace("/", "-")
        path.with_suffix(".jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return path.with_suffix(".jsonl")

    source = "ambigqa/dev" if name == "clarify" else "clinc150/train"
    inputs = [written(source, size, size // 10 if name == "select" else None)]
    inputs += [written("clinc150/test", size * 11 // 30)] if name == "ood" else []
    start, out = time.perf_counter(), folder / f"{name}{size}.out"
    subprocess.run(
        [sys.executable, "-c", PROGRAM, name, *inputs, "--out", out], check=name != "clarify"
    )
    return {"seconds": time.perf_counter() - start, "records": len(out.read_bytes().splitlines())}


def saved_logits(folder: Path, pool: int) -> np.ndarray:
    random = np.random.default_rng(0)
    shared, own = (random.standard_normal((n, pool, CLASSES), np.float32) for n in (1, MEMBERS))
    np.save(folder / "logits.npy", logits := 2 * shared + 0.5 * own)
    return logits


def information(logits: np.ndarray) -> float:
    """A batch's mutual information with the members, from 20,000 sampled labellings."""
    p, random = softmax(logits.astype(float), -1), np.random.default_rng(0)
    below = p.cumsum(-1)[np.arange(20000) % MEMBERS, :, :-1]
    labels = (below < random.random((*below.shape[:2], 1))).sum(-1)
    beliefs = softmax(np.log(p[:, np.arange(p.shape[1]), labels]).sum(-1), 0)
    return np.log(MEMBERS) - entr(beliefs).sum(0).mean()


def beside_baal(options: argparse.Namespace, folder: Path) -> dict:
    logits, key = saved_logits(folder, POOL), jax.random.key(0)
    start = time.perf_counter()
    picks, _ = batch_bald(logits, PICKS, key=key, labellings=LABELLINGS)
    seconds = time.perf_counter() - start
    script = ROOT / "experiments" / "peers" / "baal_batch_bald.py"
    line = [options.peer_python, script, folder / "logits.npy", str(PICKS), str(LABELLINGS)]
    theirs = json.loads(subprocess.check_output(line).splitlines()[-1])
    return {
        "baal": [theirs["seconds"], information(logits[:, theirs["picks"]])],
        "`batch_bald`, first call": [seconds, information(logits[:, picks])],
    }


def memory(folder: Path) -> dict:
    saved_logits(folder, 100_000)
    peak = subprocess.check_output([sys.executable, "-c", PICKING, folder / "logits.npy"])
    return {"megabytes": int(peak) / 1024}


def main(options: argparse.Namespace, folder: Path) -> None:
    experiment = Experiment("application_speed", options)
    experiment.measure("baal", beside_baal, options, folder)
    experiment.measure("memory", memory, folder)
    for name, larger in SIZES.items():
        table = []
        for size in (larger // 10, larger):
            experiment.measure(f"{name} {size}", command, options, folder, name, size)
            if found := experiment.cells.get(f"{name} {size}"):
                rows = (
                    f"{size:,} to fit, {found['records']:,} to score"
                    if name == "ood"
                    else f"{size:,}"
                )
                table.append([rows, f"{found['seconds']:.1f}"])
        experiment.table(f"{name}_speed", ["rows", "seconds"], table)
    runs = experiment.cells.get("baal", {})
    table = [
        [k, f"{s:.2f}", f"{runs['baal'][0] / s:.1f}×", f"{nats:.2f}"]
        for k, (s, nats) in runs.items()
    ]
    experiment.table(
        "batch_bald", ["", "seconds", "speed", "the batch's information, in nats"], table
    )
    if found := experiment.cells.get("memory"):
        row = ["100,000", f"{found['megabytes']:.0f} MB"]
        experiment.table("batch_bald_memory", ["pool", "the process's peak memory"], [row])


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--peer-python", type=Path, help="one that has baal")
    with TemporaryDirectory() as temporary:
        main(parser.parse_args(), Path(temporary))
