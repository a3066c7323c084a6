"""Scores and sources of evidence are functions. Their parameters name the evidence that they need.

    @score("consistency", "confidence", "0 to 1", "Cole et al. 2023")
    def mismatch_rate(answer, samples): ...

One that needs a model is `async`, and awaits a `Desk`.
"""

import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Kind = Literal["uncertainty", "confidence"]
NATS, UNIT = "0 or more nats", "0 to 1"


class Step(NamedTuple):
    """A source of evidence or, if it has a `family`, a score, which rises with uncertainty.

    Attributes:
        kind: "uncertainty" describes the distribution of answers, "confidence" the one given.
        published: What its paper calls it, where that is not obvious.
        steady: Whether it is comparable between rows with different numbers of samples.
    """

    name: str
    needs: tuple[str, ...]
    compute: Callable[..., Any]
    description: str = ""
    family: str = ""
    kind: Kind = "confidence"
    range: str = ""
    citation: str = ""
    published: str = ""
    steady: bool = False


def source(function: Callable[..., Any]) -> Step:
    """Make a function a source of the evidence that is named after it."""
    summary = " ".join((inspect.getdoc(function) or "").split("\n\n")[0].split())
    return Step(function.__name__, tuple(inspect.signature(function).parameters), function, summary)


def score(
    family: str, kind: Kind, range: str, citation: str, *, published: str = "", steady: bool = False
) -> Callable[[Callable[..., Any]], Step]:
    """Make a function a score. Its docstring's first paragraph describes it."""
    return lambda function: source(function)._replace(
        family=family, kind=kind, range=range, citation=citation, published=published, steady=steady
    )
