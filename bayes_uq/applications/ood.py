"""Out-of-distribution detection: how unlike the training texts is a new one?"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from bayes_uq.applications import files
from bayes_uq.applications.arrays import as_features, number_labels
from bayes_uq.applications.embedding import Features
from bayes_uq.applications.options import DISTANCES, Detection
from bayes_uq.checks import parse_options
from bayes_uq.errors import InputError
from bayes_uq.evaluation.conformal import conformal_quantile
from bayes_uq.measures.class_gp import class_means, fit_class_gp
from bayes_uq.measures.mahalanobis import fit_gaussians, mahalanobis
from bayes_uq.records.examples import Examples
from bayes_uq.records.frames import Records
from bayes_uq.records.rows import Row, Rows

SHRINKAGE = 0.5  # far more than Ledoit and Wolf's, which did worse on CLINC's development rows
MANY_CLASSES = 10  # K means span K - 1 directions, and the relative distance sees few others
_MOST_HELD_OUT = 1000
_MOST_COMBINED = 20_000  # training rows, whose kernel matrix takes 1.6 GB
_CHUNK = 8192  # rows that are embedded, scored and written together

Scorer = Callable[[Features], tuple[Float[np.ndarray, " rows"], Int[np.ndarray, " rows"]]]


@dataclass(frozen=True)
class Detector:
    """Call it on features for their scores. One above `threshold` is out of distribution."""

    method: str
    threshold: float
    labels: list[Any]
    width: int
    scorer: Scorer

    def __call__(self, features: Features) -> Float[np.ndarray, " rows"]:
        """Each row's score. Higher is further out."""
        return self.judge(features)[0]

    def judge(self, features: Features) -> tuple[Float[np.ndarray, " rows"], list[Any]]:
        """Each row's score, and its nearest label, which is `None` if training had none."""
        features = as_features(features)
        if features.shape[1] != self.width:
            raise InputError(f"It was fitted on {self.width} features, not {features.shape[1]}.")
        scores, nearest = self.scorer(features)
        return scores, [self.labels[place] for place in nearest]


def fit_detector(
    features: Features,
    labels: Sequence[Any] | None = None,
    *,
    background: Features | None = None,
    method: str | None = None,
    false_alarms: float = Detection.false_alarms,
    seed: int = 0,
) -> Detector:
    """Learn what in-distribution features look like.

    Args:
        background: Features of broad, different data, for the relative distance. By default that
            uses the training rows without their labels.
        method: "mahalanobis", "relative_mahalanobis", that "combined" with an exact GP, or for a
            posterior's epistemic uncertainty "sngp", "deep_gp", "laplace" or "dropout". By default
            the relative distance if there is a background or there are 10 classes, else the plain.
        false_alarms: The share of new in-distribution rows that may exceed the threshold, on
            average. A fifth of the rows, up to 1,000, are held out of the fit to set it.

    Examples:
        >>> detector = fit_detector(np.random.default_rng(0).normal(size=(200, 2)))
        >>> (detector(np.array([[0, 0], [9, 9]])) > detector.threshold).tolist()
        [False, True]
    """
    Detection(method=method, false_alarms=false_alarms, seed=seed)
    features = as_features(features, None if labels is None else len(labels))
    unlabelled = [None], np.zeros(len(features), np.int32)
    names, classes = unlabelled if labels is None else number_labels(labels)
    method = _method(method, len(names), background is not None)
    count = _held_out(len(features), false_alarms, method)
    held_out, kept = np.split(np.random.default_rng(seed).permutation(len(features)), [count])
    if method in DISTANCES:
        broad = features[kept] if background is None else as_features(background)
        if broad.shape[1] != features.shape[1]:
            raise InputError("The background must have as many features as the training rows.")
        scorer = distance(features[kept], classes[kept], None if method == DISTANCES[0] else broad)
    elif method == "combined":
        scorer = _combined(features[kept], classes[kept], len(names), features[held_out])
    else:
        scorer = _epistemic(features[kept], classes[kept], len(names), method, seed)
    threshold = float(conformal_quantile(scorer(features[held_out])[0], 1 - false_alarms))
    return Detector(method, threshold, names, features.shape[1], scorer)


def distance(
    features: Features, classes: Int[np.ndarray, " rows"], background: Features | None = None
) -> Scorer:
    """The distance from the nearest class, less that from any background; and that class."""
    present, fitted = np.unique(classes), fit_gaussians(features, classes, shrinkage=SHRINKAGE)
    broad = None if background is None else fit_gaussians(background, shrinkage=SHRINKAGE)

    def scorer(new: Features) -> tuple[np.ndarray, np.ndarray]:
        distances = mahalanobis(fitted, new)
        usual = 0 if broad is None else mahalanobis(broad, new)[:, 0]
        return distances.min(1) - usual, present[distances.argmin(1)]

    return scorer


def _combined(features: Features, classes: np.ndarray, count: int, typical: Features) -> Scorer:
    """The relative distance less a GP's highest mean, each in units of its spread on `typical`."""
    relative, gp = distance(features, classes, features), fit_class_gp(features, classes, count)
    units = relative(typical)[0].std() or 1, class_means(gp, typical).max(1).std() or 1

    def scorer(new: Features) -> tuple[np.ndarray, np.ndarray]:
        means = class_means(gp, new)
        return relative(new)[0] / units[0] - means.max(1) / units[1], means.argmax(1)

    return scorer


def _epistemic(features: Features, classes: np.ndarray, count: int, name: str, seed: int) -> Scorer:
    import jax

    from bayes_uq.applications.heads import fit_head  # here, since a distance needs no training

    head = fit_head(features, classes, count, key=jax.random.key(seed), head=name)
    return lambda x: (np.asarray(head.uncertainty(x).epistemic), head.probabilities(x).argmax(1))


def _method(method: str | None, classes: int, has_background: bool) -> str:
    method = method or DISTANCES[has_background or classes >= MANY_CLASSES]
    if has_background and method != DISTANCES[1]:
        raise InputError(f"Only relative_mahalanobis uses a background, and {method} does not.")
    if classes < 2 and method != DISTANCES[0] and not has_background:
        other = " or a background of other texts," * (method == DISTANCES[1])
        raise InputError(f"{method} needs labels of two or more classes,{other} to fit on.")
    return method


def _held_out(rows: int, false_alarms: float, method: str) -> int:
    if method == "combined" and rows > _MOST_COMBINED:
        raise InputError(
            f"combined takes up to {_MOST_COMBINED:,} training rows, not {rows:,}, since its "
            "memory grows with their square. Give fewer, or use relative_mahalanobis."
        )
    needed = math.ceil(1 / false_alarms - 1 - 1e-9) or 1
    if rows < (least := max(2 * needed, 4)):
        raise InputError(
            f"A threshold for false alarms of {false_alarms:g} needs at least {least} training "
            f"rows, not {rows}. Add rows, or allow more false alarms."
        )
    return max(min(rows // 5, _MOST_HELD_OUT), needed)


def detect_ood(
    train: Rows, rows: Rows, *, background: Rows | None = None, **options: Any
) -> Records:
    """Each of `rows` with `scores.ood`, `out_of_distribution` and, given labels, `nearest_label`.

    All three are texts, mappings with a `text`, or a file's `Path`. The options are those of
    `embed` and `fit_detector`.
    """
    return Records(ood_records(train, rows, background, parse_options(Detection, options)))


def ood_records(
    train: Rows, rows: Rows, background: Rows | None, options: Detection, out: Path | None = None
) -> Iterator[Row]:
    """`detect_ood`, written to `out` as it goes. Everything is checked before the model loads."""
    known, new = files.read(files.collection(train)), files.read(rows)
    broad = None if background is None else files.read(files.collection(background))
    labels = _labels(known)
    method = _method(options.method, len(set(map(str, labels or ()))), broad is not None)
    _held_out(len(known.rows), options.false_alarms, method)

    def compute(done: int) -> Iterator[Row]:
        embed = files.embedder(options)
        detector = fit_detector(
            files.features_of(known, embed),
            labels,
            background=None if broad is None else files.features_of(broad, embed),
            method=method,
            false_alarms=options.false_alarms,
            seed=options.seed,
        )
        for start in range(done, len(new.rows), _CHUNK):
            chunk = new.rows[start : start + _CHUNK]
            features, faults = embed([row["text"] for row in chunk])
            judged = zip(*(detector.judge(features) if len(features) else ()), strict=True)
            for n, row in enumerate(chunk):
                score, nearest = (None, None) if n in faults else next(judged)
                score = None if score is None else float(score)
                fields = {
                    "out_of_distribution": None if score is None else score > detector.threshold
                }
                fields |= {"nearest_label": nearest} if labels else {}
                yield files.annotated(row, {"ood": score}, faults.get(n), **fields)

    settings = files.identify(options, train=known, background=broad) | {"method": method}
    return files.resumed(new, compute, out, settings)


def _labels(train: Examples) -> list[Any] | None:
    lacking = [at for at, row in zip(train.places, train.rows, strict=True) if "label" not in row]
    if 0 < len(lacking) < len(train.rows):
        raise InputError(f"{lacking[0]} has no 'label'. Label every training row, or none.")
    return None if lacking else [row["label"] for row in train.rows]
