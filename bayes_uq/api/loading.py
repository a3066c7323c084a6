"""Loading models, and keeping what is costly to set up from one call to the next."""

import operator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import jax
import platformdirs
from flax import nnx

from bayes_uq.devices.mesh import MeshLike
from bayes_uq.errors import InputError
from bayes_uq.generation.engine import Engine
from bayes_uq.generation.function import Function
from bayes_uq.generation.generator import Generator
from bayes_uq.generation.local import Local
from bayes_uq.models.language_model import LanguageModel, load_language_model
from bayes_uq.posteriors.methods.mc_dropout import mc_dropout
from bayes_uq.posteriors.posterior import Posterior, wrap
from bayes_uq.scoring.nli import NLI, Similarity
from bayes_uq.scoring.settings import DEFAULT_MODEL

load_nli = lru_cache(maxsize=1)(NLI)
load_similarity = lru_cache(maxsize=1)(Similarity)


def load(
    name: str | Path = DEFAULT_MODEL, *, dtype: str | None = None, mesh: MeshLike = None
) -> LanguageModel:
    """A language model, from a hub id or a folder of safetensors.

    `dtype` is "float32" or "bfloat16"; by default bfloat16 where the hardware multiplies it
    natively. Unless JAX has a compilation cache, it is given one in the user's cache folder.
    With a `mesh` such as "data=2,model=2", scoring and fitting run on it: `model` splits the
    weights, and `data` holds copies that share the rows. By default all devices are used.

    Examples:
        >>> load("tests/data/checkpoints/smollm2", dtype="float32")
        LanguageModel('tests/data/checkpoints/smollm2', float32)
    """
    keep_compiled_programs()
    return load_language_model(name, dtype=dtype, mesh=mesh)


def keep_compiled_programs() -> None:
    """Let a second run compile nothing. Our programs are too small for JAX's own threshold."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        folder = platformdirs.user_cache_path("bayes_uq") / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


class Engines:
    """A model's centre, and the members that were last drawn for it."""

    def __init__(self, model: LanguageModel | Posterior) -> None:
        self.leaves = jax.tree.leaves(model)
        self.centre = Engine(model)
        # A copy, since a reference to the key would keep this entry of `_ENGINES` alive for ever.
        self._given = jax.tree.map(lambda x: x, model) if isinstance(model, Posterior) else None
        self._drawn: dict[tuple[int, int | None], Engine] = {}

    @cached_property
    def posterior(self) -> Posterior:
        """The posterior that was given, or else untrained dropout around the model."""
        return self._given or wrap(self.centre.model, mc_dropout())

    def members(self, seed: int, count: int | None) -> Engine:
        """The engine that runs these members."""
        if (seed, count) not in self._drawn:
            key = jax.random.key(seed)
            self._drawn = {(seed, count): Engine(self.posterior, key=key, members=count)}
        return self._drawn[seed, count]


_ENGINES: WeakKeyDictionary[LanguageModel | Posterior, Engines] = WeakKeyDictionary()


def engines_for(model: LanguageModel | Posterior) -> Engines:
    """The engines of a model, made again if its weights have changed since they were last used."""
    if isinstance(model, LanguageModel | Posterior) and model in _ENGINES:
        known, leaves = _ENGINES[model], jax.tree.leaves(model)
        if len(leaves) == len(known.leaves) and all(
            map(operator.is_, leaves, known.leaves, strict=True)
        ):
            return known
    if not isinstance(model.module() if isinstance(model, Posterior) else model, LanguageModel):
        raise InputError(
            f"Expected what bq.load(...) returns, or a posterior over it, not {model!r:.80}."
        )
    engines = _ENGINES[model] = Engines(model)
    return engines


def generator_for(model: Any) -> Generator:
    """A model, a posterior's centre, an endpoint or a function, as a generator."""
    if hasattr(type(model), "complete") and "abilities" in dir(model):
        return model
    if callable(model) and not isinstance(model, nnx.Module | Posterior):
        return Function(model)
    return Local(engines_for(model).centre)
