"""Which scores a run gives, and the steps that they take."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np

from bayes_uq.errors import InputError
from bayes_uq.generation.remote import api_key, quoted
from bayes_uq.scoring.adaptive import more_samples
from bayes_uq.scoring.settings import STATE, Settings
from bayes_uq.scoring.steps import Step
from bayes_uq.scoring.table import DEFAULTS, GIVEN, REQUIREMENTS, SCORES, STEPS

_LACKING = {
    "text": "a model to ask: give --model or --endpoint",
    "log_probs": "token log-probabilities, which this run's generator does not give",
    "alternatives": "the likeliest tokens at each position, which this generator does not give",
    "weights": "a local model's weights",
    "posterior": "a posterior with at least 2 members, such as --posterior dropout",
    "verifier": "a second model: give --verifier",
    "surrogate": "a local surrogate model: give --surrogate",
}


class Plan(NamedTuple):
    """A run's scores, its steps in the order that they run, and all the evidence that they use."""

    scores: tuple[str, ...]
    steps: tuple[Step, ...]
    needs: frozenset[str]


def requirements(name: str, table: Mapping[str, Step] = STEPS) -> list[str]:
    """The keys of `REQUIREMENTS` that a score cannot do without."""
    needs = closure([name], table)
    return [key for key, evidence in REQUIREMENTS.items() if not needs.keys().isdisjoint(evidence)]


def closure(names: Iterable[str], table: Mapping[str, Step] = STEPS) -> dict[str, None]:
    """The names and all that they need, each after its own needs."""
    ordered: dict[str, None] = {}
    for name in names:
        ordered |= closure(table[name].needs if name in table else (), table) | {name: None}
    return ordered


def make_plan(
    settings: Settings,
    abilities: Collection[str],
    *,
    members: bool,
    also: Sequence[str] = (),
    later: str = "",
) -> Plan:
    """Plan the scores of `settings`, and `also` these, for a generator with these abilities.

    `later` names a score that may be asked for, but that the caller adds.
    """
    offered = {*abilities, *["posterior"] * members}
    offered |= {name for name in ("verifier", "surrogate") if getattr(settings, name) is not None}
    table, asked = dict(STEPS), list[str]()
    if settings.claims == "atomic":
        table["claims"] = table["atomic_claims"]._replace(name="claims")

    def obstacle(name: str) -> str | None:
        if lacking := [key for key in requirements(name, table) if key not in offered]:
            no_model = "text" not in offered and lacking[0] in ("log_probs", "alternatives")
            return "log-probabilities: give --model" if no_model else _LACKING[lacking[0]]
        sampled = not closure([name], table).keys().isdisjoint(("samples", "draws"))
        if settings.adaptive and sampled and not table[name].steady:
            return "the same number of samples for every row, which --adaptive does not draw"
        return None

    def possible(names: Iterable[str]) -> list[str]:
        none = settings.samples == 0 and "text" in offered  # without a model, the rows bring them
        unsampled = ("samples", "draws", "member_samples") if none else ()
        kept = (name for name in names if closure([name], table).keys().isdisjoint(unsampled))
        return [name for name in kept if not obstacle(name)]

    for entry in [*(settings.scores or possible(DEFAULTS)), *also]:
        if entry in ("all", later):
            asked += possible(SCORES) if entry == "all" else []
            continue
        if callable(entry):
            step = _own_score(entry, table)
            table[step.name], entry = step, step.name
        elif entry != STATE and (entry not in table or not table[entry].family):
            raise InputError(f"There is no score {entry!r}. {_hint(entry)}")
        if reason := obstacle(entry):
            raise InputError(
                f"{entry} needs {reason}. This run can give: {', '.join(possible(SCORES))}."
            )
        asked.append(entry)

    # The table's order, not the user's, so that the models get the same batches. Full matrices come
    # before clusters, which then find their pairs known; the members' pairs come last.
    needs = closure(sorted(closure(asked, table), key=_place), table)
    steps = [table[name] for name in needs if name in table]
    if settings.adaptive and not needs.keys().isdisjoint(("samples", "draws")):
        if "text" not in offered or (settings.samples is not None and settings.samples < 2):
            raise InputError("--adaptive needs a model, and --samples of at least 2.")
        first = closure(more_samples.needs)
        rest = [step for step in steps if step.name not in first]
        steps = [*(table[name] for name in first if name in table), more_samples, *rest]
        needs |= first | {"more_samples": None}
    return Plan(tuple(dict.fromkeys(asked)), tuple(steps), frozenset(needs))


def _place(name: str) -> int:
    order = [name for name in STEPS if name != "member_meanings"]
    return order.index(name) if name in order else len(order)


def _hint(name: str) -> str:
    if name == "error_probability":
        return "It comes with --calibration FILE, from `bayes-uq calibrate`."
    known = {score.published.casefold(): score.name for score in SCORES.values() if score.published}
    known |= {score: score for score in SCORES}
    close = get_close_matches(name.casefold(), known, n=1)
    guess = f"Did you mean {known[close[0]]!r}? " if close else ""
    return f"{guess}`bayes-uq methods` lists them."


def _own_score(function: Callable[..., Any], table: Mapping[str, Step]) -> Step:
    """A user's function. Whatever it raises costs that row's score alone."""
    name = getattr(function, "__name__", "")
    if not name.isidentifier() or name in table or name in GIVEN:
        raise InputError(f"A score is named after its function, and {name!r} is not a free name.")
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    parameters = signature.parameters.values()
    needs = tuple(p.name for p in parameters if p.default is p.empty)
    if unknown := [need for need in needs if need not in table and need not in GIVEN]:
        raise InputError(
            f"{name} has the parameter {unknown[0]!r}, which names no evidence and no score. "
            f"Evidence: {', '.join(n for n in [*GIVEN, *STEPS] if n not in SCORES)}."
        )

    @contextmanager
    def contained() -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            said = quoted(error, api_key())
            raise InputError(f"{name} failed with {type(error).__name__}: {said}") from error

    def call(evidence: Sequence[Any]) -> Any:
        # Copies, since `samples.sort()` would otherwise change the record and later scores.
        own = (copy(x) if isinstance(x, list | dict | np.ndarray) else x for x in evidence)
        return function(**dict(zip(needs, own, strict=True)))

    def compute(*evidence: Any) -> float:
        with contained():
            return float(call(evidence))

    async def compute_later(*evidence: Any) -> float:
        with contained():
            return float(await call(evidence))

    waits = inspect.iscoroutinefunction(function)
    return Step(name, needs, compute_later if waits else compute, family="own", steady=True)
