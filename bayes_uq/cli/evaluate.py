"""Say which scores find the wrong answers, on rows whose right answers are known."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from bayes_uq.cli.arguments import chosen_model
from bayes_uq.cli.terminal import print_json, report
from bayes_uq.evaluation.options import CORRECTNESS, DEFAULT_F1, Marking
from bayes_uq.records.display import plain

if TYPE_CHECKING:
    from bayes_uq.evaluation.result import Evaluation

_WIDE = 120  # columns, where the output is no terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add_shared_arguments(parser)
    add("--flip", metavar="A,B,...", help="scores that rise with confidence, not uncertainty")
    add("--probabilities", metavar="A,B,...", help="scores to read as probabilities, for ECE")
    add("--calibration", type=Path, metavar="FILE", help="judge its error_probability too")


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    """The options that `calibrate` has too."""
    add = parser.add_argument
    add("scored", type=Path, metavar="SCORED", help="from `score`, or a table of scores")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--report", type=Path, metavar="FILE.html", help="write a page of plots and answers")
    add("--scores", metavar="A,B,...", help="default: all in the file")
    add("--seed", type=int, metavar="N", help="default: 0")

    add = parser.add_argument_group("what is right").add_argument
    auto = "default: a row's column, or else an accepted answer within its answer (match)"
    add("--correctness", choices=CORRECTNESS, help=auto)
    add("--column", metavar="NAME", help=f"says if an answer is right; default: {Marking.column}")
    add("--threshold", type=float, metavar="T", help=f"least F1 ({DEFAULT_F1}) or column's grade")
    add("--nli", metavar="ID_OR_DIR", help="for --correctness nli; default: as for `score`")
    add("--judge", metavar="ID_OR_DIR", help="the model for --correctness judge")
    add("--judge-endpoint", metavar="URL", help="where it is served; the key is OPENAI_API_KEY")
    add(
        "--group", metavar="NAME|none", help="field of dependent rows; default: context or question"
    )


def given_options(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The shared options and those named, where they were given."""
    shared = ("report", "scores", "seed", *(field.name for field in fields(Marking)))
    values = {name: getattr(arguments, name) for name in (*shared, *names)}
    values["judge"] = chosen_model(arguments, "judge", "judge_endpoint")
    return {name: value for name, value in values.items() if value is not None}


def run(arguments: argparse.Namespace) -> int:
    """Evaluate the file."""
    from bayes_uq.api.evaluation import evaluate

    options = given_options(arguments, "flip", "probabilities", "calibration")
    evaluation = evaluate(arguments.scored, **options)
    if arguments.json:
        print_json(evaluation)
    else:
        show(evaluation)
    if arguments.report:
        report(f"{arguments.report} holds the report.")
    return 0


def show(evaluation: Evaluation, *closing: str) -> None:
    """Print the main metrics, and then what they mean in words."""
    console = Console()
    if not console.is_terminal:
        console.width = _WIDE
    header, rows = evaluation.table(brief=console.width < _WIDE)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column(header[0], overflow="fold")
    for heading in header[1:-1]:
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column(header[-1], overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    if rows:
        console.print(table, "")
    for line in (*evaluation.explanation, *closing):
        console.print(plain(line), soft_wrap=True)
