"""Short requests to any generator, for the applications that need one."""

from collections.abc import Mapping
from string import Template
from typing import Any

from bayes_uq.api.loading import generator_for
from bayes_uq.scoring.gathering import Desk
from bayes_uq.scoring.templates import TEMPLATES


def desk_for(model: Any) -> Desk:
    """Where a row's coroutine hands queries to a model, an endpoint or a function."""
    generator = generator_for(model)
    return Desk(generator.complete, abilities=generator.abilities)


def filled(name: str, replacements: Mapping[str, str], **fields: str) -> str:
    """A template's text. What the fields hold is never read as a template in its turn."""
    return Template(replacements.get(name, TEMPLATES[name])).substitute(fields)
