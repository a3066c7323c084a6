"""Every score's metrics with intervals, and which differences are more than noise."""

from collections.abc import Collection
from itertools import combinations
from typing import Any

import numpy as np

from bayes_uq.evaluation import bootstrap, metrics
from bayes_uq.evaluation.cost import in_words, work_for
from bayes_uq.evaluation.marking import MIN_GROUPS, Marked
from bayes_uq.evaluation.result import CALIBRATION, RANKING, Evaluation
from bayes_uq.records.rows import Row

BINS = 10
MIN_FOR_METRICS = 2  # right answers, and as many wrong ones
MIN_FOR_INTERVALS = 10

_ALPHA = 1 - bootstrap.LEVEL


def compare(marked: Marked, *, probabilities: Collection[str] = (), seed: int = 0) -> Evaluation:
    """Judge each score, best first. Those in `probabilities` are also read as P(wrong)."""
    correct, rows = marked.correct, len(marked.correct)
    rarest = min(correct.sum(), rows - correct.sum())
    entries: dict[str, dict[str, Any]] = {
        name: _measure(values, correct, name in probabilities, rarest >= MIN_FOR_METRICS)
        | {"cost": in_words(work_for(name))}
        for name, values in marked.scores.items()
    }
    ranked = [name for name in entries if entries[name]["auroc"] is not None]
    ranked.sort(key=lambda name: -entries[name]["auroc"])
    result = Evaluation(
        rows=rows,
        accuracy=float(correct.mean()),
        accuracy_interval=None,
        correctness=marked.method,
        best=None,
        tied_with_best=[],
        verdict="",
        notes=list(marked.notes),
        scores={name: entries[name] for name in ranked} | entries,
    )
    result.marked = marked
    if shortage := _shortage(marked):
        result["verdict"] = shortage
        for entry in entries.values():
            entry["notes"] += [shortage] if rarest < MIN_FOR_METRICS else []
    else:
        _test(result, ranked, _add_intervals(result, ranked, seed))
    if all(isinstance(record.get("abstain"), bool) for record in marked.records):
        given = ~np.array([record["abstain"] for record in marked.records])
        risk = float(1 - correct[given].mean()) if given.any() else None
        result["abstention"] = {"coverage": float(given.mean()), "risk": risk}
        wrong = f", and {risk:.1%} of those are wrong" if given.any() else ""
        result["notes"].append(f"After abstaining, {given.mean():.1%} of answers are given{wrong}.")
    return result


def _measure(values: np.ndarray, correct: np.ndarray, probability: bool, rank: bool) -> Row:
    known = ~np.isnan(values)
    missing, notes = int((~known).sum()), []
    entry: Row = dict.fromkeys([*RANKING, *(CALIBRATION if probability else ())])
    if not known.any():
        notes.append("Missing on every row.")
    elif missing:
        notes.append(f"Missing on {missing:,} of {len(values):,} rows, ranked as most uncertain.")
    elif len(values) > 1 and values.min() == values.max():
        notes.append("The same on every row, so it cannot rank answers.")
    if rank and metrics.levels(values).max() > 0:
        entry |= {
            "auroc": metrics.auroc(values, correct),
            "aupr": metrics.aupr(values, correct),
            "prr": metrics.prr(values, correct),
            "prr_half": metrics.prr(values, correct, max_rejection=0.5),
            "aurc": metrics.aurc(values, correct),
        }
    if probability and known.sum() >= 2 * MIN_FOR_METRICS:
        pair = metrics.as_confidence(values[known]), correct[known]
        entry |= {"ece": metrics.ece(*pair, bins=BINS), "brier": metrics.brier(*pair)}
        if np.isfinite(loss := metrics.log_loss(*pair)):
            entry["log_loss"] = loss
        else:
            notes.append("Its log loss is infinite: it was certain, and mistaken, at least once.")
        if missing:
            notes.append("ECE, Brier and log loss leave those rows out.")
    tests = {"versus_best": None, "p_versus_chance": None}
    return entry | {"intervals": {}, **tests, "missing": missing, "notes": notes}


def _shortage(marked: Marked) -> str | None:
    """Why no interval can be given."""
    right, wrong = int(marked.correct.sum()), int((~marked.correct).sum())
    counts = f"{right:,} right and {wrong:,} wrong"
    if not right or not wrong:
        return (
            f"Every answer is {'right' if right else 'wrong'} ({right + wrong:,} in all), so no "
            "score can be judged on telling right from wrong. Add rows, or check the marking."
        )
    if min(right, wrong) < MIN_FOR_METRICS:
        return f"Too few rows to judge a score: {counts}. Give {MIN_FOR_INTERVALS} or more of each."
    if min(right, wrong) < MIN_FOR_INTERVALS:
        return (
            f"Too few rows for intervals or a winner: {counts}, where {MIN_FOR_INTERVALS} of each "
            "are needed. The figures describe these rows and say little about others."
        )
    if (groups := marked.groups.max() + 1) < MIN_GROUPS:
        return (
            f"Too few groups for intervals or a winner: {groups}, where {MIN_GROUPS} "
            "are needed. The figures describe these rows and say little about others."
        )
    return None


def _add_intervals(result: Evaluation, ranked: list[str], seed: int) -> np.ndarray:
    """Fill in the intervals, and return the deviations of AUROC as [ranked, resamples]."""
    marked, entries = result.marked, result["scores"]
    statistics = {("accuracy", ""): bootstrap.accuracy(marked.correct)}
    for name, values in marked.scores.items():
        if name in ranked:
            statistics["ranking", name] = bootstrap.ranking(values, marked.correct)
        if entries[name].get("ece") is not None and (~np.isnan(values)).sum() >= MIN_GROUPS:
            confidence = metrics.as_confidence(values)
            statistics["calibration", name] = bootstrap.calibration(
                confidence, marked.correct, BINS
            )
    found = bootstrap.deviations(statistics, marked.groups, seed=seed)
    drawn = found.pop(("accuracy", ""))["accuracy"]
    result["accuracy_interval"] = bootstrap.interval("accuracy", result["accuracy"], drawn)
    for (_, name), draws in found.items():
        for metric, deviation in draws.items():
            if (value := entries[name][metric]) is not None:
                entries[name]["intervals"][metric] = bootstrap.interval(metric, value, deviation)
    return np.array([found["ranking", name]["auroc"] for name in ranked])


def _test(result: Evaluation, ranked: list[str], deviation: np.ndarray) -> None:
    """Test each score's AUROC against chance and against the best, and say what follows."""
    if not ranked:
        result["verdict"] = "No score varies from row to row, so none can rank answers."
        return
    entries = [result["scores"][name] for name in ranked]
    aurocs = np.array([entry["auroc"] for entry in entries])
    for entry, p in zip(entries, bootstrap.simultaneous(aurocs - 0.5, deviation)[0], strict=True):
        entry["p_versus_chance"] = float(p)
        if p <= _ALPHA and entry["auroc"] < 0.5:
            entry["notes"].append("It ranks backwards. If it rises with confidence, use --flip.")
    if len(ranked) > 1:
        # The best was picked by these same rows, so every pair is a test. Its own come first.
        high, low = np.array(list(combinations(range(len(ranked)), 2))).T
        gaps = aurocs[low] - aurocs[high]
        tests = bootstrap.simultaneous(gaps, deviation[low] - deviation[high])
        for entry, gap, p, reach in zip(entries[1:], gaps, *tests, strict=False):
            spread = [float(gap - reach), float(gap + reach)]
            entry["versus_best"] = {"difference": float(gap), "interval": spread, "p": float(p)}
    useful = [e["auroc"] > 0.5 and e["p_versus_chance"] <= _ALPHA for e in entries]
    if not any(useful):
        result["verdict"] = (
            "On these rows, no score finds wrong answers clearly better than chance."
        )
        return
    tied = [name for name in ranked[1:] if result["scores"][name]["versus_best"]["p"] > _ALPHA]
    result["best"], result["tied_with_best"] = ranked[0], tied
    lead = f"{ranked[0]} has the highest AUROC, {aurocs[0]:.3f}"
    if len(ranked) == 1:
        result["verdict"] = f"{ranked[0]} beats chance, with an AUROC of {aurocs[0]:.3f}."
    elif tied:
        others = " or ".join(tied) if len(tied) < 3 else f"{len(tied)} other scores"
        result["verdict"] = f"{lead}, but these rows cannot tell it from {others}."
    else:
        result["verdict"] = f"{lead}, and its lead over every other score is more than noise."
    # A tie is not enough: with few rows, a useless score cannot be told from the best either.
    work = {n: work_for(n) for n, good in zip(ranked, useful, strict=True) if good and n in tied}
    most = set(work_for(ranked[0]) or ())
    if lighter := {n: kinds for n, kinds in work.items() if kinds is not None and {*kinds} < most}:
        name = min(lighter, key=lambda name: len(lighter[name]))
        result["verdict"] += f" {name} is tied with it and costs less."
