"""Writing to the terminal. Users' and models' text is never read as markup or control codes."""

import json
import sys
from typing import Any

from rich import progress
from rich.console import Console

from bayes_uq.records.display import plain


def unescape(text: str) -> str:
    """Shells make a real newline hard to type."""
    return text.replace(r"\n", "\n").replace(r"\t", "\t")


def report(message: str, console: Console | None = None) -> None:
    """A line on stderr."""
    (console or Console(stderr=True)).print(plain(message), soft_wrap=True)


def print_json(value: Any) -> None:
    """A line of JSON on stdout, in UTF-8 whatever the locale."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    sys.stdout.buffer.write(f"{text}\n".encode(errors="replace"))
    sys.stdout.buffer.flush()


def progress_bar() -> progress.Progress:
    """A bar with the time left, on stderr if that is a terminal."""
    console = Console(stderr=True)
    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("left"),
        progress.TimeRemainingColumn(),
        console=console,
        disable=not console.is_terminal,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # so that a table scrolls above the bar
        refresh_per_second=2,
        speed_estimate_period=120,
    )
