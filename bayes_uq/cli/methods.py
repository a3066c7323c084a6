"""List the scores. Each rises with uncertainty."""

import argparse
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from bayes_uq.cli.terminal import print_json

_FIELDS = ("name", "family", "kind", "range", "description", "published", "citation")
_HELPERS = ("samples", "nli", "similarity")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    form = parser.add_mutually_exclusive_group().add_argument
    form("--json", action="store_true", help="print a JSON list instead of a table")
    form("--markdown", action="store_true", help="print the manual's table")


def run(arguments: argparse.Namespace) -> int:
    """Print the table of scores."""
    entries = _entries()
    if arguments.json:
        print_json(entries)
        return 0
    header = ("score", "is about", "range", "needs", "definition")
    if arguments.markdown:
        rows = [(f"`{name}`", *rest) for name, *rest in map(_cells, entries)]
        for row in [header, ["---"] * len(header), *rows]:
            print(f"| {' | '.join(row)} |")
        return 0
    table = Table(Column("score", no_wrap=True), "", box=box.SIMPLE_HEAD)
    for name, subject, span, needs, definition in map(_cells, entries):
        table.add_row(name, f"{definition}\n[dim]About {subject}; {span}. Needs: {needs}.")
    table.caption = "* marks the defaults. Each rises with uncertainty; none is a calibrated "
    table.caption += "probability of error, which `bayes-uq calibrate` gives."
    Console().print(table)
    return 0


def _entries() -> list[dict[str, Any]]:
    from bayes_uq.scoring.planning import closure, requirements
    from bayes_uq.scoring.table import DEFAULTS, SCORES

    def needs(name: str) -> list[str]:
        used = {"samples" if need == "draws" else need for need in closure([name])}
        required = ["calls" if need == "text" else need for need in requirements(name)]
        return [need for need in _HELPERS if need in used] + required

    return [
        {field: getattr(score, field) for field in _FIELDS}
        | {
            "needs": needs(name),
            "default": name in DEFAULTS,
            "adaptive": _adapts(score, needs(name)),
        }
        for name, score in SCORES.items()
    ]


def _adapts(score: Any, needs: list[str]) -> bool:
    return score.steady or "samples" not in needs


def _cells(entry: dict[str, Any]) -> tuple[str, ...]:
    subject = "the answer" if entry["kind"] == "confidence" else "all answers"
    source = "; ".join(filter(None, [entry["published"], entry["citation"]]))
    definition = f"{'* ' * entry['default']}{entry['description']} ({source})"
    return entry["name"], subject, entry["range"], ", ".join(entry["needs"]), definition
