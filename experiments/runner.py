"""What all experiments share: arguments, resumable results, and the tables in the docs.

An experiment measures named cells. Each is saved to `experiments/results/NAME.json` as soon as it
is known, so a stopped run goes on where it was. Results made with other settings are never mixed.
Markdown between `<!-- table: NAME -->` and `<!-- end -->` in any page of `docs/` is rewritten.
"""

import argparse
import json
import os
import platform
import re
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax

from bayes_uq.records.atomic import write_atomically

ROOT = Path(__file__).parents[1]


def arguments(description: str | None) -> argparse.ArgumentParser:
    """The options that every experiment has. Those of type `Path` are not saved as settings."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--data", type=Path, help="the folder of data sets; see docs/experiments.md"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--results", type=Path, default=ROOT / "experiments" / "results")
    parser.add_argument("--redo", metavar="REGEX", help="measure the matching cells again")
    parser.add_argument("--only", metavar="REGEX", default="", help="measure no other cells")
    return parser


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    """The rows of a data set."""
    return [json.loads(line) for line in path.read_bytes().splitlines()]


class Experiment:
    """The saved cells of one experiment."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self._options, self._path = options, options.results / f"{name}.json"
        self._settings = {
            key: value
            for key, value in vars(options).items()
            if key not in ("redo", "only") and value is not None and not isinstance(value, Path)
        }
        saved = json.loads(self._path.read_bytes()) if self._path.exists() else {}
        if saved and saved["settings"] != self._settings and options.redo != ".":
            raise SystemExit(
                f"{self._path} was made with {saved['settings']}. "
                "Give another --results folder, or replace it with --redo ."
            )
        self.cells: dict[str, Any] = {
            cell: result
            for cell, result in saved.get("cells", {}).items()
            if not (options.redo and re.search(options.redo, cell))
        }

    def wants(self, cell: str) -> bool:
        """Whether a cell is neither known nor left out by `--only`."""
        return cell not in self.cells and bool(re.search(self._options.only, cell))

    def measure(self, cell: str, function: Callable[..., Any], *inputs: Any) -> None:
        """Save `function(*inputs)` as a cell, if it is wanted."""
        if not self.wants(cell):
            return
        self.cells[cell] = function(*inputs)
        print(cell, self.cells[cell], flush=True)
        saved = {"settings": self._settings, "machine": _machine(), "cells": self.cells}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._path, f"{json.dumps(saved, indent=1, default=float)}\n".encode())

    def table(self, name: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Print a table and, for the project's own results folder, put it into the docs."""
        lines = [header, ["---"] * len(header), *rows]
        text = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
        print(text)
        if self._path.parent != ROOT / "experiments" / "results":
            return
        marked = re.compile(rf"(?<=<!-- table: {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
        for page in (ROOT / "docs").glob("*.md"):
            if marked.search(content := page.read_text("utf-8")):
                page.write_text(marked.sub(lambda _: text, content, count=1), "utf-8")


def _machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    cpu = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return {
        "cpu": cpu[1] if cpu else platform.processor(),
        "cores": os.cpu_count(),
        "device": jax.devices()[0].device_kind,
        "python": platform.python_version(),
        **{package: version(package) for package in ("bayes-uq", "jax", "flax")},
    }
