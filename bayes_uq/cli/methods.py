"""List the scores. Each rises with uncertainty."""

import argparse

from rich import box
from rich.console import Console
from rich.table import Column, Table

from bayes_uq.cli.terminal import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("--json", action="store_true", help="print a JSON list instead of a table")


def run(arguments: argparse.Namespace) -> int:
    """Print the table of scores."""
    from bayes_uq.scoring.table import SCORES

    if arguments.json:
        entries = [score._asdict() for score in SCORES.values()]
        print_json([{key: e[key] for key in e if key != "compute"} for e in entries])
        return 0
    table = Table(Column("score", no_wrap=True), "describes", "range", "", box=box.SIMPLE_HEAD)
    for score in SCORES.values():
        subject = "the answer" if score.kind == "confidence" else "all answers"
        table.add_row(score.name, subject, score.range, f"{score.description} ({score.citation})")
    table.caption = "Each rises with uncertainty. None is a probability of error."
    Console().print(table)
    return 0
