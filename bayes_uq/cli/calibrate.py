"""Learn one probability of error from labelled rows, and when to abstain."""

import argparse
from pathlib import Path

from bayes_uq.cli.evaluate import add_shared_arguments, given_options, show
from bayes_uq.cli.terminal import print_json, report
from bayes_uq.evaluation.options import DEFAULT_CONFIDENCE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add = parser.add_argument
    add("--out", required=True, type=Path, metavar="FILE", help="for `score --calibration`")
    add_shared_arguments(parser)

    add = parser.add_argument_group("guarantees").add_argument
    add("--risk", type=float, metavar="R", help="abstain so that at most this share is wrong")
    add("--confidence", type=float, metavar="C", help=f"of that; default: {DEFAULT_CONFIDENCE}")
    add("--coverage", type=float, metavar="C", help="of prediction sets, for labels and choices")

    add = parser.add_argument_group("more evidence").add_argument
    add("--gather", metavar="A,B,...|none", help="scores to add, by loading the model again")
    add("--model", metavar="ID_OR_DIR", help="where that model is now, if it has moved")
    add("--posterior", metavar="DIR", help="the fitted one that scored the file, if any")


def run(arguments: argparse.Namespace) -> int:
    """Fit and save. The status is 0 even if no threshold keeps the risk."""
    from bayes_uq.api.calibration import calibrate

    names = ("out", "risk", "confidence", "coverage", "gather", "model", "posterior")
    calibration = calibrate(arguments.scored, log=report, **given_options(arguments, *names))
    if arguments.json:
        decisions = {"scores": calibration.scores, "threshold": calibration.threshold}
        print_json(calibration.summary | decisions)
    else:
        show(calibration.evaluation, *calibration.summary["notes"])
    report(f"{arguments.out} holds the calibration. Give it to `bayes-uq score` as --calibration.")
    return 0
