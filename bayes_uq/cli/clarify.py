"""Say whether each question is ambiguous or the model does not know, and what to ask back."""

import argparse
from collections import Counter
from pathlib import Path

from bayes_uq.applications.options import Clarifying
from bayes_uq.cli.annotating import add_shared_arguments, deliver, show
from bayes_uq.cli.arguments import add_endpoint_arguments, chosen_model, options_from, report_usage
from bayes_uq.cli.terminal import report, unescape
from bayes_uq.scoring.settings import DEFAULT_MODEL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    add, default = parser.add_argument, Clarifying()
    add("input", type=Path, metavar="INPUT", help="rows of question, perhaps with readings")
    add_shared_arguments(parser, encoder=False)
    add("--model", metavar="ID_OR_DIR", help=f"answers; default: {DEFAULT_MODEL}")
    add("--nli", metavar="ID_OR_DIR", help=f"compares answers; default: {default.nli}")
    add("--threshold", type=float, metavar="NATS", help=f"default: {default.threshold}")

    add = parser.add_argument_group("readings, for rows that bring none").add_argument
    add("--clarifier", metavar="ID_OR_DIR", help="writes them; default: the model")
    add("--clarifier-endpoint", metavar="URL", help="where it is served, if it is not local")
    add("--readings", type=int, metavar="N", help=f"at most; default: {default.readings}")
    add("--interpretations", type=int, metavar="N", help="adds disambiguate-then-answer")
    add("--templates", metavar="FILE.toml", help="replaces the clarifier's prompts")
    add("--max-reply-tokens", type=int, metavar="N", help=f"default: {default.max_reply_tokens}")

    add = parser.add_argument_group("answers").add_argument
    add("--samples", type=int, metavar="N", help=f"for each reading; default: {default.samples}")
    add("--temperature", type=float, metavar="T", help=f"default: {default.temperature}")
    add("--max-new-tokens", type=int, metavar="N", help=f"default: {default.max_new_tokens}")
    add("--stop", type=unescape, action="append", metavar="TEXT", help=r"ends an answer; \n works")
    add("--system", metavar="TEXT", help="replaces the default, which asks for a short answer")
    add_endpoint_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Clarify the file. The status is 1 if a row was left without a verdict."""
    options, out = options_from(arguments, Clarifying), arguments.out
    model = chosen_model(arguments, "model", "endpoint") or DEFAULT_MODEL
    clarifier = chosen_model(arguments, "clarifier", "clarifier_endpoint")

    from bayes_uq.applications.clarification import clarify_records

    found = clarify_records(model, arguments.input, clarifier, options, arguments.dtype, out)
    try:
        records = deliver(found, out)
    finally:
        report_usage(model, clarifier)
    show(records, ["question", "verdict", "answer", "ask"])
    verdicts = Counter(record["verdict"] or "failed" for record in records)
    report(f"Questions: {', '.join(f'{n} {verdict}' for verdict, n in verdicts.most_common())}.")
    if cut := sum(record.get("truncated") is True for record in records):
        report(f"{cut} of {len(records)} answers were cut off: raise --max-new-tokens.")
    return 1 if verdicts["failed"] else 0
