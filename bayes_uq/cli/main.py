"""The entry point. Commands import JAX only once they run, so `--help` is quick."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

from bayes_uq.cli import audit, calibrate, clarify, evaluate, fit, methods, ood, score, select
from bayes_uq.cli.devices import joined
from bayes_uq.cli.terminal import report
from bayes_uq.errors import InputError, RunError


def _warning_reporter() -> Callable[..., None]:
    once = cache(report)

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if "persistent compilation cache" in str(message):  # JAX warns for each program
            from jax import config

            message = (
                f"The compiled programs in {config.values['jax_compilation_cache_dir']} are "
                "damaged or cannot be kept, which costs only time. Delete that folder."
            )
        once(str(message))

    return show


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0 when done, 2 for bad arguments or input, and otherwise 1."""
    parser = argparse.ArgumentParser(
        prog="bayes-uq",
        description="How far to trust a language model's answer, and why.",
        suggest_on_error=True,
    )
    parser.add_argument("--version", action="version", version=version("bayes-uq"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (score, evaluate, calibrate, fit, ood, audit, select, clarify, methods):
        name, summary = command.__name__.rpartition(".")[2], command.__doc__
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    parsed = parser.parse_args(arguments)
    try:
        with joined(parsed), warnings.catch_warnings():
            warnings.showwarning = _warning_reporter()
            return parsed.run(parsed)
    except InputError as error:
        report(f"error: {error}")
        return 1 if isinstance(error, RunError) else 2
    except KeyboardInterrupt:
        resumable = getattr(parsed, "out", None)
        report("Interrupted. The same command resumes." if resumable else "Interrupted.")
        return 1
    except BrokenPipeError:  # as in `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        report(f"error: {error}")
        return 1
