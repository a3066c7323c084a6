"""One file a method. Each defines one `Method`, and a function named as the file that makes it.

Saving and `bayes-uq fit` find a method by its file, whose name is thus part of the saved format.
"""

from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType

NAMES = tuple(module.name for module in iter_modules(__path__))


def module_of(name: str) -> ModuleType:
    """A method's file. Any other name is a `KeyError`, and imports nothing."""
    if name not in NAMES:
        raise KeyError(name)
    return import_module(f"{__name__}.{name}")
