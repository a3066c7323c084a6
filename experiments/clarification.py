"""Telling ambiguous questions from clear ones, and answering at a safe granularity.

Rows are measured in blocks, and the tables pool the blocks that there are.
"""

import argparse
from functools import cache
from itertools import product

import numpy as np

import bayes_uq as bq
from bayes_uq.applications.clarification import DISAMBIGUATION, ENSEMBLE, clarify
from bayes_uq.applications.granularity import drag, granola
from bayes_uq.scoring.settings import DEFAULT_MODEL
from experiments.embedded import mean_and_error, resampled, roc_area, shown
from experiments.runner import ROOT, Experiment, arguments, read_jsonl

SETS, CONDITIONS = {"ambigqa": "AmbigQA", "ambiginst": "AmbigInst"}, ("given", "generated")
BLOCK = 24  # of AmbigQA's rows; a block of AmbigInst has one row for each instruction
load = cache(bq.load)


def block_of(options: argparse.Namespace, name: str, block: int) -> list[dict]:
    if name == "ambigqa":
        rows, half = read_jsonl(options.data / "ambigqa/dev.jsonl"), BLOCK // 2
        kinds = ([row for row in rows if row["ambiguous"] is kind] for kind in (True, False))
        return [row for each in kinds for row in each[block * half : (block + 1) * half]]
    alike: dict[str, list[dict]] = {}
    for row in read_jsonl(options.data / "ambiginst/test.jsonl"):
        alike.setdefault(row["question"], []).append(row | {"context": row["input"]})
    return [rows[block] for rows in alike.values() if block < len(rows)]


def ambiguity(options: argparse.Namespace, name: str, condition: str, block: int) -> list[dict]:
    rows, chosen = block_of(options, name, block), {"interpretations": 4, "max_reply_tokens": 64}
    if condition == "given":
        # Every row gets two readings, a clear one its own twice. Else their number would tell.
        readings = ([each["question"] for each in row["interpretations"] * 2][:2] for row in rows)
        rows, chosen = [row | {"readings": r} for row, r in zip(rows, readings, strict=True)], {}
    records = clarify(load(options.model), rows, max_new_tokens=12, seed=options.seed, **chosen)
    return [
        {
            "group": r["id"] if name == "ambigqa" else str(n),
            "ambiguous": r["ambiguous"],
            "verdict": r["verdict"],
            "readings": len(r["readings"] or ()),
        }
        | {score: value and round(value, 4) for score, value in r["scores"].items()}
        for n, r in enumerate(records)
    ]


def granularity(options: argparse.Namespace) -> dict:
    rows, lm = read_jsonl(ROOT / "examples" / "granularity.jsonl"), load(options.model)
    aggregated = drag(lm, rows, max_new_tokens=12, seed=options.seed)
    answers = {
        "greedy": [each.answer.text for each in bq.generate(lm, rows, max_new_tokens=12)],
        "one sample": [record["samples"][0] for record in aggregated],
        "DRAG": [record["answer"] for record in aggregated],
    }
    return {
        name: [
            [text, *granola([text], [row["levels"]])] for text, row in zip(texts, rows, strict=True)
        ]
        for name, texts in answers.items()
    }


def area(rows: list[dict], score: str) -> str:
    """A row without the score counts as clear."""
    if score not in rows[0]:
        return "-"
    values, groups = [row[score] or 0 for row in rows], [row["group"] for row in rows]
    return shown(resampled(roc_area, [row["ambiguous"] for row in rows], values, groups=groups), 2)


def called(rows: list[dict], ambiguous: bool) -> str:
    verdicts = [row["verdict"] for row in rows if row["ambiguous"] is ambiguous]
    return f"{verdicts.count('ambiguous')} of {len(verdicts)}"


def main(options: argparse.Namespace) -> None:
    experiment, columns = Experiment("clarification", options), {}
    experiment.measure("granularity", granularity, options)
    for block, condition, name in product(range(options.blocks), CONDITIONS, SETS):
        cell = f"{name} {condition} {block}"
        experiment.measure(cell, ambiguity, options, name, condition, block)
        if cell in experiment.cells:
            columns.setdefault(f"{SETS[name]}, {condition}", []).extend(experiment.cells[cell])
    pooled = list(columns.values())
    table = [[f"`{s}`", *(area(rows, s) for rows in pooled)] for s in ENSEMBLE + DISAMBIGUATION]
    table.append(["ambiguous rows called so", *(called(rows, True) for rows in pooled)])
    table.append(["clear rows called ambiguous", *(called(rows, False) for rows in pooled)])
    signs = [[np.sign(r["edit_ambiguity"] or 0) for r in rows if r["ambiguous"]] for rows in pooled]
    table.append(
        ["ambiguous rows with Δ > 0, ties half", *(f"{(np.mean(s) + 1) / 2:.0%}" for s in signs)]
    )
    table.append(
        ["rows without a verdict", *(sum(not r["verdict"] for r in rows) for rows in pooled)]
    )
    experiment.table("clarify", ["", *columns], table)
    table = [
        [name, *(mean_and_error(column, digits=2) for column in list(zip(*marks, strict=True))[1:])]
        for name, marks in experiment.cells.get("granularity", {}).items()
    ]
    experiment.table("granola", ["answer", "accuracy", "informativeness", "abstentions"], table)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--blocks", type=int, default=4)
    main(parser.parse_args())
