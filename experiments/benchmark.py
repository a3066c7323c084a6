"""Which score finds wrong answers, on five question sets, and how much a calibration adds.

The scored rows are kept under `--work`, so a stopped run loses one row at most. A table is written
only once all of its cells are known.
"""

import argparse
import json
from collections import deque
from functools import cache
from pathlib import Path

import numpy as np

import bayes_uq as bq
from bayes_uq.api.files import score_file
from bayes_uq.evaluation.calibration import NAME, Calibration
from bayes_uq.evaluation.comparison import Evaluation
from bayes_uq.evaluation.metrics import as_confidence, ece
from bayes_uq.scoring.settings import DEFAULT_MODEL, Settings
from experiments.runner import Experiment, arguments, read_jsonl

# The rows that fit the calibration, and those that test it. Without the former it is cross-fitted.
SETS = {
    "sciq": ("dev", "test"),
    "triviaqa": ("train", "test"),
    "webquestions": ("train", "test"),
    "squad2": (None, "dev"),
    "xquad_de": (None, "test"),
}
COSTLY_SETS = ("sciq", "triviaqa")
# Those that LM-Polygraph has too, here as this library computes them for the same answers.
SHARED = (
    *("sequence_nll", "perplexity", "mean_token_entropy", "negative_pmi"),
    *("negative_conditional_pmi", "token_sar", "p_false", "predictive_entropy"),
    *("length_normalised_entropy", "semantic_entropy", "discrete_semantic_entropy"),
    *("cocoa_nll", "cocoa_mean_nll", "cocoa_entropy", "lexical_distance", "eigenscore"),
    *("num_semantic_sets", "soft_kernel_entropy", "semantic_sparsity"),
    *(
        measure + edge
        for measure in ("eigv", "degree", "eccentricity")
        for edge in ("", "_contradiction", "_jaccard")
    ),
)
SCORES = (
    *SHARED,
    *("mismatch_rate", "self_inconsistency", "observed_inconsistency"),
    *("answer_degree", "answer_degree_jaccard"),
)


class Benchmark:
    """Each method measures one cell."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.calibration = cache(self._calibration)

    def scored(self, name: str, split: str, kind: str = "main") -> Path:
        """The file of a split's first rows, scored as that kind of run scores them."""
        options = self.options
        rows, model, scores = {
            "main": (options.rows, options.model, SCORES),
            "costly": (options.costly_rows, options.model, "all"),
            "large": (options.rows, options.large_model, None),
        }[kind]
        options.work.mkdir(parents=True, exist_ok=True)
        source, out = (options.work / f"{name}-{split}-{kind}{s}.jsonl" for s in ("-rows", ""))
        chosen = read_jsonl(options.data / name / f"{split}.jsonl")[:rows]
        source.write_text("".join(f"{json.dumps(row)}\n" for row in chosen))
        settings = Settings(scores=scores, seed=options.seed, nli=options.nli, nli_input="answers")
        posterior = "dropout" if kind == "costly" else None
        with score_file(source, settings, model=model, posterior=posterior, out=out) as run:
            deque(run.records, maxlen=0)
        return out

    def _calibration(self, name: str) -> Calibration:
        fit, test = SETS[name]
        return bq.calibrate(self.scored(name, fit or test), gather="none", seed=self.options.seed)

    def main(self, name: str) -> dict:
        fit, test = SETS[name]
        calibration = self.calibration(name)
        if fit is None:  # its folds keep each passage's questions together
            return figures(calibration.evaluation)
        return figures(bq.evaluate(self.scored(name, test), calibration=calibration))

    def carried(self, source: str, name: str) -> dict:
        scored = self.scored(name, SETS[name][1])
        entry = bq.evaluate(scored, calibration=self.calibration(source))["scores"][NAME]
        return {metric: entry[metric] for metric in ("auroc", "ece")}

    def other(self, name: str, kind: str) -> dict:
        return figures(bq.evaluate(self.scored(name, SETS[name][1], kind)))


def figures(evaluation: Evaluation) -> dict:
    """What the tables need. The rows' probabilities and marks are for the pooled ECE."""
    entries, marked = evaluation["scores"], evaluation.marked
    found = {
        "accuracy": evaluation["accuracy"],
        "auroc": {name: entry["auroc"] for name, entry in entries.items()},
        "cost": {name: entry["cost"] for name, entry in entries.items()},
    }
    if NAME in entries:
        known = ~np.isnan(marked.scores[NAME])
        found["probabilities"] = " ".join(f"{p:.4f}" for p in marked.scores[NAME][known])
        found["correct"] = "".join(map(str, marked.correct[known].astype(int)))
    return found


def ranking(experiment: Experiment, table: str, cells: dict[str, str]) -> None:
    """Each score's AUROC on each set, the best mean first."""
    if not all(cell in experiment.cells for cell in cells.values()):
        return
    found = [experiment.cells[cell] for cell in cells.values()]
    # A score that is constant on a set is no better than chance there.
    aurocs = {n: [0.5 if f["auroc"][n] is None else f["auroc"][n] for f in found] for n in found[0]["auroc"]}
    rows = [
        [f"`{name}`", found[0]["cost"][name], *(f"{x:.3f}" for x in [*values, np.mean(values)])]
        for name, values in sorted(aurocs.items(), key=lambda item: -np.mean(item[1]))
    ]
    rows.append(["accuracy", "", *(f"{f['accuracy']:.0%}" for f in found), ""])
    experiment.table(table, ["score", "cost", *cells, "mean"], rows)


def calibration_table(experiment: Experiment, source: str) -> None:
    """`error_probability` against the best single score of each set, picked with hindsight."""
    cells, rows, gains, pooled = experiment.cells, [], [], ([], [])
    if not all(name in cells and (name == source or f"{source} on {name}" in cells) for name in SETS):
        return
    for name in SETS:
        aurocs, carried = cells[name]["auroc"], cells.get(f"{source} on {name}")
        best = max(SHARED, key=lambda score: aurocs[score] or 0)
        confidence = as_confidence(np.array(cells[name]["probabilities"].split(), float))
        correct = [*map(int, cells[name]["correct"])]
        pooled[0].extend(confidence)
        pooled[1].extend(correct)
        gains.append(aurocs[NAME] - aurocs[best])
        own = f"{aurocs[NAME]:.3f}", f"{gains[-1]:+.3f}", f"{ece(confidence, correct):.3f}"
        moved = "{auroc:.3f}, {ece:.3f}".format(**carried) if carried else ""
        rows.append([name, f"`{best}` {aurocs[best]:.3f}", *own, moved])
    rows.append(["mean; pooled", "", "", f"{np.mean(gains):+.3f}", f"{ece(*pooled):.3f}", ""])
    header = ["set", "best single score", f"`{NAME}`", "gain", "ECE", f"AUROC, ECE if fitted on {source}"]
    experiment.table("benchmark_calibration", header, rows)


def main(options: argparse.Namespace) -> None:
    experiment, benchmark, source = Experiment("benchmark", options), Benchmark(options), "sciq"
    for name in SETS:
        experiment.measure(name, benchmark.main, name)
        if name != source:
            experiment.measure(f"{source} on {name}", benchmark.carried, source, name)
    ranking(experiment, "benchmark", {name: name for name in SETS})
    calibration_table(experiment, source)
    for kind, names in {"costly": COSTLY_SETS, "large": [source]}.items():
        for name in names:
            experiment.measure(f"{kind} {name}", benchmark.other, name, kind)
        ranking(experiment, f"benchmark_{kind}", {name: f"{kind} {name}" for name in names})


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the scored rows")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--large-model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--nli", default=Settings.nli)
    parser.add_argument("--rows", type=int, default=500, help="of each split")
    parser.add_argument("--costly-rows", type=int, default=200, help="that get every score")
    main(parser.parse_args())
