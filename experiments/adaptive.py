"""What adaptive sampling saves and costs, replayed on the files that `experiments.benchmark` kept.

An adaptive run draws a beginning of the full run's samples, and a beginning has the same clusters,
so the replay is exact. Nothing in the rule was fitted to these rows.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import bootstrap
from sklearn.metrics import roc_auc_score

import bayes_uq as bq
from bayes_uq.scoring.adaptive import FIRST_DRAWS, forecast, next_count
from experiments.runner import Experiment, arguments, read_jsonl

NAME = "discrete_semantic_entropy"
Rule = Callable[[Sequence[int]], tuple[int, float]]  # the samples used, and the score


def adaptive(meanings: Sequence[int]) -> tuple[int, float]:
    count, total = FIRST_DRAWS, len(meanings)
    while (wanted := next_count(meanings[:count], total)) > count:
        count = wanted
    return count, forecast(meanings[:count], total)[0]


def fixed(count: int, meanings: Sequence[int]) -> tuple[int, float]:
    return count, forecast(meanings[:count], count)[0]


def change(wrong: np.ndarray, part: np.ndarray, whole: np.ndarray) -> float:
    return roc_auc_score(wrong, part) - roc_auc_score(wrong, whole)


def replay(files: list[Path], rule: Rule, seed: int) -> dict:
    """Means over the files, and the paired bootstrap's standard error of the change in AUROC."""
    counts, wholes, changes, variances = [], [], [], []
    for path in files:
        records = [record for record in read_jsonl(path) if record["scores"][NAME] is not None]
        wrong = ~bq.evaluate(records, scores=[NAME]).marked.correct
        meanings = [record["score_details"]["meanings"] for record in records]
        used, part = np.transpose([rule(each) for each in meanings])
        whole = np.array([fixed(len(each), each)[1] for each in meanings])
        data = wrong, part.round(6), whole.round(6)  # so that equal entropies tie
        spread = bootstrap(data, change, paired=True, n_resamples=300, method="basic", rng=seed)
        counts += list(used)
        wholes.append(roc_auc_score(wrong, data[2]))
        changes.append(change(*data))
        variances.append(spread.standard_error**2)
    return {
        "rows": len(counts),
        "samples": np.mean(counts),
        "auroc": np.mean(wholes),
        "change": np.mean(changes),
        "error": np.sqrt(np.sum(variances)) / len(files),
    }


def main(options: argparse.Namespace) -> None:
    experiment, table = Experiment("adaptive", options), []
    test = sorted(options.work.glob("*-main.jsonl"))
    rules = {"`--adaptive`": adaptive, "`--samples 5`": partial(fixed, 5)}
    for name, rule in rules.items():
        experiment.measure(name, replay, test, rule, options.seed)
        if found := experiment.cells.get(name):
            change = f"{found['change']:+.3f} ± {found['error']:.3f}"
            table.append([name, found["rows"], f"{found['samples']:.1f}", change])
    header = ["instead of 10 samples", "rows", "samples a row", "change in AUROC"]
    experiment.table("adaptive", header, table)


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--work", type=Path, required=True, help="as for experiments.benchmark")
    main(parser.parse_args())
