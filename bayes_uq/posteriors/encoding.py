"""Settings as JSON, and back. Decoding constructs nothing but this library's own dataclasses."""

from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any

import numpy as np

from bayes_uq.errors import InputError
from bayes_uq.posteriors import methods
from bayes_uq.posteriors.method import Method

# The settings that are no methods, with their modules.
_PARTS = {
    "Bernoulli": "posteriors.likelihoods",
    "Categorical": "posteriors.likelihoods",
    "Gaussian": "posteriors.likelihoods",
    "NoiseContrastive": "posteriors.priors",
    "Paths": "layers.select",
    "ScaleMixture": "posteriors.priors",
    "Unsaved": "posteriors.encoding",
}


@dataclass(frozen=True)
class Unsaved:
    """Stands for a user's own object, such as a prior: fitting needs it and predicting does not."""

    name: str

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_") or attribute == "name":
            raise AttributeError(attribute)
        return self()

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        raise InputError(
            f"This posterior was fitted with your own {self.name}, which is code and was not "
            "saved. It can predict; to fit again, wrap the model anew."
        )


def encode(value: Any) -> Any:
    """Settings as JSON. What is neither plain data nor this library's leaves only its name."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    name, module = type(value).__name__, type(value).__module__
    if isinstance(value, Method) and module.startswith(f"{methods.__name__}."):
        name = module.rpartition(".")[2]
    elif module != f"bayes_uq.{_PARTS.get(name)}":
        return encode(Unsaved(getattr(value, "__name__", name)))
    return {"type": name} | {f.name: encode(getattr(value, f.name)) for f in fields(value)}  # type: ignore[arg-type]


def decode(value: Any) -> Any:
    """The settings that `encode` wrote. An unknown type is a `KeyError`."""
    if isinstance(value, list):
        return tuple(decode(item) for item in value)
    if not isinstance(value, dict):
        return value
    settings = {name: decode(item) for name, item in value.items() if name != "type"}
    return _class_of(value["type"])(**settings)


def _class_of(name: str) -> type:
    if name in _PARTS:
        return getattr(import_module(f"bayes_uq.{_PARTS[name]}"), name)
    module = methods.module_of(name)
    kinds = (x for x in vars(module).values() if isinstance(x, type) and issubclass(x, Method))
    return next(kind for kind in kinds if kind.__module__ == module.__name__)
