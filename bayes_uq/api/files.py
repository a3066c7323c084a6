"""Score a file of any length, in constant memory, taking up where an earlier run stopped."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from bayes_uq.api.loading import load
from bayes_uq.api.scoring import score_stream
from bayes_uq.errors import InputError
from bayes_uq.models.checkpoint import choose_dtype, open_checkpoint
from bayes_uq.records.results import Results, open_results, read_results
from bayes_uq.records.rows import Row, read_rows, survey
from bayes_uq.scoring.evidence import FROM_NLI
from bayes_uq.scoring.settings import Settings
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
    model: str,
    posterior: str | None = None,
    dtype: str | None = None,
    out: Path | None = None,
) -> Iterator[Run]:
    """Check the options, the whole input and the output, and only then load the model."""
    if posterior not in (None, "dropout"):
        raise InputError(f'The posterior must be "dropout", not {posterior!r}.')
    if settings.members is not None and posterior is None:
        raise InputError("--members needs a posterior, such as --posterior dropout.")
    several = posterior is not None and settings.members != 1
    scores = choose_scores(settings.scores, members=several, samples=settings.samples != 0)
    found, dtype = survey(path), choose_dtype(dtype).name

    def score_from(start: int) -> Iterator[Row]:
        if start < found.rows:
            rows = islice(read_rows(path), start, None)
            yield from score_stream(
                load(model, dtype=dtype), rows, settings, dropout=bool(posterior)
            )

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
        "posterior": posterior,
        "dtype": dtype,
        **asdict(settings),
    }
    if out is None:
        yield Run(found.rows, 0, score_from(0))
    else:
        with open_results(out, survey=found, settings=described) as results:
            yield Run(found.rows, results.done, resume(results, out))
