"""What to label next."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray
from scipy.special import entr

from bayes_uq.applications import files
from bayes_uq.applications.arrays import as_features, number_labels
from bayes_uq.applications.embedding import Embedder, Features
from bayes_uq.applications.heads import Head, fit_head
from bayes_uq.applications.options import STOCHASTIC, Selection
from bayes_uq.checks import parse_options
from bayes_uq.errors import InputError
from bayes_uq.measures.acquisition import batch_bald, stochastic_batch
from bayes_uq.records.examples import Examples
from bayes_uq.records.frames import Records
from bayes_uq.records.rows import Row, Rows

SHORTLIST = 1024  # rows of highest BALD that BatchBALD picks among, or four for each pick


class Round(NamedTuple):
    """The labels so far, by row, and the classifier fitted on them, if there can be one."""

    labels: dict[int, Any]
    classes: list[Any]
    head: Head | None

    def predict(self, features: Features) -> list[Any]:
        """Each row's likeliest label."""
        if self.head is None:
            raise InputError("There is no classifier until two different labels are known.")
        return [self.classes[n] for n in self.head.probabilities(as_features(features)).argmax(1)]


def acquire(
    head: Head | None, pool: Features, count: int, *, strategy: str, key: PRNGKeyArray
) -> tuple[Int[np.ndarray, " count"], Float[np.ndarray, " count"]]:
    """The places of `count` rows of the pool, the best first, and the score of each.

    "margin" is 1 less the gap between the two likeliest classes; "entropy" is over all classes;
    "bald" is the epistemic part; "batch_bald" is what a row adds to the earlier picks; "power",
    "softmax" and "rank" draw at random by BALD. "random", or no `head`, gives NaN for each score.
    """
    if head is None or strategy == "random":
        picks = stochastic_batch(np.ones(len(pool)), count, key=key)
        return picks, np.full(count, np.nan)
    if strategy == "margin":
        second, first = np.partition(head.probabilities(pool), -2)[:, -2:].T
        scores = 1 - (first - second)
    elif strategy == "entropy":
        scores = entr(head.probabilities(pool)).sum(1)
    else:
        scores = np.asarray(head.uncertainty(pool).epistemic)
    best = np.argsort(-scores, kind="stable")
    if strategy == "batch_bald":
        shortlist = best[: max(SHORTLIST, 4 * count)]
        picks, gains = batch_bald(head.logits(pool[shortlist]), count, key=key)
        return shortlist[picks], gains
    stochastic = strategy in STOCHASTIC
    picks = stochastic_batch(scores, count, key=key, kind=strategy) if stochastic else best[:count]
    return picks, scores[picks]


def active_learning(
    features: Features,
    annotate: Callable[[list[int]], Sequence[Any]],
    *,
    labels: Mapping[int, Any] | None = None,
    count: int = Selection.count,
    strategy: str = Selection.strategy,
    head: str = Selection.head,
    seed: int = 0,
) -> Iterator[Round]:
    """Pick `count` rows, ask for their labels, fit, and yield; until you stop or no row is left.

    Args:
        annotate: From rows' places to their labels. `None` passes over a row for good.
        labels: Those known at the start, by place. Until two differ, picks are random.
        strategy: See `acquire`.
    """
    Selection(count=count, strategy=strategy, head=head, seed=seed)
    features, known = as_features(features), dict(labels or {})
    if stray := [place for place in known if place not in range(len(features))]:
        raise InputError(f"labels has the place {stray[0]!r}, but there are {len(features)} rows.")
    waiting, key = np.ones(len(features), bool), jax.random.key(seed)
    waiting[list(known)] = False
    latest = _fit(features, known, head, key)
    while len(pool := np.flatnonzero(waiting)):
        key, picking = jax.random.split(key)
        size = min(count, len(pool))
        picks = pool[acquire(latest.head, features[pool], size, strategy=strategy, key=picking)[0]]
        if len(given := list(annotate(picks.tolist()))) != size:
            raise InputError(f"annotate gave {len(given)} labels for {size} rows.")
        known |= {
            n: label for n, label in zip(picks.tolist(), given, strict=True) if label is not None
        }
        waiting[picks] = False
        yield (latest := _fit(features, known, head, key))


def _fit(features: Features, labels: Mapping[int, Any], head: str, key: PRNGKeyArray) -> Round:
    classes, targets = number_labels(list(labels.values()))
    if len(classes) < 2:
        return Round(dict(labels), classes, None)
    fitted = fit_head(features[list(labels)], targets, len(classes), key=key, head=head)
    return Round(dict(labels), classes, fitted)


def select(rows: Rows, *, labelled: Rows | None = None, **options: Any) -> Records:
    """The rows to label next, the best first, each with its `row` number and `scores.acquisition`.

    Args:
        rows: Texts, mappings with a `text`, or a file's `Path`. Those with a `label` are learned.
        labelled: More rows with labels. A text that has a label is never picked, nor any twice.
        **options: Those of `embed`, and `count`, `strategy`, `head` and `seed`.
    """
    return Records(select_records(rows, labelled, parse_options(Selection, options)))


def select_records(
    rows: Rows, labelled: Rows | None, options: Selection, out: Path | None = None
) -> Iterator[Row]:
    """`select`, written to `out`."""
    examples = files.read(files.collection(rows))
    more = None if labelled is None else files.read(files.collection(labelled))
    both = [each for each in (examples, more) if each is not None]
    located = [pair for each in both for pair in zip(each.places, each.rows, strict=True)]
    known = [(where, row) for where, row in located if "label" in row]
    taken, pool = {row["text"] for _, row in known}, []
    for number, row in enumerate(examples.rows):
        if row["text"].strip() and row["text"] not in taken:
            taken.add(row["text"])
            pool.append(number)
    if not pool:
        raise InputError(
            "Every text has a label already. Leave 'label' empty on those to pick from."
        )

    def compute(done: int) -> Iterator[Row]:
        labels = {n: row["label"] for n, (_, row) in enumerate(known)}
        fitting, picking = jax.random.split(jax.random.key(options.seed))
        head, usable, features = None, pool, np.zeros((len(pool), 1))
        why = "The picks are random."
        if len(set(map(str, labels.values()))) < 2:
            why = "The picks are random, since fewer than two different labels are known."
        elif options.strategy != "random":
            embed = files.embedder(options)
            learned = embed.every([row["text"] for _, row in known], [where for where, _ in known])
            head = _fit(learned, labels, options.head, fitting).head
            usable, features = _embedded(examples, pool, embed)
        count = min(options.count, len(usable))
        picks, scores = acquire(head, features, count, strategy=options.strategy, key=picking)
        for pick, score in zip(picks[done:], scores[done:].tolist(), strict=True):
            row = {"row": usable[pick] + 1} | examples.rows[usable[pick]]
            yield files.annotated(row, {"acquisition": None if head is None else score}, why)

    settings = files.identify(options, labelled=more)
    return files.resumed(examples, compute, out, settings, records=min(options.count, len(pool)))


def _embedded(examples: Examples, pool: list[int], embed: Embedder) -> tuple[list[int], Features]:
    """The rows of the pool that have features, and those. One long text should not cost the run."""
    features, faults = embed([examples.rows[number]["text"] for number in pool])
    if faults:
        first = f"{examples.places[pool[min(faults)]]}: {faults[min(faults)]}"
        if len(faults) == len(pool):
            raise InputError(f"No text of the pool can be used. {first}")
        warnings.warn(f"{len(faults)} of {len(pool)} texts cannot be picked. {first}", stacklevel=1)
    return [number for n, number in enumerate(pool) if n not in faults], features
