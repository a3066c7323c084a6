"""MC dropout (Gal and Ghahramani 2016)."""

from __future__ import annotations  # JAX would evaluate those that name unimported types

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from bayes_uq.errors import InputError
from bayes_uq.layers.dropout import FeatureDropout
from bayes_uq.layers.graph import Weights, join_path
from bayes_uq.layers.projection import LINEAR_LAYERS
from bayes_uq.layers.select import Where, replace_layers, select
from bayes_uq.posteriors.subspace import Placement, Subspace

if TYPE_CHECKING:
    from bayes_uq.posteriors.training import Problem, State

DEFAULT_RATE = 0.1


@dataclass(frozen=True, kw_only=True)
class MCDropout(Subspace):
    """See `mc_dropout`. Its `params` are the rates, by layer."""

    rate: float | None = None

    def attach(self, model: nnx.Module, key: PRNGKeyArray) -> tuple[nnx.Module, Weights]:
        where, rate = self.where, DEFAULT_RATE
        if self.on == "lora":
            paths = [join_path(path, "dropout") for path in self.adapted_paths(model)]
            on_adapters = jnp.float32(rate if self.rate is None else self.rate)
            return self.place(model, key, dropout=True), dict.fromkeys(paths, on_adapters)
        if where is None:
            where, rate = _default_sites(model)
        layers = select(model, where, kinds=(*LINEAR_LAYERS, nnx.Dropout))
        rates = {
            path: jnp.float32(getattr(layer, "rate", 0) or rate if self.rate is None else self.rate)
            for path, layer in layers.items()
        }
        return replace_layers(model, list(layers), lambda _, layer: FeatureDropout(layer)), rates

    def draw(self, params: Weights, key: PRNGKeyArray, index: Int[Array, ""]) -> Weights:
        keys = jax.random.bits(jax.random.fold_in(key, index), (len(params), 2), jnp.uint32)
        member = {}
        for number, path in enumerate(sorted(params)):
            member[join_path(path, "key")] = keys[number]
            member[join_path(path, "rate")] = params[path]
        return member

    def pick(self, placed: nnx.Module) -> dict[str, nnx.Variable]:
        # `where` places the masks; without adapters, every weight trains.
        return Subspace.pick(replace(self, where=None), placed)

    @property
    def updates_state(self) -> bool:
        return self.on == "weights"

    def objective(
        self,
        problem: Problem,
        trainable: Weights,
        state: State,
        batch: PyTree,
        key: PRNGKeyArray,
    ) -> tuple[Float[Array, ""], Weights]:
        masks = self.draw(problem.posterior.params, key, jnp.int32(0))
        nll, buffers = problem.nll(state.buffers | trainable | masks, batch)
        return nll + self.penalty(problem, trainable), buffers


def mc_dropout(rate: float | None = None, **placement: Unpack[Placement]) -> MCDropout:
    """Members differ by dropout masks, each fixed over positions and batch rows.

    It needs no fitting. `fit` trains the weights with the masks on, one for each example.

    Args:
        rate: The share of features dropped. By default that of the model's own dropout layers,
            or else 0.1.
        placement: `where` names dropout layers to switch on, and linear layers whose input to
            mask. By default these are the model's own `nnx.Dropout` layers or, if it has none, all
            linear layers; a pretrained decoder brings its own measured defaults. `rank` adds LoRA
            adapters there, masks only their input, and trains only them and the head. See
            `Subspace` for the rest.
    """
    if rate is not None and not 0 <= rate < 1:
        raise InputError(f"The dropout rate must be at least 0 and below 1, not {rate}.")
    if placement.get("on") in ("rank_one", "head"):
        raise InputError("mc_dropout trains all weights or LoRA. Place its masks with where=.")
    return MCDropout(rate=rate, **placement)


def _default_sites(model: nnx.Module) -> tuple[Where, float]:
    if hasattr(model, "dropout_defaults"):
        return model.dropout_defaults()
    if any(_is_trained_dropout("", layer) for _, layer in nnx.iter_modules(model)):
        return _is_trained_dropout, DEFAULT_RATE
    return lambda _, layer: isinstance(layer, LINEAR_LAYERS), DEFAULT_RATE


def _is_trained_dropout(path: str, layer: nnx.Module) -> bool:
    return isinstance(layer, nnx.Dropout) and layer.rate > 0
