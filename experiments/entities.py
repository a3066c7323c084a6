"""F1 on WNUT-17 against the share of spans that a language model classifies again."""

import argparse

import numpy as np

import bayes_uq as bq
from bayes_uq.applications.entities import DEFAULT_TAGGER, Tagger, route_entities, spans
from bayes_uq.scoring.settings import DEFAULT_MODEL
from experiments.embedded import resampled, roc_area, shown
from experiments.runner import Experiment, arguments, read_jsonl

SHARES = (0, 0.1, 0.25, 0.5, 1)


def measure(options: argparse.Namespace) -> dict:
    random = np.random.default_rng(options.seed)
    train, test = (
        random.permutation(read_jsonl(options.data / f"wnut17/{name}.jsonl"))[:count].tolist()
        for name, count in (("train", options.train), ("test", options.rows))
    )
    tagger = Tagger(options.tagger, train, seed=options.seed)
    types = {kind: kind.replace("-", " ") for kind in tagger.types}
    records = route_entities(bq.load(options.model), tagger(test), types, threshold=-1)
    gold = [set(spans(row["tags"])) for row in records]
    found = [(n, entity) for n, row in enumerate(records) for entity in row["entities"]]
    sentence, doubt = np.array([n for n, _ in found]), np.array([e["doubt"] for _, e in found])
    # For the tagger and then the language model: whether each span is kept, and whether right.
    kinds = [[e.get("tagged_type", e["type"]) for _, e in found], [e["type"] for _, e in found]]
    kept = np.array([[kind is not None for kind in each] for each in kinds])
    right = np.array(
        [
            [
                (e["start"], e["end"], kind) in gold[n]
                for (n, e), kind in zip(found, each, strict=True)
            ]
            for each in kinds
        ]
    )
    oracle = [
        next((g[2] for g in gold[n] if g[:2] == (e["start"], e["end"])), None) for n, e in found
    ]
    exists = np.array([kind is not None for kind in oracle])

    def f1(routed: np.ndarray, new_right: np.ndarray, new_kept: np.ndarray) -> list[float]:
        hits, guesses = (
            np.bincount(sentence, (1 - routed) * old + routed * new, len(gold))
            for old, new in ((right[0], new_right), (kept[0], new_kept))
        )
        return resampled(lambda h, n: 200 * h.sum() / n.sum(), hits, guesses + list(map(len, gold)))

    place = np.argsort(np.argsort(-doubt)) / len(doubt)
    return {
        "spans": len(found),
        "auroc": resampled(roc_area, ~right[0], doubt),
        "f1": {
            f"{share:.0%}": [
                f1(place < share, right[1], kept[1]),
                f1(np.full(len(found), share), right[1], kept[1]),
                f1(place < share, exists, exists),
            ]
            for share in SHARES
        },
    }


def main(options: argparse.Namespace) -> None:
    experiment = Experiment("entities", options)
    experiment.measure("wnut17", measure, options)
    if found := experiment.cells.get("wnut17"):
        table = [[share, *(shown(f, 1) for f in figures)] for share, figures in found["f1"].items()]
        header = ["share routed", "most doubtful", "at random", "most doubtful, to an oracle"]
        experiment.table("entities", header, table)
        header = ["spans", "AUROC of `doubt` for the wrong ones"]
        experiment.table("entity_doubt", header, [[found["spans"], shown(found["auroc"], 2)]])


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--tagger", default=DEFAULT_TAGGER)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--train", type=int, default=1000, help="sentences")
    parser.add_argument("--rows", type=int, default=300, help="sentences to test on")
    main(parser.parse_args())
