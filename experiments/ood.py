"""Out-of-distribution detection on frozen features: CLINC150, two classes, and a decoder's."""

import argparse

import jax
import numpy as np

from bayes_uq.applications.arrays import number_labels
from bayes_uq.applications.heads import fit_head
from bayes_uq.applications.ood import fit_detector
from bayes_uq.applications.options import DEFAULT_ENCODER, DETECTORS, DISTANCES, EMBEDDINGS
from experiments.embedded import cached, feature_arguments, labelled, resampled, roc_area, shown
from experiments.runner import Experiment, read_jsonl

BASELINE = "1 - highest probability"
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLINC = [(DEFAULT_ENCODER, method) for method in (BASELINE, *DETECTORS)]
CLINC += [("sentence-transformers/all-MiniLM-L12-v2", m) for m in (DISTANCES[1], "combined")]
FITTED, TESTED = 100, 50  # of each kind of question, for the decoder


def clinc(options: argparse.Namespace, model: str, method: str) -> dict:
    (x, labels), (new, truth) = (
        labelled(options, f"clinc150/{s}", model) for s in ("train", "test")
    )
    outside, rates = truth == "oos", {}
    if method == BASELINE:
        names, targets = number_labels(labels)
        p = fit_head(x, targets, len(names), key=jax.random.key(options.seed)).probabilities(new)
        scores, nearest = 1 - p.max(1), np.array(names)[p.argmax(1)]
    else:
        detector = fit_detector(x, labels, method=method, seed=options.seed)
        scores, nearest = detector.judge(new)
        flagged = scores > detector.threshold
        rates = {"false_alarms": flagged[~outside].mean(), "caught": flagged[outside].mean()}
    accuracy = (np.array(nearest) == truth)[~outside].mean()
    return {"auroc": resampled(roc_area, outside, scores), "accuracy": accuracy} | rates


def separation(
    fitted: np.ndarray, inside: np.ndarray, outside: np.ndarray, **chosen: object
) -> list:
    scores = fit_detector(fitted, **chosen)(np.concatenate([inside, outside]))
    return resampled(roc_area, np.arange(len(scores)) >= len(inside), scores)


def two_classes(options: argparse.Namespace) -> dict:
    (x, labels), (inside, _) = labelled(options, "sst2/train"), labelled(options, "sst2/dev")
    outside, _ = labelled(options, "clinc150/dev")
    return {m: separation(x, inside, outside, labels=labels, method=m) for m in DISTANCES}


def decoder(options: argparse.Namespace, embedding: str) -> dict:
    sizes = {
        "sciq/train": FITTED,
        "nq_open/train": FITTED,
        "sciq/dev": TESTED,
        "webquestions/dev": TESTED,
    }
    rows = [r for name, n in sizes.items() for r in read_jsonl(options.data / f"{name}.jsonl")[:n]]
    features = cached(options.cache, [row["question"] for row in rows], DECODER, embedding)
    x, broad, inside, outside = np.split(features, np.cumsum(list(sizes.values()))[:-1])
    plain, relative = (separation(x, inside, outside, background=b) for b in (None, broad))
    return dict(zip(DISTANCES, (plain, relative), strict=True))


def main(options: argparse.Namespace) -> None:
    experiment, table = Experiment("ood", options), []
    for model, method in CLINC:
        name = model.partition("/")[2]
        experiment.measure(cell := f"clinc {name} {method}", clinc, options, model, method)
        if found := experiment.cells.get(cell):
            shares = [
                f"{found[k]:.1%}" if k in found else "-"
                for k in ("accuracy", "false_alarms", "caught")
            ]
            table.append(
                [
                    name,
                    method if method == BASELINE else f"`{method}`",
                    shown(found["auroc"]),
                    *shares,
                ]
            )
    header = ["features", "score", "AUROC", "accuracy", "false alarms", "caught"]
    experiment.table("ood_clinc", header, table)

    titles = {"two classes": "SST-2 against CLINC, all-MiniLM-L6-v2"}
    experiment.measure("two classes", two_classes, options)
    for embedding in EMBEDDINGS:
        titles[f"decoder {embedding}"] = f"SciQ against WebQuestions, the decoder's {embedding}"
        experiment.measure(f"decoder {embedding}", decoder, options, embedding)
    cells = experiment.cells
    table = [[title, *map(shown, cells[c].values())] for c, title in titles.items() if c in cells]
    experiment.table("ood_other", ["AUROC", *(f"`{name}`" for name in DISTANCES)], table)


if __name__ == "__main__":
    main(feature_arguments(__doc__).parse_args())
