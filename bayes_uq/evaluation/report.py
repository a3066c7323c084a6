"""An evaluation as one HTML file that loads nothing from outside.

Users' and models' text reaches the page in two ways only: escaped by Jinja, or as packed data that
the script sets as `textContent`. Plots are images, and a content security policy forbids the rest.
"""

import gzip
import hashlib
import io
import json
import warnings
from base64 import b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib import style
from matplotlib.figure import Figure

from bayes_uq.errors import InputError
from bayes_uq.evaluation import plots
from bayes_uq.evaluation.marking import is_absent, question_of
from bayes_uq.evaluation.result import CALIBRATION, RANKING, Evaluation
from bayes_uq.records.atomic import write_atomically
from bayes_uq.records.rows import Row, details_of

_SHOWN_CHARS = 2000  # of a question or context; the page says how many more there are
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "bayes_uq", "font.size": 9}


def write_report(evaluation: Evaluation, path: str | Path, *, title: str = "Evaluation") -> None:
    """Write the page. It holds every question, answer and sample: share it as you would those."""
    marked, folder = evaluation.marked, files("bayes_uq.evaluation") / "page"
    script, css, template = (
        (folder / f"report.{suffix}").read_text("utf-8") for suffix in ("js", "css", "html")
    )
    entries = evaluation["scores"]
    data = {
        "names": list(entries),
        "correct": marked.correct.astype(int).tolist(),
        "rows": [_row(record) for record in marked.records],
    }
    with np.errstate(over="ignore"):
        scores = np.array([marked.scores[name] for name in entries], "<f4")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string(template).render(
        title=title,
        evaluation=evaluation,
        metrics={
            metric: heading
            for metric, heading in (RANKING | CALIBRATION).items()
            if any(metric in entry for entry in entries.values())
        },
        standing=evaluation.standing,
        figures=_figures(evaluation),
        data=_pack(json.dumps(data, separators=(",", ":"), allow_nan=False).encode()),
        scores=_pack(scores.tobytes()),
        script=script,
        css=css,
        digest=lambda text: b64encode(hashlib.sha256(text.encode()).digest()).decode(),
    )
    write_atomically(path, page.encode(errors="replace"))


def _pack(data: bytes) -> str:
    return b64encode(gzip.compress(data, 3, mtime=0)).decode()


def _figures(evaluation: Evaluation) -> dict[str, dict[str, str]]:
    """Each plot as an SVG `image`, or the `reason` that there is none."""
    height = plots.ranking_height(len(evaluation["scores"]))
    semantic = (
        "epistemic" not in evaluation["scores"] and "semantic_epistemic" in evaluation["scores"]
    )
    wanted: dict[str, tuple[Callable[..., Any], float]] = {
        "ranking": (plots.plot_ranking, height),
        "risk": (plots.plot_risk_coverage, min(height, 4.0)),
        "reliability": (plots.plot_reliability, 3.2),
        "decomposition": (partial(plots.plot_decomposition, semantic=semantic), 3.2),
    }
    figures = {}
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        for name, (plot, inches) in wanted.items():
            figure, image = Figure((6, inches), layout="constrained"), io.BytesIO()
            try:
                plot(evaluation, ax=figure.subplots())
            except InputError as error:
                figures[name] = {"reason": str(error)}
            else:
                figure.savefig(image, format="svg", metadata={"Date": None})
                figures[name] = {"image": b64encode(image.getvalue()).decode()}
    return figures


def _row(record: Row) -> Row:
    """What the page shows of a record, as plain types whatever another tool put there."""
    answers, question = record.get("answers"), question_of(record)
    details = details_of(record)
    notes = [*_mapping(details.get("notes")).items(), *_mapping(record.get("errors")).items()]
    flags = {"abstains": record.get("abstain") is True, "cut off": record.get("truncated") is True}
    row: dict[str, Any] = {
        "id": _text(record.get("id")),
        "question": _shortened(question),
        "context": _shortened(_text(record.get("context"))),
        "answer": _text(record.get("answer")),
        "accepted": _texts(answers)
        or (["(none: unanswerable)"] if isinstance(answers, list) else []),
        "samples": _texts(record.get("samples")),
        "meanings": _texts(details.get("meanings")),
        "notes": [f"{name}: {note}" for name, note in notes],
        "flags": [flag for flag, present in flags.items() if present],
    }
    # A part that another tool wrote in another form is not shown.
    if "tokens" in details:
        with suppress(TypeError, ValueError, OverflowError):
            tokens = details["tokens"]
            row["tokens"] = [[str(t), None if p is None else _share(np.e**p)] for t, p in tokens]
    if "claims" in details:
        with suppress(TypeError, ValueError, LookupError, OverflowError):
            row["claims"] = [[str(c["text"]), _share(c["doubt"])] for c in details["claims"]]
    return {name: value for name, value in row.items() if value}


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _text(value: Any) -> str:
    return "" if is_absent(value) else str(value)


def _texts(value: Any) -> list[str]:
    if isinstance(value, str) and value.startswith("["):  # a cell of a table
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, list | tuple | np.ndarray):
        return [*map(str, value)]
    return [str(value)] if _text(value) else []


def _share(value: Any) -> float | None:
    return None if is_absent(value) else round(min(max(float(value), 0), 1), 3)


def _shortened(text: str) -> str:
    """The end of a long text, which is where a prompt has its question."""
    more = len(text) - _SHOWN_CHARS
    return text if more <= 0 else f"[{more:,} earlier characters] …{text[more:]}"
