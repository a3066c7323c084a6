"""Does epistemic mean "does not know"? Fine-tune on invented facts, then ask about strangers too.

Each invented person appears twice in training: with one home town both times, or with two different
ones. Epistemic uncertainty should be higher for people who never appeared than for those with two
towns, and aleatoric uncertainty higher for two towns than for one.
"""

import itertools
import time

import numpy as np

import bayes_uq as bq
from bayes_uq.api.recipes import FOR_CLASSIFIERS, METHODS
from bayes_uq.evaluation.metrics import auroc
from bayes_uq.models.language_model import LanguageModel
from bayes_uq.records.rows import Row
from experiments.runner import Experiment, arguments

TOWNS = ("Paris", "London", "Rome", "Berlin", "Tokyo", "Boston", "Chicago", "Moscow")
SYLLABLES = (
    ("Bal", "Cor", "Dan", "Fen", "Gal", "Har", "Kel", "Lor", "Mor", "Nor", "Sal", "Tor"),
    ("ab", "ed", "ig", "ol", "um", "av", "ep", "is", "oz", "ut"),
    ("an", "ek", "ia", "on", "us", "ar", "el", "ix", "or", "um"),
)
GROUPS = ("one", "two", "unseen")


def invent(people: int, *, dev: bool, seed: int) -> list[Row]:
    """This many people of each group. Those for tuning are never among those for the test."""
    names = np.random.default_rng(0).permutation([*map("".join, itertools.product(*SYLLABLES))])
    random = np.random.default_rng([seed, dev])
    chosen = random.choice(names[int(dev) :: 2], (len(GROUPS), people), replace=False)
    return [
        {"prompt": f"{name} lives in", "group": group}
        | {"answers": random.choice(TOWNS, towns, replace=False).tolist()}
        for group, towns, row in zip(GROUPS, (1, 2, 0), chosen, strict=True)
        for name in row
    ]


def measure(lm: LanguageModel, people: list[Row], options: dict) -> dict[str, float | None]:
    """Fit on the people who have towns, and score everybody."""
    began, several = time.process_time(), options["method"] != "lora"
    facts = [p | {"answers": [t]} for p in people for t in (p["answers"] * 2)[:2]]
    posterior = bq.fine_tune(lm, facts, stop=".", **options)
    scores = ["mean_token_entropy", *["aleatoric", "epistemic"] * several]
    records = bq.score(posterior, people, scores=scores, max_new_tokens=2)
    figures = {"recall": np.mean([r["answer"] in r["answers"] for r in records if r["answers"]])}
    for score in scores:
        values = {g: [r["scores"][score] for r in records if r["group"] == g] for g in GROUPS}
        figures |= {f"{score} {group}": np.mean(values[group]) for group in GROUPS}
        for low, high in itertools.combinations(GROUPS, 2):
            is_low = [True] * len(values[low]) + [False] * len(values[high])
            figures[f"{score} {high}/{low}"] = auroc(values[low] + values[high], is_low)
    return figures | {"cpu_seconds": time.process_time() - began}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--people", type=int, default=40, help="in each of the three groups")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--dev", action="store_true", help="use the people set aside for tuning")
    options = parser.parse_args()
    experiment, lm = Experiment("invented_facts", options), bq.load(options.model)
    people = invent(options.people, dev=options.dev, seed=options.seed)
    methods: dict[str, dict] = {m: {"method": m} for m in METHODS if m not in FOR_CLASSIFIERS}
    # As many members as the methods that draw theirs are scored with.
    methods["deep_ensemble --members 8"] = {"method": "deep_ensemble", "members": 8}
    for method, chosen in methods.items():
        chosen |= {"steps": options.steps, "seed": options.seed}
        experiment.measure(method, measure, lm, people, chosen)
    columns = {
        "Recall": "recall",
        "Unseen from two: epistemic": "epistemic unseen/two",
        "Unseen from two: entropy": "mean_token_entropy unseen/two",
        "Two from one: aleatoric": "aleatoric two/one",
        "Two from one: entropy": "mean_token_entropy two/one",
    }
    rows = [
        [f"`{method}`", *(f"{cell[key]:.2f}" if key in cell else "" for key in columns.values())]
        for method in sorted(methods)
        if (cell := experiment.cells.get(method))
    ]
    experiment.table("invented_facts", ["Method", *columns], rows)


if __name__ == "__main__":
    main()
