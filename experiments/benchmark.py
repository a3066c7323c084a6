"""Which score finds wrong answers, on five question sets, and how much a calibration adds.

Each split's first rows are used. They are scored into `--work`, so a stopped run loses little, and
a run with more rows (and `--redo .`) scores only the new ones.
"""

import argparse
import json
from collections.abc import Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import bayes_uq as bq
from bayes_uq.api.files import score_file
from bayes_uq.evaluation import bootstrap
from bayes_uq.evaluation.calibration import NAME, Calibration
from bayes_uq.evaluation.metrics import as_confidence, ece
from bayes_uq.evaluation.result import Evaluation
from bayes_uq.records.rows import Row
from bayes_uq.scoring.settings import DEFAULT_MODEL, STATE, Settings
from bayes_uq.scoring.table import DEFAULTS
from experiments.runner import Experiment, arguments

# The rows that fit the calibration, and those that test it. Without the former it is cross-fitted.
SETS = {
    "sciq": ("dev", "test"),
    "triviaqa": ("train", "test"),
    "webquestions": ("train", "test"),
    "squad2": (None, "dev"),
    "xquad_de": (None, "test"),
}
SOURCE = "sciq"  # of the calibration that is carried over, and the large model's set
COSTLY_SETS = ("sciq", "webquestions")
# Those that LM-Polygraph has too, here as this library computes them for the same answers.
SHARED = (
    *("sequence_nll", "perplexity", "mean_token_entropy", "predictive_entropy"),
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
    *("answer_degree", "answer_degree_contradiction", "answer_degree_jaccard"),
    *("answer_eccentricity", "kernel_entropy", "num_meanings", "distinct_share"),
)
# Each is a run of its own over the same answers and samples.
COSTLY: dict[str, dict[str, Any]] = {
    "tokens": {
        "scores": ("negative_pmi", "negative_conditional_pmi", "token_sar", "ccp_complement")
    },
    "verdicts": {"scores": ("p_false", "p_false_with_samples")},
    "stated": {"scores": ("stated_doubt",), "max_reply_tokens": 32},
}
# What a calibration learns from.
INPUTS = {
    "all": SCORES,  # and the hidden state
    "all but the state": SCORES,
    "the defaults": tuple(name for name in DEFAULTS if name in SCORES),
    "the free ones": ("sequence_nll", "perplexity", "mean_token_entropy"),
}


class Benchmark:
    """Each public method measures one cell."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._scored, self._calibration = cache(self._score_split), cache(self._calibrate)

    def main(self, name: str) -> dict:
        fit, test = self._splits(name)
        found = {}
        for inputs in INPUTS:
            calibration = self._calibration(name, inputs)
            if fit is None:  # its folds keep each passage's questions together
                found[inputs] = calibration.evaluation.marked.scores[NAME]
            else:
                applied = map(calibration.apply, self._scored(name, test))
                found[inputs] = np.array([record["scores"][NAME] for record in applied], float)
        records = [
            record | {"scores": record["scores"] | {k: p[n] for k, p in found.items()}}
            for n, record in enumerate(self._scored(name, test))
        ]
        return figures(bq.evaluate(records), calibrated=list(INPUTS))

    def carried(self, name: str) -> dict:
        scored, calibration = self._scored(name, SETS[name][1]), self._calibration(SOURCE, "all")
        entry = bq.evaluate(scored, calibration=calibration)["scores"][NAME]
        return {metric: entry[metric] for metric in ("auroc", "ece")}

    def costly(self, name: str) -> dict:
        records = self._scored(name, SETS[name][1])[: self._options.costly_rows]
        shown = [*INPUTS["the free ones"], "semantic_entropy"]
        for run, asked in COSTLY.items():
            records = self._add(records, f"{name}-{run}", **asked)
            shown += asked["scores"]
        return figures(bq.evaluate(records, scores=shown))

    def large(self) -> dict:
        options, split = self._options, SETS[SOURCE][1]
        source, name = options.data / SOURCE / f"{split}.jsonl", f"{SOURCE}-{split}-large"
        return figures(bq.evaluate(self._score(source, name, options.large_rows, large=True)))

    def _splits(self, name: str) -> tuple[str | None, str]:
        fit, test = SETS[name]
        return fit if self._options.fit_rows else None, test

    def _calibrate(self, name: str, inputs: str) -> Calibration:
        fit, test = self._splits(name)
        scored = self._scored(name, fit or test)
        gather = STATE if inputs == "all" else "none"
        return bq.calibrate(scored, scores=INPUTS[inputs], gather=gather, seed=self._options.seed)

    def _score_split(self, name: str, split: str) -> list[Row]:
        options, fitting = self._options, split == SETS[name][0]
        rows = options.fit_rows if fitting else options.rows[list(SETS).index(name)]
        source = options.data / name / f"{split}.jsonl"
        return self._score(source, f"{name}-{split}-main", rows, scores=(*SCORES, STATE))

    def _add(self, records: list[Row], name: str, **asked: Any) -> list[Row]:
        """The records with more scores of the same answers and samples."""
        name = f"{name}-{len(records)}"
        source = self._options.work / f"{name}-rows.jsonl"
        kept = ("id", "question", "answer", "samples", "truncated")
        rows = ({key: record[key] for key in kept if key in record} for record in records)
        source.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        pairs = zip(records, self._score(source, name, len(records), **asked), strict=True)
        return [old | {"scores": new["scores"] | old["scores"]} for old, new in pairs]

    def _score(
        self,
        source: Path,
        name: str,
        rows: int,
        *,
        large: bool = False,
        **asked: Any,
    ) -> list[Row]:
        options = self._options
        model, out = options.large_model if large else options.model, options.work / f"{name}.jsonl"
        # NLI pairs leave the question out, as in LM-Polygraph.
        settings = Settings(seed=options.seed, nli=options.nli, nli_input="answers", **asked)
        job = score_file(source, settings, model=model, out=out, limit=rows)
        with job as run:
            return list(islice(run.records, rows))


def figures(evaluation: Evaluation, calibrated: Sequence[str] = ()) -> dict:
    """What the tables need. The rows' probabilities and marks are for the pooled ECE."""
    entries, marked = evaluation["scores"], evaluation.marked
    # A score that is constant on a set is no better than chance there.
    aurocs = {name: 0.5 if e["auroc"] is None else e["auroc"] for name, e in entries.items()}
    rankings = {n: bootstrap.ranking(u, marked.correct) for n, u in marked.scores.items()}
    drawn = bootstrap.deviations(rankings, marked.groups, seed=0)
    found = {
        **{key: evaluation[key] for key in ("rows", "accuracy")},
        "auroc": {name: round(value, 4) for name, value in aurocs.items()},
        "standard_error": np.median([np.nanstd(draws["auroc"]) for draws in drawn.values()]),
        "cost": {name: entry["cost"] for name, entry in entries.items()},
        "missing": {name: entry["missing"] for name, entry in entries.items() if entry["missing"]},
    }
    if calibrated:
        found["correct"] = "".join(map(str, marked.correct.astype(int)))
        found["calibrated"] = {
            name: {
                "probabilities": " ".join(f"{p:.4f}" for p in marked.scores[name]),
                "gain_error": {
                    other: round(np.nanstd(drawn[name]["auroc"] - drawn[other]["auroc"]), 4)
                    for other in SHARED
                },
            }
            for name in calibrated
        }
    return found


def ranking(experiment: Experiment, table: str, cells: dict[str, str]) -> None:
    """Each score's AUROC on each set that is measured, the best mean first."""
    if not (cells := {name: cell for name, cell in cells.items() if cell in experiment.cells}):
        return
    found = [experiment.cells[cell] for cell in cells.values()]
    aurocs = {name: [f["auroc"][name] for f in found] for name in found[0]["auroc"]}
    rows = []
    for name, values in sorted(aurocs.items(), key=lambda item: -np.mean(item[1])):
        label = f"**`{NAME}`** from {name}" if name in INPUTS else f"`{name}`"
        shown = (f"{value:.3f}" for value in [*values, np.mean(values)])
        rows.append(
            [label + " *" * (name in INPUTS["the defaults"]), found[0]["cost"][name], *shown]
        )
    errors = [f["standard_error"] for f in found]
    errors.append(np.linalg.norm(errors) / len(errors))
    rows += [
        ["typical standard error", "", *(f"{error:.3f}" for error in errors)],
        ["right answers", "", *(f"{f['accuracy']:.0%}" for f in found), ""],
        ["rows", "", *(f["rows"] for f in found), ""],
    ]
    width = None if len(cells) > 1 else -1  # one set needs no mean
    experiment.table(table, ["score", "cost", *cells, "mean"][:width], [r[:width] for r in rows])


def gain(cells: Sequence[dict], name: str, rivals: Sequence[str]) -> str:
    """The mean lead in AUROC over each cell's rival, with its paired 95% interval."""
    pairs = list(zip(cells, rivals, strict=True))
    lead = np.mean([cell["auroc"][name] - cell["auroc"][rival] for cell, rival in pairs])
    errors = [cell["calibrated"][name]["gain_error"][rival] for cell, rival in pairs]
    return f"{lead:+.3f} ± {1.96 * np.linalg.norm(errors) / len(errors):.3f}"


def best_shared(cells: Sequence[dict]) -> str:
    """The score that LM-Polygraph has too with the best mean AUROC, picked with hindsight."""
    return max(SHARED, key=lambda score: sum(cell["auroc"][score] for cell in cells))


def pooled_ece(cells: Sequence[dict], name: str) -> list[str]:
    """The ECE of all their rows, and the mean ECE that exactly right probabilities would show."""
    stated = " ".join(cell["calibrated"][name]["probabilities"] for cell in cells).split()
    confidence = as_confidence(np.array(stated, float))
    correct = [int(mark) for cell in cells for mark in cell["correct"]]
    ideal = np.random.default_rng(0).random((200, len(correct))) < confidence
    floor = np.mean([ece(confidence, marks) for marks in ideal])
    return [f"{ece(confidence, correct):.3f}", f"{floor:.3f}"]


def calibration_tables(experiment: Experiment) -> None:
    """`error_probability` against the best single score, over all sets and on each."""
    cells, judged = experiment.cells, ["gain in AUROC", "ECE", "ECE of noise alone"]
    if not (names := [name for name in SETS if name in cells]):
        return
    found = [cells[name] for name in names]
    best, each = best_shared(found), [best_shared([cell]) for cell in found]
    rows = [
        [k, gain(found, k, [best] * len(found)), gain(found, k, each), *pooled_ece(found, k)]
        for k in INPUTS
    ]
    header = ["scores given", f"gain over `{best}`", "over each set's best", *judged[1:]]
    experiment.table("benchmark_calibration", header, rows)

    rows = []
    for name, cell, rival in zip(names, found, each, strict=True):
        carried = cells.get(f"{SOURCE} on {name}")
        own = f"{cell['auroc']['all']:.3f}", pooled_ece([cell], "all")[0]
        moved = [f"{carried[metric]:.3f}" if carried else "" for metric in ("auroc", "ece")]
        rows.append([name, f"`{rival}` {cell['auroc'][rival]:.3f}", *own, *moved])
    header = [
        "set",
        "its best score",
        "AUROC",
        "ECE",
        f"AUROC, fitted on {SOURCE}",
        "ECE, likewise",
    ]
    experiment.table("benchmark_sets", header, rows)


def main(options: argparse.Namespace) -> None:
    options.work.mkdir(parents=True, exist_ok=True)
    experiment, benchmark = Experiment("benchmark", options), Benchmark(options)
    for name in SETS:
        experiment.measure(name, benchmark.main, name)
        if name != SOURCE:
            experiment.measure(f"{SOURCE} on {name}", benchmark.carried, name)
    for name in COSTLY_SETS:
        experiment.measure(f"costly {name}", benchmark.costly, name)
    experiment.measure("large", benchmark.large)

    ranking(experiment, "benchmark", {name: name for name in SETS})
    ranking(experiment, "benchmark_costly", {name: f"costly {name}" for name in COSTLY_SETS})
    ranking(experiment, "benchmark_large", {SOURCE: "large"})
    calibration_tables(experiment)


if __name__ == "__main__":
    parser = arguments(__doc__)
    add = parser.add_argument
    add("--work", type=Path, required=True, help="a folder for the scored rows")
    add("--model", default=DEFAULT_MODEL)
    add("--large-model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    add("--nli", default=Settings.nli)
    add("--rows", type=int, nargs=len(SETS), default=[500] * len(SETS), metavar=tuple(SETS))
    add("--fit-rows", type=int, default=500, help="for the calibration; 0 cross-fits it")
    add("--costly-rows", type=int, default=200, help="that get the costly scores")
    add("--large-rows", type=int, default=200, help="that the large model answers")
    main(parser.parse_args())
