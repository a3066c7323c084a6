"""Checks on the features and labels that users bring."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from bayes_uq.applications.embedding import Features
from bayes_uq.errors import InputError

MAX_CLASSES = 2000


def as_features(features: Any, rows: int | None = None) -> Features:
    """A user's array, once it is known to be a finite matrix with this many rows."""
    array = np.asarray(features)
    if array.ndim != 2 or not array.size or array.dtype.kind in "OSU":
        raise InputError(f"Features must be numbers of shape [rows, features], not {array.shape}.")
    if rows is not None and len(array) != rows:
        raise InputError(f"There are {len(array)} rows of features for {rows} labels or texts.")
    array = array.astype(np.float32, copy=False)
    if not (finite := np.isfinite(array).all(1)).all():
        raise InputError(f"Row {finite.argmin() + 1} of the features is not finite.")
    return array


def number_labels(labels: Sequence[Any]) -> tuple[list[Any], Int[np.ndarray, " rows"]]:
    """The classes, and each label's place among them. 1 is "1", as it is in a CSV file."""
    plain = [label.item() if hasattr(label, "item") else label for label in labels]
    named = dict(sorted({str(label): label for label in plain}.items()))
    if len(named) > MAX_CLASSES:
        raise InputError(f"There are {len(named):,} different labels; the most is {MAX_CLASSES:,}.")
    places = {name: place for place, name in enumerate(named)}
    return list(named.values()), np.array([places[str(label)] for label in plain], np.int32)
