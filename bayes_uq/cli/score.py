"""Answer each row of a file, and score how uncertain the answer is."""

import argparse
import runpy
import sys
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from bayes_uq.cli.arguments import (
    add_dtype,
    add_endpoint_arguments,
    chosen_model,
    options_from,
    report_usage,
)
from bayes_uq.cli.devices import add_devices
from bayes_uq.cli.score_table import table_row
from bayes_uq.cli.terminal import print_json, progress_bar, report, unescape
from bayes_uq.errors import InputError
from bayes_uq.generation.options import DEFAULT_SAMPLES
from bayes_uq.scoring.settings import CHOICES, DEFAULT_MODEL, Settings

if TYPE_CHECKING:
    from bayes_uq.api.files import Run

_NAMED_ROWS = 20  # rows with a fault that get a line of their own on stderr
_LOG_SECONDS = 30  # between lines of progress, where stderr is no terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add, default = parser.add_argument, Settings()
    add("input", type=Path, metavar="INPUT", help="JSON Lines, JSON, CSV, TSV or a question a line")
    add("--out", type=Path, metavar="FILE", help="write JSON Lines here; the same command resumes")
    add("--limit", type=int, metavar="N", help="only the first N rows; a later run can go on")
    add("--model", metavar="ID_OR_DIR", help=f"default: the posterior's, or {DEFAULT_MODEL}")
    add("--scores", metavar="A,B,...", help="from `bayes-uq methods`, all, or FILE.py:FUNCTION")
    add("--posterior", metavar="dropout|DIR", help="adds aleatoric and epistemic; DIR is from fit")
    add("--members", type=int, metavar="M", help="draws; default: all of an ensemble, or 8")
    add("--calibration", type=Path, metavar="FILE", help="from calibrate; adds error_probability")
    add_dtype(parser)
    add_devices(parser)

    add = parser.add_argument_group("generation").add_argument
    add("--samples", type=int, metavar="N", help=f"beside the answer; default: {DEFAULT_SAMPLES}")
    add("--adaptive", action="store_true", help="draw fewer where the score settles early")
    add("--max-new-tokens", type=int, metavar="N", help=f"default: {default.max_new_tokens}")
    add("--stop", type=unescape, action="append", metavar="TEXT", help=r"ends an answer; \n works")
    add("--system", metavar="TEXT", help="replaces the default, which asks for a short answer")
    add("--temperature", type=float, metavar="T", help="of the samples; default: 1")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens; default: all")
    add("--top-p", type=float, metavar="P", help="sample from this much probability; default: 1")
    add("--seed", type=int, metavar="N", help=f"default: {default.seed}")

    add_endpoint_arguments(parser)

    add = parser.add_argument_group("meaning").add_argument
    add("--nli", metavar="ID_OR_DIR", help=f"compares answers; default: {default.nli}")
    add("--nli-input", choices=CHOICES["nli_input"], help="'answers' leaves the question out")
    add("--similarity", metavar="ID_OR_DIR", help=f"for SAR, CoCoA; default: {default.similarity}")
    add("--claims", choices=CHOICES["claims"], help="the units of long answers; default: sentences")

    add = parser.add_argument_group("scores that ask a model").add_argument
    add("--templates", metavar="FILE.toml", help="replaces their prompts")
    add("--max-reply-tokens", type=int, metavar="N", help=f"default: {default.max_reply_tokens}")
    add("--verifier", metavar="ID_OR_DIR", help="SAC3's second model")
    add("--verifier-endpoint", metavar="URL", help="where it is served, if it is not local")
    add("--surrogate", metavar="ID_OR_DIR", help="a local model that lends its probabilities")
    add("--surrogate-weight", type=float, metavar="W", help=f"default: {default.surrogate_weight}")


def run(arguments: argparse.Namespace) -> int:
    """Score the file. The status is 1 if a row was left without an answer."""
    named = arguments.scores
    scores = None if named is None else [_load_score(name.strip()) for name in named.split(",")]
    model = chosen_model(arguments, "model", "endpoint")
    verifier = chosen_model(arguments, "verifier", "verifier_endpoint")
    settings = options_from(arguments, Settings, scores=scores, verifier=verifier)

    from bayes_uq.api.files import score_file

    names = ("posterior", "calibration", "dtype", "mesh", "out", "limit")
    chosen = {name: getattr(arguments, name) for name in names}
    try:
        with score_file(arguments.input, settings, model=model, **chosen) as job:
            if not job.has_model:
                report("The rows bring their text, so no model is used. --model adds likelihoods.")
            elif job.brings_answer:
                report(
                    "Each row's own 'answer' is scored. If it is the right one, name it 'answers'."
                )
            counts = _show(job, arguments.out, every_score=settings.scores is not None)
    finally:
        report_usage(model, settings.verifier)
    _summarise(job.rows, counts, arguments.out)
    if counts["unanswered"] and arguments.out and arguments.endpoint:
        report(
            f"To ask again for those, delete {arguments.out}. Kept replies are not paid for twice."
        )
    return 1 if counts["unanswered"] else 0


def _load_score(name: str) -> Any:
    """The function that FILE.py:FUNCTION names. Only the command line can have a file run."""
    if name.endswith(".py"):
        raise InputError(f"Name the function too: {name}:FUNCTION.")
    path, _, function = name.rpartition(":")
    if not path.endswith(".py"):
        return name
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}, which should define the score {function}.")
    try:
        found = runpy.run_path(path).get(function)
    except Exception as error:
        raise InputError(f"Running {path} failed with {type(error).__name__}: {error}") from None
    if not callable(found):
        raise InputError(f"{path} defines no function {function!r}.")
    return found


def _show(job: Run, out: Path | None, *, every_score: bool) -> Counter[str]:
    """Go through the records, with progress, and count what went wrong."""
    counts: Counter[str] = Counter()
    with progress_bar() as bar:
        if job.done:
            report(f"{job.done} of {job.rows} rows are in {out} already.", bar.console)
        task = bar.add_task("Scoring", total=job.rows, completed=job.done)
        for number, record in enumerate(job.records, 1):
            if out is None and sys.stdout.isatty():
                console, first = Console(), number == 1
                row = table_row(record, every_score=every_score, header=first, width=console.width)
                console.print(row)
            elif out is None:
                print_json(record)
            counts["truncated"] += record.get("truncated") is True
            counts["unanswered"] += record["answer"] is None
            counts["faulty"] += "errors" in record
            if "errors" in record and counts["faulty"] <= _NAMED_ROWS:
                name = f" (id {record['id']!r})" if "id" in record else ""
                what, reason = next(iter(record["errors"].items()))
                what = "" if what == "answer" else f", {what}"
                report(f"Row {number}{name}{what}: {reason}", bar.console)
            if number == job.done + 1:  # loading and compiling say nothing about the time left
                began = logged = time.monotonic()
            if number > job.done:
                bar.advance(task)
                if bar.disable and time.monotonic() > logged + _LOG_SECONDS:
                    logged = time.monotonic()
                    left = (logged - began) * (job.rows - number) / (number - job.done - 1)
                    report(f"{number} of {job.rows} rows, about {left:.0f} s left.")
    return counts


def _summarise(rows: int, counts: Counter[str], out: Path | None) -> None:
    if out is not None:
        report(f"{out} holds {rows} rows, as JSON Lines.")
    elif sys.stdout.isatty():
        report("Higher is less certain. --out FILE keeps every score and the samples.")
    if counts["truncated"]:
        report(f"{counts['truncated']} of {rows} answers were cut off: raise --max-new-tokens.")
    if counts["faulty"]:
        report(f"{counts['faulty']} of {rows} rows have errors; {counts['unanswered']} no answer.")
