"""Which labels are wrong? Each row is judged by a classifier that never saw it."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from bayes_uq.applications import files
from bayes_uq.applications.arrays import as_features, number_labels
from bayes_uq.applications.embedding import Features
from bayes_uq.applications.heads import Head, fit_head
from bayes_uq.applications.ood import distance
from bayes_uq.applications.options import Auditing
from bayes_uq.checks import parse_options
from bayes_uq.errors import InputError
from bayes_uq.measures.neighbours import neighbours_vote
from bayes_uq.records.frames import Records
from bayes_uq.records.rows import Row, Rows

NOISE = 0.1  # the share of labels that training takes to be random
ODDS = 9  # how much likelier another class must be for a label to be "probably wrong"
FAMILIAR = 0.95  # the quantile of distance beyond which a row is strange to the classifier
SCORES = ("label_error", "aleatoric", "epistemic", "unfamiliarity")
_TRIAL_ROWS, _NARROWEST = 3000, 16  # held-out rows that choose the prior, and its limit
_LEAST_VOTE = 0.02  # so that the neighbours alone rule out no class


class Audit(NamedTuple):
    """An entry for each row. See docs/label_errors.md."""

    label_error: Float[np.ndarray, " rows"]
    aleatoric: Float[np.ndarray, " rows"]
    epistemic: Float[np.ndarray, " rows"]
    unfamiliarity: Float[np.ndarray, " rows"]
    suggested_label: list[Any]
    verdict: list[str]


def audit_features(
    features: Features,
    labels: Sequence[Any],
    *,
    folds: int = Auditing.folds,
    head: str = Auditing.head,
    seed: int = 0,
) -> Audit:
    """`audit` for arrays. Rows with equal features share a fold, so none vouches for its twin."""
    Auditing(folds=folds, head=head, seed=seed)
    features, (names, given) = as_features(features, len(labels)), number_labels(labels)
    _check_classes(len(names))
    fold, rows = _folds(features, given, folds, seed), np.arange(len(given))
    keys, count = jax.random.split(jax.random.key(seed), folds), len(names)

    @cache
    def judge(number: int, narrowing: int) -> Head:
        x, y = features[fold != number], given[fold != number]
        return fit_head(x, y, count, key=keys[number], head=head, noise=NOISE, narrowing=narrowing)

    def evidence(narrowing: int) -> float:
        tried = range(min(folds, math.ceil(_TRIAL_ROWS * folds / len(rows))))
        found = [judge(n, narrowing).probabilities(features[fold == n]) for n in tried]
        return _likelihood(np.concatenate(found), np.concatenate([given[fold == n] for n in tried]))

    narrowing = 1  # where the features say little, the usual prior would let a head learn noise
    while narrowing < _NARROWEST and evidence(2 * narrowing) > evidence(narrowing):
        narrowing *= 2
    predicted, votes = np.empty((2, len(rows), count))
    (aleatoric, epistemic, far), unseen = np.empty((3, len(rows))), np.empty(len(rows), bool)
    for number in range(folds):
        held_out, fitted = fold == number, judge(number, narrowing)
        x, y, new = features[~held_out], given[~held_out], features[held_out]
        predicted[held_out] = fitted.probabilities(new)
        _, aleatoric[held_out], epistemic[held_out] = fitted.uncertainty(new)
        votes[held_out] = neighbours_vote(x, y, new, classes=count)
        far[held_out], unseen[held_out] = _distance(x, y, new), ~np.isin(given[held_out], y)
    probabilities = max(_blends(predicted, votes), key=lambda blend: _likelihood(blend, given))
    own, suggested = probabilities[rows, given], probabilities.argmax(1)
    unfamiliarity = np.searchsorted(np.sort(far), far) / len(far)
    verdicts = _verdicts(own, probabilities.max(1), unseen | (unfamiliarity >= FAMILIAR))
    proposed = [names[place] for place in suggested]
    return Audit(1 - own, aleatoric, epistemic, unfamiliarity, proposed, verdicts)


def _likelihood(probabilities: Float[np.ndarray, "rows classes"], labels: np.ndarray) -> float:
    """The mean log-probability of labels of which a share is random."""
    own = probabilities[np.arange(len(labels)), labels]
    return float(np.log((1 - NOISE) * own + NOISE / probabilities.shape[1]).mean())


def _blends(predicted: np.ndarray, votes: np.ndarray) -> Iterator[np.ndarray]:
    """A linear head misses what is local, which the neighbours add, with more or less weight."""
    for own in (predicted, predicted**0.75):
        for power in (0, 0.25, 0.5, 1):
            product = own * (votes + _LEAST_VOTE) ** power
            yield product / product.sum(1, keepdims=True)


def _distance(x: Features, y: np.ndarray, new: Features) -> Float[np.ndarray, " rows"]:
    """From the nearest class; from all rows if no class has two different ones."""
    try:
        return distance(x, y)(new)[0]
    except InputError:
        return distance(x, np.zeros_like(y))(new)[0]


def _verdicts(own: np.ndarray, best: np.ndarray, strange: Bool[np.ndarray, " rows"]) -> list[str]:
    cases = [own >= best, strange, best >= ODDS * own]
    return np.select(cases, ["plausible", "unfamiliar", "probably wrong"], "doubtful").tolist()


def _folds(
    features: Features, labels: np.ndarray, folds: int, seed: int
) -> Int[np.ndarray, " rows"]:
    """Distinct rows are dealt out in turn, class by class."""
    first: dict[bytes, int] = {}
    twins = np.array([first.setdefault(row.tobytes(), n) for n, row in enumerate(features)])
    if len(first) < 2 * folds:
        raise InputError(f"{folds} folds need {2 * folds} different rows, not {len(first)}.")
    distinct = np.random.default_rng(seed).permutation(list(first.values()))
    fold = np.empty(len(features), int)
    fold[distinct[np.argsort(labels[distinct], kind="stable")]] = np.arange(len(distinct)) % folds
    return fold[twins]


def _check_classes(count: int) -> None:
    if count < 2:
        raise InputError("An audit needs labels of two or more classes.")


def audit(rows: Rows, **options: Any) -> Records:
    """Each row of `text` and `label` with `scores.label_error`, `suggested_label` and a `verdict`.

    Args:
        rows: Mappings, or a file's `Path`.
        **options: Those of `embed`; `folds`; `head`, the posterior over the classifier; and `seed`.
    """
    return Records(audit_records(rows, parse_options(Auditing, options)))


def audit_records(rows: Rows, options: Auditing, out: Path | None = None) -> Iterator[Row]:
    """`audit`, written to `out`. A row without a label or a usable text gets null scores."""
    examples = files.read(files.collection(rows))
    _check_classes(len({str(row["label"]) for row in examples.rows if "label" in row}))

    def compute(done: int) -> Iterator[Row]:
        asked = [row["text"] if "label" in row else "" for row in examples.rows]
        features, faults = files.embedder(options)(asked)
        if not len(features):
            raise InputError(f"No row can be used. {examples.places[0]}: {faults[0]}")
        labels = [row["label"] for n, row in enumerate(examples.rows) if n not in faults]
        audited = audit_features(
            features, labels, folds=options.folds, head=options.head, seed=options.seed
        )
        found = zip(*audited, strict=True)
        for n, row in enumerate(examples.rows):
            *values, suggested, verdict = (
                [None] * len(Audit._fields) if n in faults else next(found)
            )
            scores = {
                k: None if v is None else float(v) for k, v in zip(SCORES, values, strict=True)
            }
            fault = faults.get(n) if "label" in row else "The row has no label."
            if n >= done:
                yield files.annotated(
                    row, scores, fault, suggested_label=suggested, verdict=verdict
                )

    return files.resumed(examples, compute, out, files.identify(options))
