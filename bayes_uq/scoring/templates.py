"""The prompts that scores send to a model, and users' replacements for them."""

import tomllib
from collections.abc import Mapping
from importlib.resources import files
from os import PathLike
from pathlib import Path
from string import Template

from bayes_uq.errors import InputError

TEMPLATES: dict[str, str] = tomllib.loads(
    (files(__package__) / "templates.toml").read_text("utf-8")
)


def filled(name: str, replacements: Mapping[str, str], **fields: str) -> str:
    """A template's text. What the fields hold is never read as a template in its turn."""
    return Template(replacements.get(name, TEMPLATES[name])).substitute(fields)


def check_templates(given: Mapping[str, str] | str | PathLike[str]) -> dict[str, str]:
    """Replacements by name, from a mapping or a TOML file."""
    if not isinstance(given, Mapping):
        try:
            given = tomllib.loads(Path(given).read_text("utf-8-sig"))
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise InputError(f"Cannot read templates from {given} as TOML: {error}") from None
    for name, text in given.items():
        if name not in TEMPLATES:
            raise InputError(f"There is no template {name!r}. Templates: {', '.join(TEMPLATES)}.")
        if not (isinstance(text, str) and text.strip() and Template(text).is_valid()):
            raise InputError(f"The template {name} must be text, with $$ for a dollar sign.")
        known = Template(TEMPLATES[name]).get_identifiers()
        used, needed = set(Template(text).get_identifiers()), set(known) - {"question", "phrases"}
        if not needed <= used <= set(known) or (known == ["question"] and not used):
            fields = ", ".join(f"${field}" for field in known) or "none"
            raise InputError(f"The template {name} must use its own fields, which are: {fields}.")
    return dict(given)
