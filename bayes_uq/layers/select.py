"""Which layers a method acts on, and how they are swapped for wrapped ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from flax import nnx

from bayes_uq.errors import InputError
from bayes_uq.layers.graph import dotted, modules
from bayes_uq.layers.projection import LINEAR_LAYERS

Where = str | Sequence[str] | Callable[[str, nnx.Module], bool]


@dataclass(frozen=True)
class Paths:
    """A `where` that picks exactly these paths. Unlike a function, it can be compared and saved."""

    paths: tuple[str, ...]

    def __call__(self, path: str, layer: nnx.Module) -> bool:
        return path in self.paths


def select(
    model: nnx.Module, where: Where, *, kinds: tuple[type, ...] = LINEAR_LAYERS
) -> dict[str, nnx.Module]:
    """The layers of the given kinds that `where` picks, by dotted path.

    `where` is a pattern, a list of them, or a function of the path and the layer. A pattern matches
    whole components anywhere in the path, with shell wildcards: `"q_proj"`, `"mlp"` and
    `"layers.3[01]"` all work. One that matches nothing is an error, since the result would be a
    posterior without spread.

    Examples:
        >>> attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0))
        >>> list(select(attention, ["query", "val*"]))
        ['query', 'value']
    """
    layers = modules(model, kinds)
    chosen: set[str] = set()
    for rule in [where] if isinstance(where, str) or callable(where) else list(where) or [""]:
        matched = {
            path
            for path, layer in layers.items()
            if (rule(path, layer) if callable(rule) else fnmatchcase(f".{path}.", f"*.{rule}.*"))
        }
        if not matched:
            examples = ", ".join(list(layers)[:8]) or "none"
            raise InputError(f"where={rule!r} matches no layer. This model's include: {examples}.")
        chosen |= matched
    return {path: layer for path, layer in layers.items() if path in chosen}


def replace_layers(
    model: nnx.Module, paths: Sequence[str], wrapper: Callable[[int, nnx.Module], nnx.Module]
) -> nnx.Module:
    """A copy of the model with `wrapper(i, layer)` at the i-th path. Weights are not copied."""
    numbers = {path: number for number, path in enumerate(paths)}

    def swap(path: tuple, node: nnx.Module) -> nnx.Module:
        number = numbers.get(dotted(path))
        return node if number is None else wrapper(number, node)

    return nnx.recursive_map(swap, nnx.clone(model))


def intercept(model: nnx.Module, path: str, call: Callable[..., Any]) -> Any:
    """A copy of the model in which `call(layer, *inputs)` runs in place of the layer at `path`."""
    return replace_layers(model, [path], lambda _, layer: _Intercepted(layer, call))


class _Intercepted(nnx.Module):
    def __init__(self, layer: nnx.Module, call: Callable[..., Any]) -> None:
        self.layer, self.call = layer, call

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.call(self.layer, *inputs, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "layer" not in vars(self):
            raise AttributeError(name)
        return getattr(self.layer, name)  # such as an embedding's `attend`
