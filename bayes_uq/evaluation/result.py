"""What an evaluation found, as a table, in words and as a data frame."""

from typing import TYPE_CHECKING, Any

from bayes_uq.evaluation.marking import Marked
from bayes_uq.records.display import html_table
from bayes_uq.records.frames import data_frame

if TYPE_CHECKING:
    from pandas import DataFrame

RANKING = {"auroc": "AUROC", "aupr": "AUPR", "prr": "PRR", "prr_half": "PRR 50%", "aurc": "AURC"}
CALIBRATION = {"ece": "ECE", "brier": "Brier", "log_loss": "log loss"}
_TITLES = RANKING | CALIBRATION


class Evaluation(dict[str, Any]):
    """What `evaluate --json` prints. The answers behind it are `marked`, which plots draw on."""

    marked: Marked

    @property
    def headline(self) -> str:
        """The accuracy in a sentence."""
        interval = self["accuracy_interval"]
        spread = " ({:.1%} to {:.1%})".format(*interval) if interval else ""
        return (
            f"{self['accuracy']:.1%}{spread} of {self['rows']:,} answers are right, "
            f"by {self['correctness']}."
        )

    @property
    def explanation(self) -> list[str]:
        """The accuracy, the notes and the verdict. Scores with the same note share a line."""
        by_note: dict[str, list[str]] = {}
        for name, entry in self["scores"].items():
            for note in set(entry["notes"]) - {self["verdict"]}:
                by_note.setdefault(note, []).append(name)
        notes = [f"{', '.join(names)}: {note}" for note, names in sorted(by_note.items())]
        return [self.headline, *self["notes"], *notes, self["verdict"]]

    def standing(self, name: str) -> str:
        """A score's place in a word: best, highest, tied, worse, or none if it was not tested."""
        if self["best"] is None or self["scores"][name]["auroc"] is None:
            return ""
        if name == self["best"]:
            return "highest" if self["tied_with_best"] else "best"
        return "tied" if name in self["tied_with_best"] else "worse"

    def table(self, *, brief: bool = False) -> tuple[list[str], list[list[str]]]:
        """A header, and the main metrics of each score that has any, as text."""
        entries, rows = self["scores"], []
        wanted = ["prr", "ece"] if brief else ["aupr", "prr", "aurc", "ece", "brier"]
        metrics = [m for m in wanted if any(entry.get(m) is not None for entry in entries.values())]
        for name, entry in entries.items():
            auroc, *others = (
                "" if entry.get(m) is None else f"{entry[m]:.3f}" for m in ("auroc", *metrics)
            )
            interval = "-".join(f"{end:.3f}" for end in entry["intervals"].get("auroc", ()))
            if auroc or any(others):
                cost = entry["cost"] or ""
                rows.append([name, auroc, interval, self.standing(name), *others, cost])
        return ["score", "AUROC", "95% interval", "", *(_TITLES[m] for m in metrics), "cost"], rows

    def to_frame(self) -> DataFrame:
        """A pandas data frame by score: its metrics, their `_low` and `_high` ends, and more."""

        def row(name: str, entry: dict[str, Any]) -> dict[str, Any]:
            found: dict[str, Any] = {"score": name}
            for metric in filter(entry.__contains__, _TITLES):
                low, high = entry["intervals"].get(metric) or (None, None)
                found |= {metric: entry[metric], f"{metric}_low": low, f"{metric}_high": high}
            return found | {"standing": self.standing(name), "cost": entry["cost"]}

        return data_frame(row(*item) for item in self["scores"].items()).set_index("score")

    def _repr_html_(self) -> str:
        return html_table(*self.table(), self.explanation)
