"""A model as a static structure and a flat dictionary of arrays."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array

Weights = dict[str, Array]


class Graph:
    """A model without its arrays. Equal structures are one object, so `jit` compares them fast."""

    def __init__(self, definition: nnx.GraphDef, layout: Any, names: tuple[str, ...]) -> None:
        self._definition, self._layout, self.names = definition, layout, names

    def merge(self, weights: Weights) -> Any:
        """The model with these arrays, in variables of its own."""
        state = self._layout.unflatten([weights[name] for name in self.names])
        return nnx.merge(self._definition, state)

    def outline(self) -> Any:
        """The model with placeholders for arrays, to look at its layers and variables' types."""
        return self.merge(dict.fromkeys(self.names, 0))  # type: ignore[arg-type]


_intern = lru_cache(maxsize=256)(Graph)


def split(model: nnx.Module) -> tuple[Graph, Weights]:
    """A model's structure, and its arrays by dotted path. A tied array appears once.

    Examples:
        >>> graph, weights = split(nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
        >>> sorted(weights), graph.merge(weights).out_features
        (['bias', 'kernel'], 3)
    """
    definition, state = nnx.split(model)
    leaves, layout = jax.tree.flatten_with_path(state)
    weights = {_leaf_name(path): leaf for path, leaf in leaves}
    return _intern(definition, layout, tuple(weights)), weights


def variables(model: nnx.Module) -> dict[str, nnx.Variable]:
    """A model's variables, under the names that `split` gives their arrays."""
    state = nnx.to_flat_state(nnx.state(model, nnx.Variable))
    return {dotted(path): variable for path, variable in state}


def parameters(model: nnx.Module) -> dict[str, nnx.Variable]:
    """Those of its variables that train."""
    return {name: v for name, v in variables(model).items() if isinstance(v, nnx.Param)}


def modules(model: nnx.Module, kinds: Any = object) -> dict[str, Any]:
    """A model's layers of these types, by dotted path. The model's own is empty."""
    found = nnx.iter_modules(model)
    return {dotted(path): module for path, module in found if isinstance(module, kinds)}


def dotted(keys: Iterable[Any]) -> str:
    """One of Flax's paths as text."""
    return ".".join(map(str, keys))


def join_path(*parts: str) -> str:
    """Join dotted paths, of which the model's own is empty."""
    return ".".join(part for part in parts if part)


def _leaf_name(path: tuple) -> str:
    # A variable holds its array in an attribute, which adds nothing to the name.
    keys = [key for key in path if not isinstance(key, jax.tree_util.GetAttrKey)]
    return jax.tree_util.keystr(tuple(keys), simple=True, separator=".")
