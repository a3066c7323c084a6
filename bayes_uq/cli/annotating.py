"""What the commands that annotate a file share: their common options, and showing the records."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from bayes_uq.applications.options import DEFAULT_ENCODER
from bayes_uq.cli.arguments import add_dtype
from bayes_uq.cli.terminal import print_json, progress_bar, report
from bayes_uq.records.display import cell, plain

Record = dict[str, Any]

_NAMED_ROWS = 5  # rows with a fault that get a line of their own on stderr
_SHOWN_ROWS = 20


def add_shared_arguments(parser: argparse.ArgumentParser, *, encoder: bool = True) -> None:
    """Declare the output, the precision and the seed, and by default the frozen model."""
    add = parser.add_argument
    add("--out", type=Path, metavar="FILE", help="write JSON Lines here; the same command resumes")
    if encoder:
        add("--model", metavar="ID_OR_DIR", help=f"gives the features; default: {DEFAULT_ENCODER}")
    add_dtype(parser)
    add("--seed", type=int, metavar="N", help="default: 0")


def deliver(records: Iterable[Record], out: Path | None, *, faults: bool = True) -> list[Record]:
    """Do the work, with progress. Unless it goes to `out` or a terminal, print each record."""
    done: list[Record] = []
    with progress_bar() as bar:
        task = bar.add_task("Rows", total=None)
        for record in records:
            done.append(record)
            bar.advance(task)
            if out is None and not sys.stdout.isatty():
                print_json(record)
    faulty = [(n, r) for n, r in enumerate(done, 1) if faults and isinstance(r.get("errors"), dict)]
    for number, record in faulty[:_NAMED_ROWS]:
        report(f"Row {number}: {next(iter(record['errors'].values()), '')}")
    if faulty:
        report(f"{len(faulty)} of {len(done)} rows have errors.")
    if out is not None:
        report(f"{out} holds all {len(done)} rows.")
    return done


def show(records: Sequence[Record], columns: Sequence[str], *, highest: str | None = None) -> None:
    """On a terminal, the first records, or those with the highest of a score."""
    if not sys.stdout.isatty() or not records:
        return
    rows = [{"row": n} | record | record["scores"] for n, record in enumerate(records, 1)]
    if highest is not None:
        rows = sorted((r for r in rows if r[highest] is not None), key=lambda r: -r[highest])
    table = Table(box=None, pad_edge=False)
    for name in ("row", *columns):
        table.add_column(name.replace("_", " "), overflow="fold")
    for row in rows[:_SHOWN_ROWS]:
        table.add_row(*(plain(cell(row.get(name))) for name in ("row", *columns)))
    Console().print(table)
    if len(rows) > _SHOWN_ROWS:
        report(f"{_SHOWN_ROWS} of {len(records)} rows are shown. --out FILE keeps them all.")
