"""Pick the rows that are most worth labelling next."""

import argparse
from pathlib import Path

from bayes_uq.applications.options import HEADS, STRATEGIES, Selection
from bayes_uq.cli.annotating import add_shared_arguments, deliver, show
from bayes_uq.cli.arguments import options_from
from bayes_uq.cli.terminal import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add("pool", type=Path, metavar="POOL", help="rows of text; those with a label are learned")
    add_shared_arguments(parser)
    add("--labelled", type=Path, metavar="FILE", help="more rows of text and label")
    add("--count", type=int, metavar="N", help=f"how many to pick; default: {Selection.count}")
    add("--strategy", choices=STRATEGIES, help=f"default: {Selection.strategy}")
    add("--head", choices=HEADS, help=f"the classifier's posterior; default: {Selection.head}")


def run(arguments: argparse.Namespace) -> int:
    """Pick the rows."""
    options, out = options_from(arguments, Selection), arguments.out

    from bayes_uq.applications.active_learning import select_records

    found = select_records(arguments.pool, arguments.labelled, options, out)
    records = deliver(found, out, faults=False)
    show(records, ["text", "acquisition"])
    if records[0]["scores"]["acquisition"] is None:
        report(records[0]["errors"]["acquisition"])
    if len(records) < options.count:
        report(f"Only {len(records)} different texts are left to pick.")
    return 0
