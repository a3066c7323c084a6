"""Calibration on OpenBookQA: posteriors beside plain LoRA and temperature scaling.

Apart from the number of steps, every method has the settings of `bayes-uq fit`. Laplace is fitted
around the plain adapter of the same seed. See docs/fine_tuning.md.
"""

import time
from functools import cache
from typing import Any

import jax
import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, logsumexp

import bayes_uq as bq
from bayes_uq.api.recipes import Training
from bayes_uq.api.tasks import Task
from bayes_uq.api.text_training import Packed, pack, train
from bayes_uq.evaluation.metrics import ece
from bayes_uq.posteriors.batches import Arrays, select_rows
from bayes_uq.posteriors.posterior import Posterior
from bayes_uq.records.examples import read_examples
from experiments.runner import Experiment, arguments, read_jsonl

METHODS = ("lora", "laplace", "variational", "swag")
SEEDS = 3
ROWS_AT_ONCE = 4


def predict(
    posterior: Posterior, data: Packed, seed: int, members: int
) -> tuple[np.ndarray, np.ndarray]:
    """The log of the members' mean probabilities, and the labels.

    Unlike `score`, packed rows need not pass the frozen layers again. The results are the same,
    except that Laplace is linearised in the choices' logits here, and in the tokens' there.
    """
    rows, key = len(data.targets), jax.random.key(seed)
    whole = np.arange(rows + -rows % ROWS_AT_ONCE) % rows  # a short batch would compile again
    batches = Arrays(select_rows(data.inputs, whole), ROWS_AT_ONCE, None)
    logits = [bq.predict(posterior, batch, key=key, members=members) for batch in batches]
    real = data.targets >= 0
    log_p = log_softmax(np.concatenate(logits, 1, dtype=float)[:, :rows][:, real], -1)
    return logsumexp(log_p, 0, 1 / members), data.targets[real]


def figures(log_p: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    right = log_p.argmax(1) == labels
    return {
        "accuracy": right.mean(),
        "ece": ece(np.exp(log_p.max(1)), right),
        "nll": -log_p[np.arange(len(labels)), labels].mean(),
    }


def temperature(log_p: np.ndarray, labels: np.ndarray) -> float:
    """The one of least NLL (Guo et al. 2017)."""
    found = minimize_scalar(
        lambda t: figures(log_softmax(log_p / t, 1), labels)["nll"], bounds=(0.05, 50)
    )
    return found.x


def laplace_around(adapter: Posterior, data: Packed, seed: int) -> Posterior:
    method: Any = Training(method="laplace").build(depth=1, steps=1, kind="choices")
    return bq.fit(
        bq.around(adapter, method),
        (data.inputs, data.targets),
        likelihood=data.task.likelihood,
        key=jax.random.key(seed),
        steps=0,
        batch_size=ROWS_AT_ONCE,
    )


def report(experiment: Experiment) -> None:
    rows = []
    named = [(f"`{method}`", method, "plain") for method in METHODS]
    for title, method, part in [*named, ("`lora`, temperature scaled", "lora", "scaled")]:
        cells = [experiment.cells.get(f"{method}/{seed}") for seed in range(SEEDS)]
        if all(cell and part in cell for cell in cells):
            values = np.array([[*cell[part].values()] for cell in cells])
            pairs = zip(values.mean(0), values.std(0, ddof=1), strict=True)
            rows.append([title, *(f"{mean:.3f} ± {spread:.3f}" for mean, spread in pairs)])
    experiment.table("choices", ["Method", "Accuracy", "Calibration error", "NLL"], rows)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=500, help="of the training set")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--members", type=int, default=8)
    parser.add_argument("--dev", action="store_true", help="measure on the validation rows")
    options = parser.parse_args()
    if options.data is None:
        parser.error("--data is required")
    experiment, lm, default = Experiment("choices", options), bq.load(options.model), Training()

    @cache
    def packed(split: str) -> Packed:
        rows = read_jsonl(options.data / "openbookqa" / f"{split}.jsonl")
        if split == "train":
            order = np.random.default_rng(0).permutation(len(rows))
            rows = [rows[number] for number in order[: options.rows]]
        data = pack(lm, Task("choices", ""), read_examples(rows), default.batch_size)
        return data.after(lm, len(lm.layers) - default.layers)

    @cache
    def fitted(method: str, seed: int) -> Posterior:
        if method == "laplace":
            return laplace_around(fitted("lora", seed), packed("train"), seed)
        return train(lm, Training(method=method, steps=options.steps, seed=seed), packed("train"))

    def measure(method: str, seed: int) -> dict[str, Any]:
        held_out, began = packed("dev" if options.dev else "test"), time.process_time()
        posterior, members = fitted(method, seed), 1 if method == "lora" else options.members
        log_p, labels = predict(posterior, held_out, seed, members)
        cell: dict[str, Any] = {"plain": figures(log_p, labels)} | posterior.diagnostics()
        if method == "lora" and not options.dev:
            cell["temperature"] = temperature(*predict(posterior, packed("dev"), seed, members))
            cell["scaled"] = figures(log_softmax(log_p / cell["temperature"], 1), labels)
        return cell | {"cpu_seconds": round(time.process_time() - began, 1)}

    for method in METHODS:
        for number in range(SEEDS):
            experiment.measure(f"{method}/{number}", measure, method, options.seed + number)
    report(experiment)


if __name__ == "__main__":
    main()
