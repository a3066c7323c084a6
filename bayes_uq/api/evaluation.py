"""Judge scores against what is known to be right."""

from pathlib import Path
from typing import Any

import numpy as np

from bayes_uq.checks import check_count, parse_options
from bayes_uq.errors import InputError
from bayes_uq.evaluation import correctness
from bayes_uq.evaluation.calibration import NAME, Calibration, load_calibration
from bayes_uq.evaluation.comparison import compare
from bayes_uq.evaluation.marking import Marked, Marker, mark
from bayes_uq.evaluation.options import DEFAULT_F1, Marking
from bayes_uq.evaluation.orientation import orient
from bayes_uq.evaluation.probe import has_states
from bayes_uq.evaluation.result import Evaluation
from bayes_uq.evaluation.scored import Names, Scored, Source, read_scored
from bayes_uq.records.atomic import refuse_special_file
from bayes_uq.scoring.settings import STATE, Settings


def evaluate(
    scored: Source,
    *,
    scores: Names | None = None,
    flip: Names = (),
    probabilities: Names = (),
    calibration: Calibration | str | Path | None = None,
    report: str | Path | None = None,
    seed: int = 0,
    **marking: Any,
) -> Evaluation:
    """Say how well each score finds the wrong answers, and which differences are more than noise.

    Args:
        scored: Records from `score`, a file of them, or another tool's rows or table.
        scores: Which to judge; by default all.
        flip: Those that rise with confidence. Every other is taken to rise with uncertainty.
        probabilities: Those that are probabilities, beyond the ones whose names say so.
        calibration: Adds its `error_probability`, to see how it carries over to these rows.
        report: Where to write an HTML report.
        seed: Of the bootstrap.
        **marking: The fields of `Marking`: `correctness`, `column`, `threshold`, `nli`, `judge`
            and `group`.

    Returns:
        A dictionary with `accuracy`, a `verdict` in words, and each score's metrics under
        `scores`, the best first. What cannot be measured is `None`, with the reason in `notes`.

    Examples:
        >>> rows = [{"entropy": u, "correct": u < 2 or u == 3} for u in range(6)]
        >>> round(evaluate(rows)["scores"]["entropy"]["auroc"], 3)
        0.889
    """
    rules = parse_options(Marking, marking)
    check_count("seed", seed, 0)
    check_report(report)
    found = read_for(scored, scores, rules)
    if calibration is not None:
        known = (
            calibration if isinstance(calibration, Calibration) else load_calibration(calibration)
        )
        found = _calibrated(found, known)
    columns, of_error = orient(found, flip=flip, probabilities=probabilities)
    marked = mark_by(found._replace(scores=columns), rules)
    evaluation = compare(marked, probabilities=of_error, seed=seed)
    save_report(evaluation, report, scored)
    return evaluation


def read_for(source: Source, scores: Names | None, marking: Marking) -> Scored:
    """The scored rows. The fields that mark and group them are not scores."""
    return read_scored(source, scores, filter(None, [marking.column, marking.group]))


def mark_by(scored: Scored, marking: Marking) -> Marked:
    """Mark the rows, loading whichever model that takes."""
    return mark(scored, marking, _marker(marking))


def _marker(marking: Marking) -> Marker | None:
    match marking.correctness:
        case "column":
            return None
        case "exact":
            return correctness.by_exact_match()
        case "f1":
            return correctness.by_f1(marking.threshold or DEFAULT_F1)
        case "nli":
            from bayes_uq.api.loading import keep_compiled_programs, load_nli
            from bayes_uq.devices.precision import choose_dtype

            keep_compiled_programs()
            return correctness.by_nli(
                load_nli(str(marking.nli or Settings.nli), choose_dtype(None))
            )
        case "judge":
            from bayes_uq.api.loading import generator_for, load

            named = isinstance(marking.judge, str | Path)
            return correctness.by_judge(
                generator_for(load(marking.judge) if named else marking.judge)
            )
    return correctness.by_match()


def _calibrated(scored: Scored, calibration: Calibration) -> Scored:
    names = [name for name in calibration.scores if name != STATE]
    lacking = [name for name in names if name not in scored.scores]
    if STATE in calibration.scores and not has_states(scored.records):
        lacking.append(STATE)
    if lacking:
        raise InputError(
            f"The calibration needs {', '.join(lacking)}, which these rows lack. Score them with "
            "--calibration, or keep those among --scores."
        )
    if scored.settings is not None:
        calibration.check(scored.settings)
    columns = {name: scored.scores[name].tolist() for name in names}
    records = [
        calibration.apply(record | {"scores": {name: columns[name][n] for name in names}})
        for n, record in enumerate(scored.records)
    ]
    column = np.array([record["scores"][NAME] for record in records], float)
    return scored._replace(records=records, scores=scored.scores | {NAME: column})


def check_report(path: str | Path | None) -> None:
    """Refuse, before any work, a path that is likely to be data or that cannot be written."""
    if path is not None:
        if Path(path).suffix.lower() not in (".html", ".htm"):
            raise InputError(f"The report is a web page: end its name with .html, unlike {path}.")
        check_folder(Path(path))


def check_folder(path: Path) -> None:
    """Refuse an output whose folder is not there."""
    refuse_special_file(path)
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: the folder {path.parent} does not exist.")


def save_report(evaluation: Evaluation, path: str | Path | None, source: Source) -> None:
    """Write the report, if one is wanted."""
    if path is not None:
        from bayes_uq.evaluation.report import write_report  # Matplotlib is slow to import

        subject = Path(source).name if isinstance(source, str | Path) else "the scores"
        write_report(evaluation, path, title=f"Evaluation of {subject}")
