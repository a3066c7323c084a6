"""Say which scores find the wrong answers, on rows whose right answers are known."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from bayes_uq.cli.terminal import plain, print_json, report
from bayes_uq.evaluation.options import CORRECTNESS, DEFAULT_F1, Marking

if TYPE_CHECKING:
    from bayes_uq.evaluation.comparison import Evaluation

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
    if arguments.judge_endpoint is not None:
        from bayes_uq.generation.endpoint import Endpoint

        values["judge"] = Endpoint(arguments.judge_endpoint, arguments.judge)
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
    from bayes_uq.evaluation.comparison import CALIBRATION, RANKING, standing

    console, entries = Console(), evaluation["scores"]
    if not console.is_terminal:
        console.width = _WIDE
    wanted = ["prr", "ece"] if console.width < _WIDE else ["aupr", "prr", "aurc", "ece", "brier"]
    metrics = [m for m in wanted if any(entry.get(m) is not None for entry in entries.values())]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("score", overflow="fold")
    for heading in ("AUROC", "95% interval", "", *((RANKING | CALIBRATION)[m] for m in metrics)):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("cost", overflow="fold")
    for name, entry in entries.items():
        auroc, *others = (
            "" if entry.get(m) is None else f"{entry[m]:.3f}" for m in ("auroc", *metrics)
        )
        interval = "-".join(f"{end:.3f}" for end in entry["intervals"].get("auroc", ()))
        if auroc or any(others):
            table.add_row(
                plain(name), auroc, interval, standing(evaluation, name), *others, entry["cost"]
            )
    if table.row_count:
        console.print(table, "")
    by_note: dict[str, list[str]] = {}
    for name, entry in entries.items():
        for note in set(entry["notes"]) - {evaluation["verdict"]}:
            by_note.setdefault(note, []).append(name)
    notes = [f"{', '.join(names)}: {note}" for note, names in sorted(by_note.items())]
    for line in (
        evaluation.headline,
        *evaluation["notes"],
        *notes,
        evaluation["verdict"],
        *closing,
    ):
        console.print(plain(line), soft_wrap=True)
