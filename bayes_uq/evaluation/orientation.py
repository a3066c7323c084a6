"""Which way each score points, and which scores are probabilities."""

import re

import numpy as np
from jaxtyping import Float

from bayes_uq.errors import InputError
from bayes_uq.evaluation.scored import Names, Scored, choose

_OF_ERROR = re.compile(r"error_prob(ability)?|p_(false|wrong|error|incorrect)", re.IGNORECASE)
_OF_SUCCESS = re.compile(r"(.*[_ ])?(confidence|prob|probability)|p_(true|correct)", re.IGNORECASE)


def orient(
    scored: Scored, *, flip: Names, probabilities: Names
) -> tuple[dict[str, Float[np.ndarray, " rows"]], list[str]]:
    """The scores, all rising with uncertainty, and the names of those that are then P(wrong).

    A flipped score that lies from 0 to 1 becomes one minus itself, and any other its negative.
    """
    flipped, declared = choose(flip, scored.scores), choose(probabilities, scored.scores)
    columns, of_error = {}, []
    for name, values in scored.scores.items():
        outside = (values < 0) | (values > 1)
        if name in declared and outside.any():
            row = outside.argmax()
            raise InputError(
                f"{scored.places[row]}: {name!r} is {values[row]:g}. A probability is from 0 to 1."
            )
        named = (_OF_SUCCESS if name in flipped else _OF_ERROR).fullmatch(name)
        if name in declared or (named and not outside.any()):
            of_error.append(name)
        columns[name] = (0 if outside.any() else 1) - values if name in flipped else values
    return columns, of_error
