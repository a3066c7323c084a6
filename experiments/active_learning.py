"""Accuracy on CLINC150 against the number of labels, and distillation from a weak teacher."""

import argparse
from functools import cache

import jax
import numpy as np
from flax import nnx

from bayes_uq.applications.active_learning import active_learning
from bayes_uq.applications.arrays import number_labels
from bayes_uq.applications.distillation import distil
from bayes_uq.applications.heads import fit_head
from experiments.embedded import feature_arguments, labelled, mean_and_error
from experiments.runner import Experiment

STRATEGIES = ("random", "margin", "entropy", "bald", "power", "batch_bald")
FIRST, BATCH, SIZES, SEEDS = 300, 150, (750, 1500, 3000), 5


def main(options: argparse.Namespace) -> None:
    @cache
    def data() -> tuple:
        (x, labels), (new, truth) = (labelled(options, f"clinc150/{s}") for s in ("train", "test"))
        return x, labels, new[truth != "oos"], truth[truth != "oos"]

    def curve(strategy: str, seed: int) -> dict:
        x, labels, new, truth = data()
        first = np.random.default_rng(seed).choice(len(x), FIRST, replace=False).tolist()
        known, found = {n: labels[n] for n in first}, {}
        # Random picks do not depend on the classifier, so they go straight to each size.
        for size in SIZES if strategy == "random" else SIZES[:2]:
            count = size - len(known) if strategy == "random" else BATCH
            chosen = {"labels": known, "count": count, "strategy": strategy, "seed": seed + size}
            rounds = active_learning(x, labels.__getitem__, **chosen)
            latest = next(each for each in rounds if len(each.labels) == size)
            known, found[str(size)] = latest.labels, np.mean(latest.predict(new) == truth)
        return found

    def distillation(seed: int) -> dict:
        x, labels, new, truth = data()
        (names, targets), key = number_labels(labels), jax.random.key(seed)
        known, rest = np.split(np.random.default_rng(seed).permutation(len(x)), [SIZES[0]])
        head = fit_head(x[known], targets[known], len(names), key=key)
        pool, new = ((each - head.shift) / head.scale for each in (x[rest[: SIZES[2]]], new))
        student = nnx.Linear(x.shape[1], len(names), rngs=nnx.Rngs(seed))
        models = {"teacher": head.posterior} | {
            name: distil(
                head.posterior, student, pool, key=key, weighted=weighted, steps=200, batch_size=256
            )
            for name, weighted in (("unweighted", False), ("weighted", True))
        }
        return {k: np.mean(np.array(names)[m(new).argmax(1)] == truth) for k, m in models.items()}

    experiment, table = Experiment("active_learning", options), []
    seeds, cells = range(options.seed, options.seed + SEEDS), experiment.cells
    for strategy in STRATEGIES:
        for seed in seeds:
            experiment.measure(f"{strategy} {seed}", curve, strategy, seed)
        if len(runs := [cells[c] for s in seeds if (c := f"{strategy} {s}") in cells]) > 1:
            figures = [
                mean_and_error([run[n] for run in runs], 100, 1) if n in runs[0] else "-"
                for n in map(str, SIZES)
            ]
            table.append([f"`{strategy}`", len(runs), *figures])
    experiment.table("select", ["strategy", "seeds", *(f"{n:,} labels" for n in SIZES)], table)
    for seed in seeds:
        experiment.measure(f"distillation {seed}", distillation, seed)
    if len(runs := [cells[c] for s in seeds if (c := f"distillation {s}") in cells]) > 1:
        runs = [
            run | {"weighted less unweighted": run["weighted"] - run["unweighted"]} for run in runs
        ]
        figures = [mean_and_error([run[name] for run in runs], 100, 2) for name in runs[0]]
        experiment.table("distillation", list(runs[0]), [figures])


if __name__ == "__main__":
    main(feature_arguments(__doc__).parse_args())
