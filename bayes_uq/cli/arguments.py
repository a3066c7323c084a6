"""The options that several commands have, and the objects that they stand for."""

import argparse
import json
from contextlib import suppress
from dataclasses import fields
from typing import Any

from bayes_uq.cli.terminal import report
from bayes_uq.errors import InputError


def options_from[T](arguments: argparse.Namespace, kind: type[T], **replaced: Any) -> T:
    """A dataclass of options, with its defaults for those that were not given."""
    given = {field.name: getattr(arguments, field.name, None) for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in (given | replaced).items() if value is not None})


def add_dtype(parser: argparse.ArgumentParser) -> None:
    """Declare the precision of local models."""
    choices = ["float32", "bfloat16"]
    parser.add_argument("--dtype", choices=choices, help="default: the fastest for the hardware")


def add_endpoint_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options that `chosen_model` reads."""
    add = parser.add_argument_group("endpoint", "The key comes from OPENAI_API_KEY.").add_argument
    add("--endpoint", metavar="URL", help="an OpenAI-compatible base URL; --model names its model")
    add("--concurrency", type=int, metavar="N", help="requests in flight; default: 32")
    add("--timeout", type=float, metavar="SECONDS", help="for each attempt; default: 120")
    add("--retries", type=int, metavar="N", help="further attempts; default: 4")
    add("--reply-cache", metavar="DIR|off", help="keeps replies; default: in the user's cache")
    add(
        "--extra-body",
        type=_json_object,
        metavar="JSON",
        help="more fields for its requests",
    )


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    raise argparse.ArgumentTypeError('give a JSON object: {"reasoning_effort": "low"}')


def chosen_model(arguments: argparse.Namespace, role: str, served_at: str) -> Any:
    """A local model's name, or an endpoint."""
    name, url = getattr(arguments, role), getattr(arguments, served_at)
    if url is None:
        return name
    if name is None:
        raise InputError(f"An endpoint needs --{role}, the name that its server gives the model.")

    from bayes_uq.generation.endpoint import Endpoint

    names = ["concurrency", "timeout", "retries", "reply_cache"]
    names += ["extra_body"] * (role == "model")  # a second server may be another vendor's
    given = {key: value for key in names if (value := getattr(arguments, key, None)) is not None}
    cache = given.pop("reply_cache", True)
    return Endpoint(url, name, cache=cache != "off" and cache, **given)


def report_usage(*models: Any) -> None:
    """What each of them that is an endpoint was asked."""
    for endpoint in models:
        if hasattr(endpoint, "usage"):
            report(f"{endpoint.model}: {endpoint.usage}")
