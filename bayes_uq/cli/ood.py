"""Score how unlike the training texts each row is, and flag those that are out of distribution."""

import argparse
from pathlib import Path

from bayes_uq.applications.options import DETECTORS, EMBEDDINGS, Detection
from bayes_uq.cli.annotating import add_shared_arguments, deliver, show
from bayes_uq.cli.arguments import options_from
from bayes_uq.cli.terminal import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add, rate = parser.add_argument, Detection.false_alarms
    add("train", type=Path, metavar="TRAIN", help="in-distribution rows of text; labels help")
    add("input", type=Path, metavar="INPUT", help="rows of text to score")
    add_shared_arguments(parser)
    add("--method", choices=DETECTORS, help="default: the distance that suits the labels")
    add("--false-alarms", type=float, metavar="SHARE", help=f"of the threshold; default: {rate}")
    add("--background", type=Path, metavar="FILE", help="broad text, for the relative distance")
    add("--embedding", choices=EMBEDDINGS, help="of a decoder; default: prompt")


def run(arguments: argparse.Namespace) -> int:
    """Fit and score."""
    options, out = options_from(arguments, Detection), arguments.out

    from bayes_uq.applications.ood import ood_records

    found = ood_records(arguments.train, arguments.input, arguments.background, options, out)
    records = deliver(found, out)
    show(records, ["text", "ood", "out_of_distribution"], highest="ood")
    flagged = sum(record["out_of_distribution"] is True for record in records)
    report(
        f"{flagged} of {len(records)} rows are out of distribution. Of rows like the training "
        f"ones, about {100 * options.false_alarms:g}% would be."
    )
    return 0
