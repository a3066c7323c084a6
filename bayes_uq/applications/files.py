"""Users' rows on their way in and out of an application. `records` does the reading and writing."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bayes_uq.applications.embedding import Embedder, Features
from bayes_uq.applications.options import OnFeatures
from bayes_uq.devices.precision import choose_dtype
from bayes_uq.errors import InputError
from bayes_uq.models.checkpoint import open_checkpoint
from bayes_uq.records.examples import Examples
from bayes_uq.records.results import open_results
from bayes_uq.records.rows import COLUMNS, Kind, Row, Rows, Survey, check_row, locate, some


def read(rows: Rows, kind: Kind = "labels", *, columns: Iterable[str] = ()) -> Examples:
    """All rows, checked, from a file's `Path` or from memory. None needs a label."""
    located = some(locate(rows, [*COLUMNS[kind], *columns]), rows)
    checked = [check_row(row, where, kind) for where, row in located]
    for (where, _), row in zip(located, checked, strict=True):
        if not isinstance(row.get("scores") or {}, Mapping):
            raise InputError(f"{where} has a 'scores' that the results would replace. Rename it.")
    return Examples(kind, checked, [where for where, _ in located])


def collection(rows: Rows) -> Rows:
    """Rows of which one alone would be no use, so that a string can only be a file's name."""
    return Path(rows) if isinstance(rows, str) else rows


def texts(examples: Examples) -> list[str]:
    """Each row's text."""
    return [row["text"] for row in examples.rows]


def embedder(options: OnFeatures) -> Embedder:
    """The model that the options name."""
    return Embedder(options.model, embedding=options.embedding, dtype=options.dtype)


def features_of(examples: Examples, embed: Embedder) -> Features:
    """The features of rows to learn from, each of which must have some."""
    return embed.every(texts(examples), examples.places)


def annotated(row: Row, scores: Mapping[str, Any], fault: str | None = None, **fields: Any) -> Row:
    """The row with new fields, and with `scores` added to its own. `fault` says why any is null."""
    earlier = row.get("errors") if isinstance(row.get("errors"), Mapping) else {}
    errors = {name: reason for name, reason in (earlier or {}).items() if name not in scores}
    errors |= {name: fault for name, value in scores.items() if value is None and fault}
    record = row | fields | {"scores": {**(row.get("scores") or {}), **scores}}
    if earlier:
        del record["errors"]
    return record | ({"errors": errors} if errors else {})


def identify(options: OnFeatures, **files: Examples | None) -> dict[str, Any]:
    """All that decides the results besides the input, as JSON. No model is loaded."""
    return asdict(options) | {
        "model": str(options.model),
        "model_fingerprint": open_checkpoint(options.model).fingerprint,
        "dtype": choose_dtype(options.dtype).name,
        **{name: examples and examples.digest for name, examples in files.items()},
    }


def resumed(
    examples: Examples,
    compute: Callable[[int], Iterable[Row]],
    out: Path | None,
    settings: Mapping[str, Any],
    *,
    records: int | None = None,
) -> Iterator[Row]:
    """The records that `out` holds already, and then those of `compute(done)`, which are added.

    `records` is how many there will be, if not one for each row.
    """
    if out is None:
        yield from compute(0)
        return
    digest = hashlib.sha256(json.dumps(examples.rows, sort_keys=True).encode()).hexdigest()
    survey = Survey(records or len(examples.rows), digest)
    with open_results(out, survey=survey, settings=settings) as results:
        yield from results.complete(compute)
