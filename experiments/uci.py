"""Test log-likelihood on six UCI regression sets, beside published figures. See docs/uci.md.

Run as `python -m experiments.uci --data FOLDER`.
"""

import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

import bayes_uq as bq
from experiments.runner import Experiment, arguments

HIDDEN = 50
LARGE = 5000  # rows
TUNING_SEEDS = 3


class Recipe(NamedTuple):
    """How a method is fitted. Pairs are for the small sets and the large ones.

    Attributes:
        choices: Dropout rates, or an ensemble's prior deviations, from most to least cautious.
    """

    title: str
    method: Any
    steps: tuple[int, int]
    batch_size: tuple[int, int]
    choices: tuple[float, ...] = ()
    learning_rate: float = 0.01
    members: int = 500
    splits: int = 20


UNTRAINED: Any = {"pretrained": False, "prior_std": 1.0}
RECIPES = {
    "dropout": Recipe(
        "MC dropout",
        bq.mc_dropout(where="layers.2", **UNTRAINED),
        steps=(12_000, 12_000),
        batch_size=(32, 128),
        choices=(0.3, 0.1, 0.03, 0.005),
    ),
    "ensemble": Recipe(
        "Ensemble of 10",
        bq.deep_ensemble(10, **UNTRAINED),
        steps=(6000, 6000),
        batch_size=(32, 64),
        choices=(0.1, 0.2, 0.4, 1.0),
        members=10,
    ),
    "variational": Recipe(
        "Mean-field VI",
        bq.variational(estimator="local", **UNTRAINED),
        steps=(15_000, 10_000),
        batch_size=(32, 64),
    ),
    "deep_gp": Recipe(
        "Deep GP",
        bq.deep_gp(2, inducing=100),
        steps=(3000, 3000),
        batch_size=(256, 256),
        learning_rate=0.03,
        members=200,
        splits=5,
    ),
}

# In the order of RECIPES, and then the sparse GP, which counts only towards the best figure.
PUBLISHED = {
    "concrete": (-2.93, -3.20, -3.22, -3.18, -3.17),
    "energy": (-1.21, -0.61, -0.93, -0.72, -1.08),
    "kin8nm": (1.14, 1.17, 1.03, None, None),
    "power_plant": (-2.80, -3.18, -2.85, -2.79, -2.80),
    "wine_quality_red": (-0.93, -0.97, -1.00, -0.95, -0.95),
    "yacht": (-1.25, -0.73, -2.01, -0.46, -0.77),
}


class Table(NamedTuple):
    """A data set, with the target in the last column, and each split's test rows."""

    rows: np.ndarray
    splits: list[list[int]]

    def validation(self) -> list[int]:
        """Rows that no split tests on; as many as a test set, so that nothing compiles again."""
        never_tested = np.setdiff1d(np.arange(len(self.rows)), self.splits)
        return np.random.default_rng(0).permutation(never_tested)[: len(self.splits[0])].tolist()


def read_table(folder: Path) -> Table:
    rows = np.loadtxt(folder / "data.csv", delimiter=",", skiprows=1)
    return Table(rows, json.loads((folder / "splits.json").read_bytes())["test_indices"])


def log_densities(
    name: str, choice: float | None, table: Table, held_out: list[int], seed: int
) -> np.ndarray:
    """Fit on all other rows, and give each held-out row's log density in the target's own units."""
    recipe, train = RECIPES[name], np.delete(table.rows, held_out, 0)
    centre, scale = train.mean(0), train.std(0)
    train, test = (np.float32((rows - centre) / scale) for rows in (train, table.rows[held_out]))
    inputs, rngs = train.shape[1] - 1, nnx.Rngs(seed)
    if name == "deep_gp":
        model: nnx.Module = nnx.Linear(inputs, 1, rngs=rngs)
    else:
        first, last = nnx.Linear(inputs, HIDDEN, rngs=rngs), nnx.Linear(HIDDEN, 2, rngs=rngs)
        model = nnx.Sequential(first, nnx.relu, last)
    keys = jax.random.split(jax.random.key(seed), 3)
    posterior, size = bq.wrap(model, recipe.method, key=keys[0]), len(train)
    # The choice goes in as data, since a method with other settings would compile again.
    if name == "dropout":
        posterior = posterior.updated(params=dict.fromkeys(posterior.params, np.float32(choice)))
    elif name == "ensemble":
        size *= choice**2  # the prior's term is |w|² / (2 prior_std² size)
    large = len(train) > LARGE
    steps = recipe.steps[large]
    schedule = optax.warmup_cosine_decay_schedule(0, recipe.learning_rate, steps // 20, steps)
    posterior = bq.fit(
        posterior,
        (train[:, :-1], train[:, -1:]),
        likelihood=bq.gaussian(per_input=name != "deep_gp"),
        optimizer=optax.adam(schedule, b2=0.99),
        steps=steps,
        batch_size=recipe.batch_size[large],
        size=size,
        key=keys[1],
        progress=False,
    )
    mixture = bq.predict_gaussian(posterior, test[:, :-1], key=keys[2], members=recipe.members)
    return np.asarray(mixture.log_prob(test[:, -1:]), float) - np.log(scale[-1])


def tune(name: str, table: Table, seed: int) -> dict[str, Any]:
    """The most cautious choice whose validation score is within a standard error of the best."""
    start, choices, rows = time.process_time(), RECIPES[name].choices, table.validation()
    seeds = range(seed, seed + (1 if len(table.rows) > LARGE else TUNING_SEEDS))
    scores = np.mean([[log_densities(name, c, table, rows, s) for c in choices] for s in seeds], 0)
    gaps = scores[scores.mean(1).argmax()] - scores
    close = gaps.mean(1) <= gaps.std(1, ddof=1) / np.sqrt(len(rows))
    return {
        "choice": choices[close.argmax()],
        "validation": scores.mean(1).round(4).tolist(),
        "cpu_seconds": round(time.process_time() - start, 1),
    }


def evaluate(
    name: str, choice: float | None, table: Table, split: int, seed: int
) -> dict[str, float]:
    start = time.process_time()
    score = log_densities(name, choice, table, table.splits[split], seed + split).mean()
    return {"score": round(score, 4), "cpu_seconds": round(time.process_time() - start, 1)}


def report(experiment: Experiment) -> None:
    """The tables, for the methods whose splits have all been measured."""
    rows, best_rows = [], []
    for data, published in PUBLISHED.items():
        means = {}
        for (name, recipe), target in zip(RECIPES.items(), published, strict=False):
            cells = [experiment.cells.get(f"{data}/{name}/{n}") for n in range(recipe.splits)]
            if not all(cells):
                continue
            scores = np.array([cell["score"] for cell in cells])
            mean, error = scores.mean(), scores.std(ddof=1) / np.sqrt(len(scores))
            means[recipe.title] = mean
            choice = experiment.cells.get(f"{data}/{name}/tuned", {}).get("choice", "")
            verdict = ["", ""] if target is None else _against(mean + 2 * error, target)
            rows.append([data, recipe.title, choice, f"{mean:.3f} ± {error:.3f}", *verdict])
        if means:
            title, target = max(means, key=means.__getitem__), max(filter(None, published))
            best_rows.append([data, title, f"{means[title]:.3f}", *_against(means[title], target)])
    experiment.table("uci", ["Data", "Method", "Choice", "Ours", "Published", "Target"], rows)
    experiment.table(
        "uci-best", ["Data", "Our best", "Ours", "Best published", "Target"], best_rows
    )
    print(f"{sum(cell['cpu_seconds'] for cell in experiment.cells.values()):.0f} s of CPU")


def _against(value: float, target: float) -> list[str]:
    return [f"{target:.2f}", "met" if value >= target else "**missed**"]


def main() -> None:
    parser = arguments(__doc__)
    options = parser.parse_args()
    if options.data is None:
        parser.error("--data is required")
    experiment = Experiment("uci", options)
    tables = {data: read_table(options.data / f"uci_{data}") for data in PUBLISHED}
    # Split by split, so that a run that is stopped has some of everything.
    for split in range(max(recipe.splits for recipe in RECIPES.values())):
        for data, table in tables.items():
            for name, recipe in RECIPES.items():
                cell = f"{data}/{name}"
                if recipe.choices:
                    experiment.measure(f"{cell}/tuned", tune, name, table, options.seed)
                choice = experiment.cells.get(f"{cell}/tuned", {}).get("choice")
                if split < recipe.splits and (choice or not recipe.choices):
                    inputs = name, choice, table, split, options.seed
                    experiment.measure(f"{cell}/{split}", evaluate, *inputs)
    report(experiment)


if __name__ == "__main__":
    main()
