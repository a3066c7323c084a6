"""Each score that LM-Polygraph also has, end to end, on the same few-shot questions.

bayes_uq makes a whole run for each score. The peer runs once, and each score is charged for the
stages that it needs. Both are warm and in the same dtype. Run it on an idle machine.
"""

import argparse
from functools import partial
from pathlib import Path

import bayes_uq as bq
from bayes_uq.scoring.planning import closure
from experiments.runner import Experiment, arguments
from experiments.speed import MAX_NEW_TOKENS, per_row, run_peer
from experiments.workloads import load_workloads

PEER = "LM-Polygraph"


def main(options: argparse.Namespace) -> None:
    experiment, workloads = Experiment("score_speed", options), load_workloads(options.data)
    rows = workloads["few-shot"][: options.rows]
    flags = ["out", "--dtype", options.dtype, "--every-score"]
    experiment.measure(PEER, run_peer, options.peer_python, "polygraph.py", flags, rows)
    peer = experiment.cells[PEER]
    common = {"stop": "\n", "max_new_tokens": MAX_NEW_TOKENS, "seed": options.seed}
    score = partial(bq.score, bq.load(dtype=options.dtype), nli_input="answers", **common)
    score(workloads["few-shot"][-options.rows :], scores=list(peer["each"]))

    table = []
    for name, seconds in peer["each"].items():
        experiment.measure(name, per_row, partial(score, scores=[name]), rows)
        if ours := experiment.cells.get(name):
            sampled = "no" if closure([name]).keys().isdisjoint(("samples", "draws")) else "yes"
            theirs = seconds / peer["rows"]
            table.append([f"`{name}`", sampled, f"{ours:.3f}", f"{theirs:.2f}", theirs / ours])
    table.sort(key=lambda row: (row[1], -row[-1]))
    header = ["score", "samples", "bayes_uq", PEER, "speed-up"]
    experiment.table("score_speed", header, ([*row[:-1], f"{row[-1]:.1f}×"] for row in table))


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--dtype", default="bfloat16", help="float32 where bfloat16 is emulated")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--peer-python", type=Path, help="a Python with torch and lm-polygraph")
    main(parser.parse_args())
