"""Fine-tune a pretrained model on a file of examples, and save a posterior for `score`."""

import argparse
import sys
from dataclasses import asdict
from pathlib import Path

from bayes_uq.api.recipes import EPOCHS, LEAST_STEPS, METHODS, Training
from bayes_uq.cli.arguments import add_dtype, options_from
from bayes_uq.cli.devices import add_devices
from bayes_uq.cli.terminal import report, unescape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add, default = parser.add_argument, Training()
    rows = "rows of question and answers; question, choices and label; or text and label"
    methods = f"{', '.join(METHODS)}; default: {default.method}"
    add("train", type=Path, metavar="TRAIN", help=rows)
    add("--model", required=True, metavar="ID_OR_DIR", help="a decoder, or an encoder for text")
    add("--out", required=True, type=Path, metavar="DIR", help="the same command resumes")
    add("--method", metavar="NAME", help=methods)
    add("--validation", type=Path, metavar="FILE", help="rows on which to show the loss")
    add_dtype(parser)
    add_devices(parser)

    add = parser.add_argument_group("training").add_argument
    add("--steps", type=int, metavar="N", help=f"default: {EPOCHS} epochs, at least {LEAST_STEPS}")
    add("--batch-size", type=int, metavar="N", help=f"in examples; default: {default.batch_size}")
    add("--accumulate", type=int, metavar="N", help="take each batch in N parts, to save memory")
    add("--remat", action="store_true", help="recompute activations, to save memory")
    add("--learning-rate", type=float, metavar="R", help="Adam's peak; default: by kind of rows")
    add("--members", type=int, metavar="M", help="of an ensemble, or chains of mcmc")
    add("--rank", type=int, metavar="R", help=f"of the adapters; default: {default.rank}")
    add("--layers", type=int, metavar="N", help=f"top layers to adapt; default: {default.layers}")
    add("--seed", type=int, metavar="N", help=f"default: {default.seed}")

    add = parser.add_argument_group("prompt, which is saved for score").add_argument
    add("--system", metavar="TEXT", help="default: none")
    add("--stop", type=unescape, action="append", metavar="TEXT", help=r"ends an answer; \n works")


def run(arguments: argparse.Namespace) -> int:
    """Fit and save."""
    options = asdict(options_from(arguments, Training))  # a mistake shows before JAX loads

    from bayes_uq.api.fine_tuning import fine_tune

    options |= {name: getattr(arguments, name) for name in ("out", "validation", "dtype", "mesh")}
    log = None if sys.stderr.isatty() else _log  # a terminal has the progress bar
    fine_tune(arguments.model, arguments.train, report=log, **options)
    report(f"{arguments.out} holds the posterior. Give it to `bayes-uq score` as --posterior.")
    return 0


def _log(figures: dict[str, float]) -> None:
    shown = (f"{name} {value:.4g}" for name, value in figures.items() if name != "step")
    report(f"Step {figures['step']}: {', '.join(shown)}")
