"""Score a file of any length, in constant memory, taking up where an earlier run stopped."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from bayes_uq.api.classes import check_settings
from bayes_uq.api.fine_tuning import describe_saved, load_fine_tuned
from bayes_uq.api.loading import load
from bayes_uq.api.scoring import plan_run, score_stream
from bayes_uq.api.tasks import Task
from bayes_uq.api.tools import describe
from bayes_uq.checks import check_count
from bayes_uq.devices.hosts import on_first
from bayes_uq.devices.mesh import MeshLike
from bayes_uq.devices.precision import choose_dtype
from bayes_uq.errors import InputError
from bayes_uq.evaluation.calibration import load_calibration
from bayes_uq.generation.generator import Generator
from bayes_uq.generation.local import Local
from bayes_uq.posteriors.saving import saved_digest
from bayes_uq.records.results import Results, open_results
from bayes_uq.records.rows import Row, read_rows, survey
from bayes_uq.scoring.settings import DEFAULT_MODEL, Settings


class Run(NamedTuple):
    """The scoring of a file. Reading `records` does the work.

    Attributes:
        done: How many of the records an earlier run wrote. They come first, read from the output.
        has_model: False if the rows' own text is scored without one.
        brings_answer: Whether the first row has an `answer`, which is scored instead of a new one.
    """

    rows: int
    done: int
    records: Iterator[Row]
    has_model: bool
    brings_answer: bool


@contextmanager
def score_file(
    path: Path,
    settings: Settings,
    *,
    model: str | Generator | None = None,
    posterior: str | Path | None = None,
    calibration: Path | None = None,
    dtype: str | None = None,
    mesh: MeshLike = None,
    out: Path | None = None,
    limit: int | None = None,
) -> Iterator[Run]:
    """Check the options, the whole input and the output, and only then load the model.

    `posterior` is "dropout" or a saved posterior's folder, whose base is then the default `model`.
    Without either, a file whose rows all bring `answer` and `samples` is scored with no model.
    With a `limit`, only that many first rows are scored, and a later run may go on from them.
    """
    if limit is not None:
        check_count("limit", limit, 1)
    folder, task = None if posterior in (None, "dropout") else Path(str(posterior)), Task()
    if posterior is not None and not isinstance(model, str | None):
        raise InputError("A posterior takes a local model's weights, so not --endpoint.")
    if mesh is not None and not isinstance(model, str | None):
        raise InputError("A mesh is for a local model, so not for --endpoint.")
    if settings.members is not None and posterior is None:
        raise InputError("--members needs a posterior, such as --posterior dropout.")
    if folder is not None:
        if not folder.is_dir():
            raise InputError(
                f'The posterior is "dropout" or a folder from `bayes-uq fit`, not {posterior!r}.'
            )
        model, task = describe_saved(folder, model if isinstance(model, str) else None)
        posterior = saved_digest(folder)
    calibrated = None if calibration is None else load_calibration(calibration)
    found, dtype = survey(path, task.kind), choose_dtype(dtype).name
    if model is None and (posterior or not all(map(_brings_text, read_rows(path)))):
        model = DEFAULT_MODEL

    plan = None
    if task.kind == "answers":
        source: Any = Local if isinstance(model, str) else model
        several = posterior is not None and settings.members != 1
        plan = plan_run(settings, source.abilities if source else (), several, calibrated)
    else:
        check_settings(task, settings)
    described = describe(model, settings, plan, str(posterior) if posterior else None)
    described["dtype"] = dtype
    if calibrated is not None:
        calibrated.check(described)
        described["calibration"] = calibrated.digest

    wanted = min(found.rows, limit or found.rows)

    def score_from(start: int) -> Iterator[Row]:
        if start < wanted:
            rows = islice(read_rows(path, task.kind), start, limit)
            loaded = _load(model, folder, dtype, mesh)
            yield from score_stream(
                loaded, rows, settings, posterior == "dropout", calibrated, dtype
            )

    brings = task.kind == "answers" and "answer" in next(read_rows(path, task.kind))
    if out is None:
        yield Run(wanted, 0, score_from(0), model is not None, brings)
        return
    with ExitStack() as stack:
        opened: list[Results] = []  # by the first process alone

        def start() -> int:
            opened.append(stack.enter_context(open_results(out, survey=found, settings=described)))
            return opened[0].done

        done = on_first(start)
        records = opened[0].complete(score_from) if opened else score_from(done)
        yield Run(max(wanted, done), done, records, model is not None, brings)


def _brings_text(row: Row) -> bool:
    return "answer" in row and bool(row.get("samples"))


def _load(model: str | Generator | None, folder: Path | None, dtype: str, mesh: MeshLike) -> Any:
    if not isinstance(model, str):
        return model
    if folder is None:
        return load(model, dtype=dtype, mesh=mesh)
    return load_fine_tuned(folder, model=model, dtype=dtype, mesh=mesh)
