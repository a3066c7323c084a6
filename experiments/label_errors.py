"""Finding flipped and real label errors beside cleanlab, and following human disagreement."""

import argparse
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.stats import entropy, spearmanr

from bayes_uq.api.loading import keep_compiled_programs
from bayes_uq.applications.arrays import number_labels
from bayes_uq.applications.label_errors import audit_features
from bayes_uq.devices.precision import choose_dtype
from bayes_uq.evaluation.metrics import aupr
from bayes_uq.scoring.nli import NLI
from bayes_uq.scoring.settings import Settings
from experiments.embedded import feature_arguments, kept, labelled, resampled, shown
from experiments.runner import ROOT, Experiment, read_jsonl

FLIPPED = 0.1
CLASSES = ("entailment", "neutral", "contradiction")


def precision(wrong: np.ndarray, scores: np.ndarray) -> float:
    return aupr(scores, ~wrong)


def beside_cleanlab(
    options: argparse.Namespace,
    x: np.ndarray,
    given: np.ndarray,
    wrong: np.ndarray,
    ours: np.ndarray,
) -> dict:
    """cleanlab gets the best of its settings, as judged on these very rows."""
    with TemporaryDirectory() as folder:
        asked, answered = Path(folder, "in.npz"), Path(folder, "out.npz")
        np.savez(asked, features=x, labels=given)
        script = ROOT / "experiments" / "peers" / "cleanlab_audit.py"
        subprocess.run([options.peer_python, script, asked, answered], check=True)
        theirs = dict(np.load(answered))
    figures = {setting: precision(wrong, scores) for setting, scores in theirs.items()}
    best = theirs[max(figures, key=figures.get)]
    gain = resampled(lambda w, a, b: precision(w, a) - precision(w, b), wrong, ours, best)
    return {
        "rows": len(x),
        "wrong": wrong.mean(),
        "ours": precision(wrong, ours),
        "cleanlab": figures,
        "gain": gain,
    }


def flipped(options: argparse.Namespace, name: str) -> dict:
    x, labels = labelled(options, name)
    x, labels = x[labels.astype(str) != "oos"], labels[labels.astype(str) != "oos"]
    (names, truth), random = number_labels(labels), np.random.default_rng(options.seed)
    wrong = random.permutation(len(x)) < FLIPPED * len(x)
    given = (truth + wrong * random.integers(1, len(names), len(x))) % len(names)
    found = audit_features(x, given, seed=options.seed)
    accused = np.array(found.verdict) == "probably wrong"
    return beside_cleanlab(options, x, given, wrong, found.label_error) | {
        "accused_are_wrong": wrong[accused].mean(),
        "wrong_are_accused": accused[wrong].mean(),
        "suggestion_is_right": (np.array(found.suggested_label) == truth)[wrong].mean(),
    }


def verdicts(options: argparse.Namespace) -> dict:
    x, labels = labelled(options, "clinc150/dev")
    random, inside = np.random.default_rng(options.seed), labels != "oos"
    names = np.unique(labels[inside])
    changed = ~inside | (random.random(len(x)) < FLIPPED)
    given = np.where(changed, random.choice(names, len(x)), labels)
    found = np.array(audit_features(x, given, seed=options.seed).verdict)
    kinds = {
        "right": given == labels,
        "flipped": inside & (given != labels),
        "out of scope": ~inside,
    }
    possible = ("plausible", "doubtful", "probably wrong", "unfamiliar")
    return {
        kind: {v: int(np.sum(found[rows] == v)) for v in possible} for kind, rows in kinds.items()
    }


def pair_features(options: argparse.Namespace, rows: list[dict]) -> np.ndarray:
    """An NLI model's log-probabilities. A sentence encoder sees little of how two texts relate."""
    pairs = [(row["premise"], row["hypothesis"]) for row in rows]

    def compute() -> np.ndarray:
        keep_compiled_programs()
        found = NLI(Settings.nli, choose_dtype(None))(pairs)
        return np.log([found[pair] for pair in pairs])

    return kept(options.cache, [Settings.nli, pairs], compute)


def varierr(options: argparse.Namespace) -> dict:
    rows = read_jsonl(options.data / "varierr/test.jsonl")
    given = [(n, c) for n, row in enumerate(rows) for c in CLASSES if row["label_counts"].get(c)]
    x, labels = (
        pair_features(options, rows)[[n for n, _ in given]],
        np.array([CLASSES.index(c) for _, c in given]),
    )
    wrong = np.array([c in rows[n]["error_labels"] for n, c in given])
    return beside_cleanlab(options, x, labels, wrong, audit_features(x, labels).label_error)


def chaosnli(options: argparse.Namespace) -> dict:
    rows = read_jsonl(options.data / "chaosnli/test.jsonl")
    counts = np.array([[row["label_counts"][c] for c in CLASSES] for row in rows])
    x, people = pair_features(options, rows), entropy(counts, axis=1)
    random = np.random.default_rng(options.seed)
    found = audit_features(x, [random.choice(3, p=n / n.sum()) for n in counts])  # one rater each
    scores = {"`aleatoric`": found.aleatoric, "`epistemic`": found.epistemic}
    scores["the NLI model's own entropy"] = entropy(np.exp(x), axis=1)
    return {k: resampled(lambda a, b: spearmanr(a, b)[0], people, v) for k, v in scores.items()}


def main(options: argparse.Namespace) -> None:
    experiment = Experiment("label_errors", options)
    for name in ("clinc150/train", "clinc150/dev", "sst2/train"):
        experiment.measure(name.removesuffix("/train"), flipped, options, name)
    for function in (verdicts, varierr, chaosnli):
        experiment.measure(function.__name__, function, options)
    cells = experiment.cells
    titles = {
        "clinc150": "CLINC150",
        "clinc150/dev": "CLINC150, development",
        "sst2": "SST-2",
        "varierr": "VariErr",
    }
    table = [
        [
            title,
            f"{c['rows']:,}",
            f"{c['wrong']:.0%}",
            f"{c['ours']:.4f}",
            f"{max(c['cleanlab'].values()):.4f}",
            shown(c["gain"], 4),
        ]
        for name, title in titles.items()
        if (c := cells.get(name))
    ]
    header = ["data", "labels", "wrong", "`label_error`", "cleanlab", "difference"]
    experiment.table("audit", header, table)
    if counts := cells.get("verdicts"):
        table = [[kind, *found.values()] for kind, found in counts.items()]
        experiment.table("audit_verdicts", ["rows", *counts["right"]], table)
    table = [[name, shown(figure, 2)] for name, figure in cells.get("chaosnli", {}).items()]
    experiment.table("audit_chaosnli", ["score", "Spearman's ρ with the raters' entropy"], table)


if __name__ == "__main__":
    parser = feature_arguments(__doc__)
    parser.add_argument("--peer-python", type=Path, help="one that has cleanlab")
    main(parser.parse_args())
