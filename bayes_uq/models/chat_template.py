"""A checkpoint's chat template, rendered in a sandbox with the helpers that transformers offers."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bayes_uq.errors import InputError


def render_chat(
    template: str, messages: Sequence[Mapping[str, Any]], special_tokens: Mapping[str, str]
) -> str:
    """The text of a conversation, up to where the assistant's next turn starts.

    If the template refuses a system message, as Gemma 2's does, it opens the user's first one.

    Examples:
        >>> template = "{{ bos_token }}{{ messages[0].content }}"
        >>> render_chat(template, [{"role": "user", "content": "Hi"}], {"bos_token": "<s>"})
        '<s>Hi'
    """
    try:
        return _compile(template).render(
            messages=messages,
            add_generation_prompt=True,
            tools=None,
            documents=None,
            enable_thinking=False,  # or Qwen3 would spend the answer's tokens on reasoning
            **special_tokens,
        )
    except Exception as error:  # a template is a program, so it can fail in any way
        if [message.get("role") for message in messages[:2]] == ["system", "user"]:
            system, user, *rest = messages
            joined = {**user, "content": f"{system['content']}\n\n{user['content']}"}
            return render_chat(template, [joined, *rest], special_tokens)
        raise InputError(f"The model's chat template failed on these messages: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's tokens for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(template)
