"""The report's plots. Each draws an evaluation on `ax`, or a new figure, and returns the axes."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from scipy.stats import binomtest

from bayes_uq.checks import check_choice
from bayes_uq.errors import InputError
from bayes_uq.evaluation import metrics
from bayes_uq.evaluation.calibration import NAME
from bayes_uq.evaluation.comparison import BINS
from bayes_uq.evaluation.result import CALIBRATION, RANKING, Evaluation
from bayes_uq.evaluation.scored import Names, choose

# Okabe and Ito's colours, which stay apart for the colour-blind.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_RIGHT, _WRONG, _GREY = _COLOURS[0], _COLOURS[1], "#858b93"
_CURVES = 4
_POINTS = 1500


def plot_ranking(evaluation: Evaluation, metric: str = "auroc", *, ax: Axes | None = None) -> Axes:
    """Each score's metric with its 95% interval and its cost. Grey is worse than the best AUROC."""
    titles = RANKING | CALIBRATION
    check_choice("metric", metric, titles)
    names = _measured(evaluation, metric, None, most=None)
    entries = [evaluation["scores"][name] for name in names]
    ax = _axes(ax, ranking_height(len(names)))
    for place, (name, entry) in enumerate(zip(names, entries, strict=True)):
        colour = _GREY if evaluation.standing(name) in ("", "worse") else _RIGHT
        ax.plot(entry[metric], place, "o", color=colour, markersize=5)
        if interval := entry["intervals"].get(metric):
            ax.plot(interval, [place, place], color=colour)
    errors = 1 - evaluation["accuracy"]
    if metric in RANKING:
        chance = {"auroc": 0.5, "aupr": errors, "aurc": errors}.get(metric, 0)
        ax.axvline(chance, color=_GREY, linestyle=":", linewidth=1)
    ax.set_yticks(range(len(names)), [*map(_label, names)])
    ax.set(ylim=(len(names) - 0.4, -0.6), xlabel=f"{titles[metric]}, with its 95% interval")
    ax.grid(axis="y", color="#eef0f2")
    costs = ax.secondary_yaxis("right")
    costs.set_yticks(range(len(names)), [entry["cost"] or "" for entry in entries])
    costs.tick_params(length=0, labelcolor="#5b6169")
    costs.spines[:].set_visible(False)
    return ax


def ranking_height(scores: int) -> float:
    """In inches, so that the names do not overlap."""
    return max(3.4, 0.8 + 0.19 * scores)


def plot_risk_coverage(
    evaluation: Evaluation, scores: Names | None = None, *, ax: Axes | None = None
) -> Axes:
    """The share of errors among the surest answers. By default, for the four best scores.

    An `error_probability` is always among them, since abstention goes by it.
    """
    names, marked = _measured(evaluation, "aurc", scores), evaluation.marked
    ax, rows = _axes(ax), len(marked.correct)
    kept = np.unique(np.linspace(1, rows, 400).astype(int))

    def draw(values: np.ndarray, label: str, **style: Any) -> None:
        risk = metrics.risk_coverage(values, marked.correct)
        ax.plot(kept / rows, risk[kept - 1], label=label, linewidth=1.4, **style)

    for number, name in enumerate(names):
        draw(marked.scores[name], _label(name), color=_COLOURS[number % len(_COLOURS)])
    draw(np.zeros(rows), "chance", color=_GREY, linestyle=":")
    draw(~marked.correct, "oracle", color=_GREY, linestyle="--")
    ax.set(xlim=(0, 1), xlabel="answers given, the surest first", ylabel="wrong among them")
    return _in_percent(ax)


def plot_reliability(
    evaluation: Evaluation, scores: Names | None = None, *, ax: Axes | None = None
) -> Axes:
    """How often answers are wrong against how often a probability says so, in ECE's bins.

    The bars are Wilson's 95% intervals, which take the rows to be independent.
    """
    names, marked = _measured(evaluation, "ece", scores), evaluation.marked
    ax = _axes(ax)
    ax.plot([0, 1], [0, 1], color=_GREY, linestyle=":", label="calibrated")
    for number, name in enumerate(names):
        known = ~np.isnan(marked.scores[name])
        stated, wrong = marked.scores[name][known], ~marked.correct[known]
        bins = metrics.confidence_bins(metrics.as_confidence(stated), BINS)
        members = [bins == which for which in np.unique(bins)]
        means, colour = [stated[rows].mean() for rows in members], _COLOURS[number % len(_COLOURS)]
        tests = [binomtest(wrong[rows].sum(), rows.sum()) for rows in members]
        lows, highs = zip(*(test.proportion_ci(method="wilson") for test in tests), strict=True)
        label = f"{_label(name)}, ECE {evaluation['scores'][name]['ece']:.3f}"
        ax.plot(means, [t.statistic for t in tests], "o-", color=colour, ms=4, label=label)
        ax.vlines(means, lows, highs, colour, alpha=0.35)
    ax.set(xlabel="stated probability of error", ylabel="answers that are wrong")
    return _in_percent(ax)


def plot_decomposition(
    evaluation: Evaluation, *, semantic: bool = False, ax: Axes | None = None
) -> Axes:
    """Aleatoric against epistemic uncertainty, over tokens or meanings, of up to 1,500 answers."""
    names = [f"semantic_{part}" if semantic else part for part in ("aleatoric", "epistemic")]
    marked = _checked(evaluation).marked
    if not all(name in marked.scores for name in names):
        raise InputError(f"This needs {' and '.join(names)}: score with a --posterior.")
    x, y = (marked.scores[name] for name in names)
    known = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    shown = np.random.default_rng(0).permutation(known)[:_POINTS]
    ax = _axes(ax)
    for right, label, colour, marker in (True, "right", _RIGHT, "o"), (False, "wrong", _WRONG, "X"):
        rows = shown[marked.correct[shown] == right]
        ax.scatter(x[rows], y[rows], 22, colour, marker=marker, alpha=0.6, lw=0, label=label)
    ax.set(xlabel=f"{names[0]}, in nats", ylabel=f"{names[1]}, in nats")
    title = f"{len(shown):,} of {len(x):,} answers" if len(shown) < len(x) else None
    ax.legend(frameon=False, title=title)
    return ax


def _checked(evaluation: Evaluation) -> Evaluation:
    if not isinstance(evaluation, Evaluation):
        raise InputError(f"Give what bq.evaluate returns, not {evaluation!r:.60}.")
    return evaluation


def _measured(
    evaluation: Evaluation, metric: str, scores: Names | None, *, most: int | None = _CURVES
) -> list[str]:
    """The chosen scores, or the best of those that have this metric."""
    entries = _checked(evaluation)["scores"]
    names = [name for name, entry in entries.items() if entry.get(metric) is not None]
    if not names:
        raise InputError(
            "No score is a probability of error. `bayes-uq calibrate` makes one."
            if metric in CALIBRATION and not any(metric in entry for entry in entries.values())
            else f"There is nothing to plot. {evaluation['verdict']}"
        )
    if scores is not None:
        return choose(scores, names)
    shown = sorted(names, key=lambda name: name != NAME)[:most]
    return [name for name in names if name in shown]


def _axes(ax: Axes | None, height: float = 3.4) -> Axes:
    if ax is None:
        from matplotlib import pyplot  # the report has its own figures, and needs no backend

        ax = pyplot.subplots(figsize=(6.4, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _in_percent(ax: Axes) -> Axes:
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    ax.legend(ax.lines, [str(line.get_label()) for line in ax.lines], frameon=False)
    return ax


def _label(name: str) -> str:
    """A name that Matplotlib will not read as mathematics, nor let crowd out the plot."""
    text = "".join(c if c.isprintable() else "?" for c in name)
    return (text if len(text) <= 32 else f"{text[:31]}…").replace("$", r"\$")
