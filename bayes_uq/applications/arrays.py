"""Checks on the features and labels that users bring."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from bayes_uq.applications.embedding import Features
from bayes_uq.errors import InputError
from bayes_uq.scoring.text import normalise

MAX_CLASSES = 2000


def as_features(features: Any, rows: int | None = None) -> Features:
    """A user's array, once it is known to be a finite matrix with this many rows."""
    try:
        array = np.asarray(features)
    except ValueError:
        raise InputError("The rows of features differ in length. Make them all as long.") from None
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
    plain = [label.tolist() if hasattr(label, "tolist") else label for label in labels]
    for number, label in enumerate(plain, 1):
        if label is None or isinstance(label, list) or label != label:
            raise InputError(f"Label {number} is {label!r:.60}. Give a class's name or number.")
    named = dict(sorted({str(label): label for label in plain}.items()))
    if len(named) > MAX_CLASSES:
        raise InputError(f"There are {len(named):,} different labels; the most is {MAX_CLASSES:,}.")
    forms: dict[str, str] = {}
    for name in named:
        if (alike := forms.setdefault(normalise(name), name)) != name:
            problem = f"The labels {alike!a} and {name!a} count as two classes."
            warnings.warn(f"{problem} If they are one, spell them alike.", stacklevel=1)
    places = {name: place for place, name in enumerate(named)}
    return list(named.values()), np.array([places[str(label)] for label in plain], np.int32)
