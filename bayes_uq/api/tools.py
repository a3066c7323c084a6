"""The models that a run's steps consult, and the account of them that is kept with its results."""

import hashlib
import inspect
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from functools import lru_cache, partial
from os import PathLike
from pathlib import Path
from typing import Any

from jax.typing import DTypeLike

from bayes_uq.api.loading import generator_for, load, load_nli, load_similarity
from bayes_uq.errors import InputError
from bayes_uq.generation.generator import Generator
from bayes_uq.generation.local import Local
from bayes_uq.generation.options import DEFAULT_SAMPLES
from bayes_uq.models.checkpoint import open_checkpoint
from bayes_uq.posteriors.posterior import DEFAULT_MEMBERS, Posterior
from bayes_uq.scoring.gathering import Desk
from bayes_uq.scoring.nli import NLI, Similarity, compare
from bayes_uq.scoring.planning import Plan
from bayes_uq.scoring.settings import Settings

_SECOND_MODELS = ("verifier", "surrogate")
_load_second = lru_cache(maxsize=len(_SECOND_MODELS))(load)


def desk_for(model: Any) -> Desk:
    """Where a row's coroutine hands queries to a model, an endpoint or a function."""
    generator = generator_for(model)
    return Desk(generator.complete, abilities=generator.abilities)


def make_tools(
    plan: Plan, settings: Settings, generator: Generator | None, dtype: DTypeLike
) -> dict[str, Any]:
    """The evidence that all rows share. Only what the plan needs is loaded."""
    tools: dict[str, Any] = {"settings": settings}
    if generator is not None:
        tools["model"] = desk_for(generator)
    if isinstance(generator, Local):
        tools["unprompted"] = Desk(generator.unprompted)
    for name in plan.needs.intersection(_SECOND_MODELS):
        given = getattr(settings, name)
        if isinstance(given, str | PathLike):
            given = _load_second(str(given), dtype=str(dtype))
        second = generator_for(given)
        if name == "surrogate" and not isinstance(second, Local):
            raise InputError("The surrogate must be a local model, since it scores given text.")
        tools[name] = desk_for(second)
    worker = ThreadPoolExecutor(1)  # meanwhile the first rows are traced, which takes one core
    for name, loader in (("nli", load_nli), ("similarity", load_similarity)):
        if name in plan.needs:
            loading = worker.submit(loader, getattr(settings, name), str(dtype))
            tools[name] = Desk(partial(compare, loading.result), remember=True)
    worker.shutdown(wait=False)
    return tools


def describe(model: Any, settings: Settings, plan: Plan | None, posterior: str | None) -> dict:
    """All that decides a run's results, as JSON. It checks each checkpoint without loading it."""
    described = {field.name: getattr(settings, field.name) for field in fields(settings)}
    described |= identify_model("model", model) | {"posterior": posterior}
    needs = plan.needs if plan else frozenset()
    for name, kind in (("nli", NLI), ("similarity", Similarity)):
        described[f"{name}_fingerprint"] = None
        if name in needs:
            kind.columns(checkpoint := open_checkpoint(described[name]))
            described[f"{name}_fingerprint"] = checkpoint.fingerprint
    for name in _SECOND_MODELS:
        described |= identify_model(name, described[name] if name in needs else None)
    # A default and the same value spelled out are one setting.
    if plan is not None:
        described["scores"] = plan.scores
    if settings.samples is None and needs & {"samples", "draws"}:
        described["samples"] = DEFAULT_SAMPLES
    if settings.members is None and posterior == "dropout":
        described["members"] = DEFAULT_MEMBERS
    own = {s.__name__: _code_digest(s) for s in settings.scores or () if callable(s)}
    return described | ({"own_scores_fingerprint": own} if own else {})


def identify_model(role: str, model: Any) -> dict[str, Any]:
    """A model's name and fingerprint, or its server, under keys that begin with `role`."""
    fingerprint = None
    model = model.module() if isinstance(model, Posterior) else model
    if isinstance(model, str | PathLike):
        name, fingerprint = str(model), open_checkpoint(str(model)).fingerprint
    elif hasattr(model, "fingerprint"):
        name, fingerprint = model.name, model.fingerprint
    elif hasattr(model, "url"):
        where = "endpoint" if role == "model" else f"{role}_endpoint"
        served = {where: model.url, f"{where}_extra_body": getattr(model, "extra_digest", None)}
        return {role: model.model, f"{role}_fingerprint": None, **served}
    else:
        function = getattr(model, "function", model)
        name = model and getattr(function, "__qualname__", type(function).__name__)
    return {role: name, f"{role}_fingerprint": fingerprint}


def _code_digest(function: Any) -> str | None:
    """Of the file that defines a user's score, so that an edited one does not resume a run."""
    path = Path(inspect.getfile(function)) if inspect.isfunction(function) else Path()
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
