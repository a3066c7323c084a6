"""A fitted calibration: applying it to records, and the file that keeps it."""

import hashlib
import json
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bayes_uq.errors import InputError
from bayes_uq.evaluation.conformal import PredictionSets
from bayes_uq.evaluation.error_model import ErrorModel, Term
from bayes_uq.evaluation.probe import Probe, states_of
from bayes_uq.evaluation.traits import PREFIX, traits
from bayes_uq.generation.options import DEFAULT_SAMPLES
from bayes_uq.records.atomic import refuse_special_file, write_atomically
from bayes_uq.records.display import cell, html_table
from bayes_uq.records.rows import Row
from bayes_uq.scoring.settings import STATE

FORMAT = 1
KIND = "bayes_uq calibration"
NAME = "error_probability"

# What leaves the scores' distribution as it is. Any other setting, known here or not, must match.
_FREE = frozenset(["scores", "seed", "dtype", "calibration"])


@dataclass(frozen=True)
class Calibration:
    """Turns a record's scores into `error_probability` and, if it was asked to, into decisions.

    Attributes:
        settings: The model and settings of the fitted rows; `None` if they did not record any.
        threshold: An answer is given if its `error_probability` is at most this.
        sets: For records that have class `probabilities`.
        summary: What the fit found, with `notes` in words.
        evaluation: The cross-fitted `error_probability` beside the scores. It is not saved.
    """

    model: ErrorModel
    settings: dict[str, Any] | None = None
    threshold: float | None = None
    sets: PredictionSets | None = None
    summary: dict[str, Any] = field(default_factory=dict)
    evaluation: Any = field(default=None, compare=False, repr=False)

    @property
    def scores(self) -> tuple[str, ...]:
        """The names of the scores that it needs, and `hidden_state` if it probes that."""
        return tuple(name for name in self.model.terms if not name.startswith(PREFIX))

    @property
    def digest(self) -> str:
        """Names this calibration among a run's settings."""
        return hashlib.sha256(self._encode()).hexdigest()

    def check(self, described: Mapping[str, Any]) -> None:
        """Refuse a model, or settings, that would give scores unlike those it was fitted on."""
        if self.settings is None:
            warnings.warn(
                "The calibration does not record its model and settings, so they were not checked.",
                stacklevel=2,
            )
        elif changes := changed_settings(self.settings, described):
            raise InputError(
                f"The calibration was fitted with another model or settings: {'; '.join(changes)}. "
                "Use those, or calibrate again on rows scored with these."
            )

    def apply(self, record: Mapping[str, Any]) -> Row:
        """A copy with `error_probability` among its scores, and any `abstain` or `prediction_set`.

        If there is no probability, `errors` has the reason and `abstain` is true.
        """
        result = {k: v for k, v in record.items() if k not in ("abstain", "prediction_set")}
        errors = {k: v for k, v in (result.pop("errors", None) or {}).items() if k != NAME}
        try:
            probability = self._probability(record)
        except InputError as error:
            probability, errors[NAME] = None, str(error)
        result["scores"] = {**(record.get("scores") or {}), NAME: probability}
        if self.threshold is not None:
            result["abstain"] = probability is None or probability > self.threshold
        if self.sets is not None:
            result["prediction_set"] = _prediction_set(self.sets, record)
        return result | ({"errors": errors} if errors else {})

    def _probability(self, record: Mapping[str, Any]) -> float:
        if record.get("answer", "") is None:
            raise InputError("The row has no answer.")
        found = {**(record.get("scores") or {}), **traits(record)}
        columns = {name: np.array([found.get(name)], float) for name in self.model.terms}
        if STATE in columns:
            columns[STATE] = states_of([record])
        for name, part in self.model.parts(columns).items():
            if np.isnan(part[0]):
                raise InputError(
                    f"It needs {name}, which every calibration row had and this row does not."
                )
        return float(self.model(columns)[0])

    def save(self, path: str | Path) -> None:
        """Write it as JSON. Only an earlier calibration is replaced."""
        check_replaceable(Path(path))
        write_atomically(path, self._encode())

    def _repr_html_(self) -> str:
        figures = {name: self.summary.get(name) for name in ("rows", "accuracy", "auroc", "ece")}
        figures |= {"threshold": self.threshold, "scores": ", ".join(self.scores)}
        notes = self.summary.get("notes", ())
        return html_table([*figures], [[*map(cell, figures.values())]], notes)

    def _encode(self) -> bytes:
        stored = {
            "kind": KIND,
            "format": FORMAT,
            "summary": self.summary,
            "settings": self.settings,
            "threshold": self.threshold,
            "sets": self.sets and asdict(self.sets),
            **asdict(self.model),
        }
        return f"{json.dumps(stored, indent=1, allow_nan=False)}\n".encode()


def changed_settings(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """In words, each of the earlier settings that matters to the scores and is not the same now."""
    earlier, now = (
        json.loads(json.dumps(dict(given), default=str))  # as a file gives them back
        | ({"samples": DEFAULT_SAMPLES} if given.get("samples") is None else {})
        for given in (earlier, now)
    )
    changes = []
    for name, old in earlier.items():
        new, weights = now.get(name), f"{name}_fingerprint"
        prints = earlier.get(weights), now.get(weights)
        if name in _FREE or name.removesuffix("_fingerprint") in earlier.keys() - {name}:
            continue
        if all(prints) or (name == "model" and any(prints)):  # it may move, but not change
            if prints[0] != prints[1]:
                changes.append(f"{name} was {old!r:.200}, and {new!r:.200} has other weights")
        elif weights in earlier and name != "model" and None in (old, new):
            continue  # one of the runs had no use for this second model
        elif old != new:
            changes.append(f"{name} was {old!r:.200} and is now {new!r:.200}")
    return changes


def _prediction_set(sets: PredictionSets, record: Mapping[str, Any]) -> list[Any] | None:
    if (probabilities := record.get("probabilities")) is None:
        return None
    [classes] = sets([probabilities])
    by_place = "choices" in record and not isinstance(probabilities, Mapping)
    return [record["choices"][place] for place in classes] if by_place else classes


def check_replaceable(path: Path) -> None:
    """Refuse to write over a file that is not a calibration, such as the scored one."""
    refuse_special_file(path)
    if path.exists() and path.stat().st_size:
        try:
            load_calibration(path)
        except InputError:
            raise InputError(f"{path} exists and is no calibration. Choose another file.") from None


def load_calibration(path: str | Path) -> Calibration:
    """The calibration that `calibrate` saved there."""
    path = Path(path)
    try:
        refuse_special_file(path)
        stored = json.loads(path.read_bytes())
        if stored["kind"] != KIND:
            raise ValueError
        if stored["format"] > FORMAT:
            raise InputError(
                f"{path} was written by a newer bayes_uq (format {stored['format']}). Upgrade."
            )
        return _decode(stored)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError:
        raise InputError(
            f"{path} is not a calibration, or is damaged. Make one with `bayes-uq calibrate`."
        ) from None


def _decode(stored: dict[str, Any]) -> Calibration:
    def number(value: Any) -> float | None:
        return None if value is None else float(value)

    terms = {
        name: Term([*map(float, t["knots"])], [*map(float, t["log_odds"])], number(t["missing"]))
        for name, t in stored["terms"].items()
    }
    sets, settings, probe = stored["sets"], stored["settings"], None
    if STATE in terms:
        probe = Probe([*map(float, stored["probe"]["weights"])], float(stored["probe"]["offset"]))
    calibration = Calibration(
        ErrorModel(float(stored["intercept"]), terms, probe),
        None if settings is None else dict(settings),
        number(stored["threshold"]),
        sets and PredictionSets(float(sets["coverage"]), sets["method"], float(sets["threshold"])),
        dict(stored["summary"]),
    )
    calibration._encode()  # refuses NaN and infinities
    sound = (
        0 < len(term.knots) == len(term.log_odds) and term.knots == sorted(term.knots)
        for term in terms.values()
    )
    if not terms or not all(sound):
        raise ValueError
    return calibration
