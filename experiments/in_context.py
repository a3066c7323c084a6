"""Accuracy on SciQ with four in-context examples, by how they were chosen."""

import argparse
from functools import cache

import numpy as np

import bayes_uq as bq
from bayes_uq.applications.in_context import choose_examples, with_examples
from bayes_uq.evaluation.correctness import contains
from bayes_uq.scoring.settings import DEFAULT_MODEL
from experiments.embedded import mean_and_error
from experiments.runner import Experiment, arguments, read_jsonl

METHODS = ("entropy", "high_perplexity", "low_perplexity", "label_injection")
RANDOM_DRAWS = 3
load = cache(bq.load)


def marks(options: argparse.Namespace, method: str, seed: int) -> str:
    """A digit for each question: 1 if its answer is right."""
    lm, pool = load(options.model), read_jsonl(options.data / "sciq/train.jsonl")[: options.pool]
    rows = read_jsonl(options.data / "sciq/test.jsonl")[: options.rows]
    examples = choose_examples(lm, pool, method=method, seed=seed, max_new_tokens=8)
    answers = bq.generate(lm, with_examples(examples, rows), max_new_tokens=8)
    return "".join(
        str(int(contains(each.answer.text, row["answers"][0], row["question"])))
        for each, row in zip(answers, rows, strict=True)
    )


def main(options: argparse.Namespace) -> None:
    experiment, draws = Experiment("in_context", options), range(RANDOM_DRAWS)
    for draw in draws:
        experiment.measure(f"random {draw}", marks, options, "random", options.seed + draw)
    for method in METHODS:
        experiment.measure(method, marks, options, method, options.seed)
    right = {cell: np.array(list(digits), int) for cell, digits in experiment.cells.items()}
    usual = np.mean([marked for cell, marked in right.items() if cell.startswith("random")], 0)
    table = [
        [
            f"`{cell}`" if cell in METHODS else cell,
            f"{marked.mean():.0%}",
            mean_and_error(marked - usual, 100, 1),
        ]
        for cell, marked in right.items()
    ]
    experiment.table("in_context", ["examples", "accuracy", "points above random's mean"], table)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--pool", type=int, default=24)
    parser.add_argument("--rows", type=int, default=60)
    main(parser.parse_args())
