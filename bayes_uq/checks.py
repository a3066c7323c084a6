"""Checks of options. It imports no array library, so that a mistake shows before JAX loads."""

import math
from collections.abc import Collection, Mapping
from dataclasses import fields
from numbers import Real
from typing import Any

from bayes_uq.errors import InputError


def check_count(name: str, value: Any, least: int, most: float = math.inf) -> None:
    """Refuse what is not a whole number in a range."""
    if not (hasattr(value, "__index__") and least <= value <= most):
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be a whole number {bounds}, not {value!r}.")


def check_share(name: str, value: Any, *, whole: bool = False) -> None:
    """Refuse what is not above 0 and below 1; with `whole`, 1 itself passes."""
    if not (isinstance(value, Real) and (0 < float(value) < 1 or (whole and value == 1))):
        most = "at most" if whole else "below"
        raise InputError(f"{name} must be above 0 and {most} 1, as 0.1 is for 10%, not {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Refuse what is not one of a few names."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def check_positive(**settings: float | None) -> None:
    """Refuse a setting that is given and not above zero."""
    for name, value in settings.items():
        if value is not None and not value > 0:
            raise InputError(f"{name} must be above 0, not {value}.")


def parse_options[T](kind: type[T], options: Mapping[str, Any]) -> T:
    """A function's remaining keyword arguments as a dataclass, which checks their values."""
    known = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    if unknown := options.keys() - known:
        raise InputError(f"There is no option {min(unknown)!r}. Options: {', '.join(known)}.")
    return kind(**options)
