"""Find the labels that are probably wrong, and suggest better ones."""

import argparse
from collections import Counter
from pathlib import Path

from bayes_uq.applications.options import HEADS, Auditing
from bayes_uq.cli.annotating import add_shared_arguments, deliver, show
from bayes_uq.cli.arguments import options_from
from bayes_uq.cli.terminal import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add("input", type=Path, metavar="INPUT", help="rows of text and label")
    add_shared_arguments(parser)
    add("--folds", type=int, metavar="N", help=f"each is held out once; default: {Auditing.folds}")
    add("--head", choices=HEADS, help=f"the classifier's posterior; default: {Auditing.head}")


def run(arguments: argparse.Namespace) -> int:
    """Audit the file."""
    options = options_from(arguments, Auditing)

    from bayes_uq.applications.label_errors import audit_records

    records = deliver(audit_records(arguments.input, options, arguments.out), arguments.out)
    columns = ["text", "label", "suggested_label", "label_error", "verdict"]
    show(records, columns, highest="label_error")
    verdicts = Counter(record["verdict"] for record in records if record["verdict"])
    report(f"Labels: {', '.join(f'{n} {verdict}' for verdict, n in verdicts.most_common())}.")
    return 0
