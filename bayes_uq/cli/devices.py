"""The options that say where a command runs."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path


def add_devices(parser: argparse.ArgumentParser) -> None:
    """Declare `--mesh` and `--distributed`."""
    add = parser.add_argument_group("devices").add_argument
    add("--mesh", metavar="data=N,model=N", help="model splits the weights; default: all devices")
    add("--distributed", action="store_true", help="join the other processes of a Slurm or TPU job")


@contextmanager
def joined(arguments: argparse.Namespace) -> Iterator[None]:
    """With `--distributed`, join the other processes. All but the first are silent meanwhile."""
    if getattr(arguments, "distributed", False):
        from bayes_uq.devices import hosts

        hosts.join()
        if not hosts.is_first():
            with Path(os.devnull).open("w") as null, redirect_stdout(null), redirect_stderr(null):
                yield
            return
    yield
