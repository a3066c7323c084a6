"""Telling ambiguous questions from clear ones, and answering at a safe granularity."""

import argparse
from collections import Counter
from functools import cache
from itertools import product

import numpy as np

import bayes_uq as bq
from bayes_uq.applications.clarification import DISAMBIGUATION, ENSEMBLE, clarify
from bayes_uq.applications.granularity import Granola, drag, granola
from bayes_uq.scoring.settings import DEFAULT_MODEL
from experiments.embedded import resampled, roc_area, shown
from experiments.runner import ROOT, Experiment, arguments, read_jsonl

SETS, CONDITIONS = {"ambigqa": "AmbigQA", "ambiginst": "AmbigInst"}, ("given", "generated")
load = cache(bq.load)


def rows_of(options: argparse.Namespace, name: str) -> list[dict]:
    if name == "ambigqa":
        rows = read_jsonl(options.data / "ambigqa/dev.jsonl")
        kinds = ([row for row in rows if row["ambiguous"] is kind] for kind in (True, False))
        return [row for each in kinds for row in each[: options.questions // 2]]
    alike: dict[str, list[dict]] = {}
    for row in read_jsonl(options.data / "ambiginst/test.jsonl"):
        alike.setdefault(row["question"], []).append(row | {"context": row["input"]})
    return [row for rows in alike.values() for row in rows[: options.inputs]]


def ambiguity(options: argparse.Namespace, name: str, condition: str) -> dict:
    rows, chosen = rows_of(options, name), {"interpretations": 4, "max_reply_tokens": 64}
    if condition == "given":
        # Every row gets two readings, a clear one its own twice. Else their number would tell.
        readings = ([each["question"] for each in row["interpretations"] * 2][:2] for row in rows)
        rows, chosen = [row | {"readings": r} for row, r in zip(rows, readings, strict=True)], {}
    return summary(
        clarify(load(options.model), rows, max_new_tokens=12, seed=options.seed, **chosen)
    )


def summary(records: list[dict]) -> dict:
    """Rows of one question are resampled together. One without a score counts as clear."""
    truth, groups = np.array([r["ambiguous"] for r in records]), [r["question"] for r in records]
    scores = {s: np.array([r["scores"][s] or 0 for r in records]) for s in records[0]["scores"]}
    verdicts = np.array([record["verdict"] or "failed" for record in records])
    return {
        "auroc": {s: resampled(roc_area, truth, each, groups=groups) for s, each in scores.items()},
        "verdicts": {
            kind: dict(Counter(verdicts[rows].tolist()))
            for kind, rows in (("ambiguous", truth), ("clear", ~truth))
        },
        "positive_edits": (np.sign(scores["edit_ambiguity"][truth]).mean() + 1) / 2,
    }


def granularity(options: argparse.Namespace) -> dict:
    rows, lm = read_jsonl(ROOT / "examples" / "granularity.jsonl"), load(options.model)
    aggregated = drag(lm, rows, max_new_tokens=12, seed=options.seed)
    answers = {
        "greedy": [each.answer.text for each in bq.generate(lm, rows, max_new_tokens=12)],
        "one sample": [record["samples"][0] for record in aggregated],
        "DRAG": [record["answer"] for record in aggregated],
    }
    return {name: marked(texts, rows) for name, texts in answers.items()}


def marked(answers: list[str], rows: list[dict]) -> dict:
    marks = np.array([granola([a], [row["levels"]]) for a, row in zip(answers, rows, strict=True)])
    return {name: resampled(np.mean, marks[:, n]) for n, name in enumerate(Granola._fields)}


def main(options: argparse.Namespace) -> None:
    experiment, columns = Experiment("clarification", options), {}
    experiment.measure("granularity", granularity, options)
    for condition, name in product(CONDITIONS, SETS):
        experiment.measure(cell := f"{name} {condition}", ambiguity, options, name, condition)
        if cell in experiment.cells:
            columns[f"{SETS[name]}, {condition}"] = experiment.cells[cell]
    found = list(columns.values())
    table = [
        [f"`{s}`", *(shown(c["auroc"][s], 2) if s in c["auroc"] else "-" for c in found)]
        for s in ENSEMBLE + DISAMBIGUATION
    ]
    for kind in ("ambiguous", "clear"):
        counts = (Counter(c["verdicts"][kind]) for c in found)
        called = (f"{each['ambiguous']} of {each.total()}" for each in counts)
        table.append([f"{kind} rows called `ambiguous`", *called])
    shares = (f"{c['positive_edits']:.0%}" for c in found)
    table.append(["ambiguous rows with Δ > 0, ties half", *shares])
    experiment.table("clarify", ["", *columns], table)
    table = [
        [name, *(shown(figure, 2) for figure in figures.values())]
        for name, figures in experiment.cells.get("granularity", {}).items()
    ]
    experiment.table("granola", ["answer", *Granola._fields], table)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--questions", type=int, default=24, help="of AmbigQA")
    parser.add_argument("--inputs", type=int, default=1, help="for each instruction of AmbigInst")
    main(parser.parse_args())
