"""Score a file of any length, in constant memory, taking up where an earlier run stopped."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from bayes_uq.api.classes import check_settings
from bayes_uq.api.fine_tuning import describe_saved, load_fine_tuned
from bayes_uq.api.loading import load
from bayes_uq.api.scoring import score_stream
from bayes_uq.api.tasks import Task
from bayes_uq.errors import InputError
from bayes_uq.models.checkpoint import choose_dtype, open_checkpoint
from bayes_uq.posteriors.saving import MANIFEST
from bayes_uq.records.results import Results, open_results, read_results
from bayes_uq.records.rows import Row, read_rows, survey
from bayes_uq.scoring.evidence import FROM_NLI
from bayes_uq.scoring.settings import DEFAULT_MODEL, Settings
from bayes_uq.scoring.table import choose_scores


class Run(NamedTuple):
    """The scoring of a file. Reading `records` does the work.

    Attributes:
        done: How many of the records an earlier run wrote. They come first, read from the output.
    """

    rows: int
    done: int
    records: Iterator[Row]


@contextmanager
def score_file(
    path: Path,
    settings: Settings,
    *,
    model: str | None = None,
    posterior: str | Path | None = None,
    dtype: str | None = None,
    out: Path | None = None,
) -> Iterator[Run]:
    """Check the options, the whole input and the output, and only then load the model.

    `posterior` is "dropout" or a saved posterior's folder, whose base is then the default `model`.
    """
    folder = None if posterior in (None, "dropout") else Path(str(posterior))
    if folder is not None and not folder.is_dir():
        raise InputError(
            f'The posterior must be "dropout" or a folder from `bayes-uq fit`, not {posterior!r}.'
        )
    model, task = (
        (model or DEFAULT_MODEL, Task()) if folder is None else describe_saved(folder, model)
    )
    if settings.members is not None and posterior is None:
        raise InputError("--members needs a posterior, such as --posterior dropout.")
    several = posterior is not None and settings.members != 1
    if task.kind == "answers":
        scores = choose_scores(settings.scores, members=several, samples=settings.samples != 0)
    else:
        check_settings(task, settings)
        scores = []
    found, dtype = survey(path, task.kind), choose_dtype(dtype).name

    def score_from(start: int) -> Iterator[Row]:
        if start < found.rows:
            rows = islice(read_rows(path, task.kind), start, None)
            loaded = (
                load(model, dtype=dtype)
                if folder is None
                else load_fine_tuned(folder, model=model, dtype=dtype)
            )
            yield from score_stream(loaded, rows, settings, dropout=posterior == "dropout")

    def resume(results: Results, out: Path) -> Iterator[Row]:
        yield from islice(read_results(out), results.done)
        for record in score_from(results.done):
            results.write(record)
            yield record

    uses_nli = any(FROM_NLI.intersection(score.needs) for score in scores)
    described = {
        "model": model,
        "model_fingerprint": open_checkpoint(model).fingerprint,
        "nli_fingerprint": open_checkpoint(settings.nli).fingerprint if uses_nli else None,
        # The manifest names its weights by their digest.
        "posterior": hashlib.sha256((folder / MANIFEST).read_bytes()).hexdigest()
        if folder
        else posterior,
        "dtype": dtype,
        **asdict(settings),
    }
    if out is None:
        yield Run(found.rows, 0, score_from(0))
    else:
        with open_results(out, survey=found, settings=described) as results:
            yield Run(found.rows, results.done, resume(results, out))
