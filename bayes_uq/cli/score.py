"""Answer each row of a file, and say how uncertain the answer is."""

import argparse
import sys
import time
from collections import Counter
from dataclasses import fields
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from bayes_uq.cli.terminal import plain, print_json, progress_bar, report, unescape
from bayes_uq.generation.options import DEFAULT_SAMPLES
from bayes_uq.scoring.settings import DEFAULT_MODEL, NLI_INPUTS, Settings

_HEADLINE = ("semantic_entropy", "total", "aleatoric", "epistemic")
_HEADLINE_WITHOUT_POSTERIOR = ("semantic_entropy", "sequence_nll", "perplexity")
_NAMED_ROWS = 20  # rows with a fault that get a line of their own on stderr
_LOG_SECONDS = 30  # between lines of progress, where stderr is no terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add, default = parser.add_argument, Settings()
    add("input", type=Path, metavar="INPUT", help="JSON Lines, JSON, CSV, TSV or a question a line")
    add("--out", type=Path, metavar="FILE", help="write JSON Lines here; the same command resumes")
    add("--model", metavar="ID_OR_DIR", help=f"default: the posterior's, or {DEFAULT_MODEL}")
    add("--scores", metavar="A,B,...", help="see `bayes-uq methods`; default: all that apply")
    add("--posterior", metavar="dropout|DIR", help="adds aleatoric and epistemic; DIR is from fit")
    add("--members", type=int, metavar="M", help="draws; default: all of an ensemble, or 8")
    add("--dtype", choices=["float32", "bfloat16"], help="default: the fastest for the hardware")

    add = parser.add_argument_group("generation").add_argument
    add("--samples", type=int, metavar="N", help=f"beside the answer; default: {DEFAULT_SAMPLES}")
    add("--max-new-tokens", type=int, metavar="N", help=f"default: {default.max_new_tokens}")
    add("--stop", type=unescape, action="append", metavar="TEXT", help=r"ends an answer; \n works")
    add("--system", metavar="TEXT", help="replaces the default, which asks for a short answer")
    add("--temperature", type=float, metavar="T", help="of the samples; default: 1")
    add("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens; default: all")
    add("--top-p", type=float, metavar="P", help="sample from this much probability; default: 1")
    add("--seed", type=int, metavar="N", help=f"default: {default.seed}")

    add = parser.add_argument_group("meaning").add_argument
    add("--nli", metavar="ID_OR_DIR", help=f"compares answers; default: {default.nli}")
    add("--nli-input", choices=NLI_INPUTS, help="'answers' leaves the question out of the pairs")


def run(arguments: argparse.Namespace) -> int:
    """Score the file. The status is 1 if a row was left without an answer."""
    given = {field.name: getattr(arguments, field.name) for field in fields(Settings)}
    settings = Settings(**{name: value for name, value in given.items() if value is not None})

    from bayes_uq.api.files import score_file

    chosen = {name: getattr(arguments, name) for name in ("model", "posterior", "dtype", "out")}
    counts: Counter[str] = Counter()
    with score_file(arguments.input, settings, **chosen) as job, progress_bar() as bar:
        if job.done:
            report(f"{job.done} of {job.rows} rows are in {arguments.out} already.", bar.console)
        task = bar.add_task("Scoring", total=job.rows, completed=job.done)
        for number, record in enumerate(job.records, 1):
            if arguments.out is None and sys.stdout.isatty():
                Console().print(_table_row(record, settings.scores, header=number == 1))
            elif arguments.out is None:
                print_json(record)
            counts["truncated"] += record.get("truncated") is True
            counts["unanswered"] += record["answer"] is None
            counts["faulty"] += "errors" in record
            if "errors" in record and counts["faulty"] <= _NAMED_ROWS:
                name = f" (id {record['id']!r})" if "id" in record else ""
                report(f"Row {number}{name}: {next(iter(record['errors'].values()))}", bar.console)
            if number == job.done + 1:  # loading and compiling say nothing about the time left
                began = logged = time.monotonic()
            if number > job.done:
                bar.advance(task)
                if bar.disable and time.monotonic() > logged + _LOG_SECONDS:
                    logged = time.monotonic()
                    left = (logged - began) * (job.rows - number) / (number - job.done - 1)
                    report(f"{number} of {job.rows} rows, about {left:.0f} s left.")
    _summarise(job.rows, counts, arguments.out)
    return 1 if counts["unanswered"] else 0


def _table_row(record: dict[str, Any], asked: tuple[str, ...] | None, *, header: bool) -> Table:
    """One record. The widths are fixed, so rows that are printed one by one line up."""
    scores = record["scores"]
    headline = _HEADLINE if "total" in scores else _HEADLINE_WITHOUT_POSTERIOR
    names = list(scores) if asked else [name for name in headline if name in scores]
    table = Table(box=None, show_header=header, expand=True, pad_edge=False)
    table.add_column("question", ratio=3, overflow="fold")
    table.add_column("answer", ratio=2, overflow="fold")
    for name in names:
        width = max(6, *map(len, name.split("_")))
        table.add_column(name.replace("_", " "), justify="right", width=width)
    question = record.get("question") or record.get("prompt") or str(record.get("text", ""))
    question = (record["messages"][-1]["content"] if "messages" in record else question).strip()
    given = record["answer"]
    answer = Text("no answer", "red") if given is None else plain(str(given), "bold")
    if record.get("truncated") is True:
        answer.append(" [cut off]", "yellow")
    values = ("-" if scores[name] is None else f"{scores[name]:.3f}" for name in names)
    table.add_row(
        plain(question if len(question) < 200 else f"…{question[-200:]}"), answer, *values
    )
    return table


def _summarise(rows: int, counts: Counter[str], out: Path | None) -> None:
    if out is not None:
        report(f"{out} holds all {rows} rows.")
    elif sys.stdout.isatty():
        report("Higher is less certain. --out FILE keeps every score and the samples.")
    if counts["truncated"]:
        report(f"{counts['truncated']} of {rows} answers were cut off: raise --max-new-tokens.")
    if counts["faulty"]:
        report(f"{counts['faulty']} of {rows} rows have errors; {counts['unanswered']} no answer.")
