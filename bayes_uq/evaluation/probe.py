"""A linear probe: how wrong an answer looks from the model's hidden state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from bayes_uq.errors import InputError
from bayes_uq.records.rows import details_of
from bayes_uq.scoring.settings import STATE

States = Float[np.ndarray, "rows width"]

_PENALTIES = np.logspace(-0.5, 2, 6)  # times the width


@dataclass(frozen=True)
class Probe:
    """Call it on states for a number that rises with the chance of error; NaN for a missing one."""

    weights: list[float]
    offset: float

    def __call__(self, states: States) -> Float[np.ndarray, " rows"]:
        if np.isnan(states).all():
            return np.full(len(states), np.nan)
        if states.shape[1] != len(self.weights):
            raise InputError(f"Its {STATE} has {states.shape[1]} values, not {len(self.weights)}.")
        return states @ np.array(self.weights) + self.offset


def states_of(records: Sequence[Mapping[str, Any]]) -> States:
    """Each record's hidden state, or NaN where it has none."""
    found = [details_of(record).get(STATE) for record in records]
    try:
        blank = [np.nan] * max(len(state or [0]) for state in found)
        return np.array([state or blank for state in found], float).reshape(len(found), len(blank))
    except TypeError, ValueError:
        raise InputError(f"Each {STATE} must be a list of numbers, all of one length.") from None


def has_states(records: Sequence[Mapping[str, Any]]) -> bool:
    """Whether any record has a hidden state."""
    return not np.isnan(states_of(records)).all()


def fit_probe(
    states: States,
    correct: Bool[np.ndarray, " rows"],
    folds: Sequence[tuple[Int[np.ndarray, " train"], Int[np.ndarray, " test"]]],
) -> tuple[Probe, Float[np.ndarray, " rows"]]:
    """A ridge regression of errors on standardised states, and each row's held-out prediction.

    What is fitted next must see the latter: on its own rows, a probe looks far better than it is.
    """
    from sklearn.linear_model import Ridge, RidgeCV  # here, since applying a probe needs neither

    known, held_out = np.isfinite(states).all(1), np.full(len(states), np.nan)
    if min(known[train].sum() for train, _ in folds) < 2:
        return Probe([0.0] * states.shape[1], 0.0), held_out
    mean, std = states[known].mean(0), states[known].std(0)
    std[std == 0] = 1
    x, y = (states - mean) / std, 1.0 - correct
    whole = RidgeCV(_PENALTIES * x.shape[1]).fit(x[known], y[known])
    for train, test in folds:
        seen = train[known[train]]
        held_out[test] = x[test] @ Ridge(whole.alpha_).fit(x[seen], y[seen]).coef_
    weights = whole.coef_ / std
    return Probe(weights.tolist(), -float(weights @ mean)), held_out
