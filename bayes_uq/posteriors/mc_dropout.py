"""MC dropout (Gal and Ghahramani 2016)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from bayes_uq.errors import InputError
from bayes_uq.layers.dropout import FeatureDropout
from bayes_uq.layers.graph import Weights, join_path
from bayes_uq.layers.projection import LINEAR_LAYERS
from bayes_uq.layers.select import Where, replace_layers, select
from bayes_uq.posteriors.posterior import Method

DEFAULT_RATE = 0.1


@dataclass(frozen=True)
class MCDropout(Method):
    """See `mc_dropout`. Its `params` are the rates, by layer."""

    rate: float | None
    where: Where | None

    def attach(self, model: nnx.Module, key: PRNGKeyArray | None) -> tuple[nnx.Module, Weights]:
        where, rate = self.where, DEFAULT_RATE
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


def mc_dropout(rate: float | None = None, *, where: Where | None = None) -> MCDropout:
    """Members differ by dropout masks, each fixed over positions and batch rows.

    Args:
        rate: The share of features dropped. By default that of the model's own dropout layers,
            or else 0.1.
        where: Dropout layers to switch on, and linear layers whose input to mask; see
            `bayes_uq.layers.select`. By default the model's own `nnx.Dropout` layers, or, if it has
            none, all linear layers. A pretrained decoder brings its own measured defaults.
    """
    if rate is not None and not 0 <= rate < 1:
        raise InputError(f"The dropout rate must be at least 0 and below 1, not {rate}.")
    return MCDropout(rate, tuple(where) if isinstance(where, list) else where)


def _default_sites(model: nnx.Module) -> tuple[Where, float]:
    if hasattr(model, "dropout_defaults"):
        return model.dropout_defaults()
    if any(_is_trained_dropout("", layer) for _, layer in nnx.iter_modules(model)):
        return _is_trained_dropout, DEFAULT_RATE
    return lambda _, layer: isinstance(layer, LINEAR_LAYERS), DEFAULT_RATE


def _is_trained_dropout(path: str, layer: nnx.Module) -> bool:
    return isinstance(layer, nnx.Dropout) and layer.rate > 0
