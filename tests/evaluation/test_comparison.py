import json

import numpy as np
import pytest
from scipy.stats import norm

from bayes_uq.evaluation import bootstrap, metrics
from bayes_uq.evaluation.comparison import compare
from bayes_uq.evaluation.marking import Marked


def compared(correct, groups=None, probabilities=(), **scores):
    groups = np.arange(len(correct)) if groups is None else groups
    columns = {name: np.asarray(values, float) for name, values in scores.items()}
    marked = Marked([{}] * len(correct), columns, np.asarray(correct, bool), groups, "a test")
    result = compare(marked, probabilities=probabilities)
    json.dumps(result, allow_nan=False)
    return result


def delong_error(scores, correct):
    """The standard error of AUROC, or of a difference of two (DeLong et al. 1988)."""
    wins = [(s[~correct, None] > s[correct]).astype(float) for s in scores]
    kernel = wins[0] - wins[1] if len(wins) == 2 else wins[0]
    return np.sqrt(sum(kernel.mean(a).var(ddof=1) / kernel.shape[1 - a] for a in (0, 1)))


def test_a_resample_has_the_metrics_of_its_repeated_rows():
    random = np.random.default_rng(0)
    scores, correct = random.choice([0, 1, 2, 3, np.inf, np.nan], 60), random.random(60) < 0.6
    counts = random.multinomial(60, np.full(60, 1 / 60))
    terms, of_sums = bootstrap.ranking(scores, correct)
    found, rows = of_sums((terms @ counts)[None]), (scores.repeat(counts), correct.repeat(counts))
    assert found.pop("prr_half")[0] == pytest.approx(metrics.prr(*rows, max_rejection=0.5))
    for name, values in found.items():
        assert values[0] == pytest.approx(getattr(metrics, name)(*rows))


@pytest.mark.parametrize("rows", [400, 3000])  # the larger is resampled in steps of the score
def test_intervals_and_the_paired_test_agree_with_delong(rows):
    random = np.random.default_rng(1)
    correct = random.random(rows) < 0.6
    first = random.normal(size=rows) - correct
    second = first + random.normal(0, 0.7, rows)
    entries = compared(correct, first=first, second=second)["scores"]
    width = np.diff(entries["first"]["intervals"]["auroc"])[0]
    assert width == pytest.approx(2 * 1.96 * delong_error([first], correct), rel=0.1)
    width = np.diff(entries["second"]["versus_best"]["interval"])[0]
    assert width == pytest.approx(2 * 1.96 * delong_error([first, second], correct), rel=0.1)


def test_noise_is_seldom_a_win_and_intervals_cover(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 200)
    random, trials = np.random.default_rng(2), 100
    truth, wins, covered, useful = norm.cdf(1 / np.sqrt(2)), 0, 0, 0
    for _ in range(trials):
        correct, noise = random.random(100) < 0.5, random.normal(size=(3, 100))
        statistics = {n: bootstrap.ranking(x - correct, correct) for n, x in enumerate(noise)}
        drawn = bootstrap.deviations(statistics, np.arange(100), seed=0)
        drawn = np.array([found["auroc"] for found in drawn.values()])
        aurocs = np.array([np.mean(x[~correct, None] > x[correct] - 1) for x in noise])
        low, high = bootstrap.interval("auroc", aurocs[0], drawn[0])
        covered += low <= truth <= high
        useful += bootstrap.simultaneous(aurocs - truth, drawn)[0].min() <= 0.05
        p = bootstrap.simultaneous(aurocs - np.roll(aurocs, 1), drawn - np.roll(drawn, 1, 0))[0]
        wins += p.min() <= 0.05
    assert covered >= 89 and wins <= 11 and useful <= 11  # the binomial's 99.5% bounds


def test_the_verdict_tells_a_win_from_a_tie_and_from_chance():
    random = np.random.default_rng(3)
    correct, noise = random.random(300) < 0.5, random.normal(size=(3, 300))
    good = noise[0] - 2 * correct
    win = compared(correct, useless=noise[1], good=good, backwards=-good)
    assert (win["best"], win["tied_with_best"]) == ("good", [])
    assert list(win["scores"]) == ["good", "useless", "backwards"]
    assert "--flip" in win["scores"]["backwards"]["notes"][0]
    tie = compared(correct, good=good, same=np.exp(good), near=good + noise[1] / 50)
    assert len(tie["tied_with_best"]) == 2 and "cannot tell" in tie["verdict"]
    chance = compared(correct, a=noise[1], b=noise[2])
    assert chance["best"] is None and "chance" in chance["verdict"]


def test_copies_within_groups_add_no_certainty():
    random = np.random.default_rng(4)
    correct, score = random.random(80) < 0.5, random.normal(size=80)
    once = compared(correct, a=score)["scores"]["a"]["intervals"]["auroc"]
    copied = compared(correct.repeat(5), np.arange(80).repeat(5), a=score.repeat(5))
    assert copied["scores"]["a"]["intervals"]["auroc"] == pytest.approx(once)


def test_intervals_tell_a_calibrated_probability_from_an_overconfident_one():
    random = np.random.default_rng(5)
    p = random.random(1000)
    correct = random.random(1000) > p
    entries = compared(correct, probabilities=["p", "bold"], p=p, bold=p**3, x=p)["scores"]
    assert entries["p"]["intervals"]["ece"][0] < 0.02 < 0.1 < entries["bold"]["intervals"]["ece"][0]
    for metric, truth in {"brier": 1 / 6, "log_loss": 0.5}.items():
        low, high = entries["p"]["intervals"][metric]
        assert low < truth < high
    assert "ece" not in entries["x"]


@pytest.mark.parametrize(
    ("correct", "values", "number", "words"),
    [
        ([1] * 30, range(30), None, "Every answer is right"),
        ([0] * 30, range(30), None, "Every answer is wrong"),
        ([1], [0.5], None, "Every answer is right"),
        ([1, 0, 1], range(3), None, "Too few rows"),
        ([1, 0] * 15, [2] * 30, None, "The same on every row"),
        ([1, 0] * 15, [None] * 30, None, "Missing on every row"),
        ([1, 0, 1, 0, 0, 1], [0.1, None, 0.3, None, 0.6, 0.2], 1, "Missing on 2 of 6"),
        ([1, 1, 0, 0], range(4), 1, "Too few rows for intervals"),
    ],
)
def test_what_cannot_be_measured_is_explained(correct, values, number, words):
    result = compared(correct, a=list(values))
    entry = result["scores"]["a"]
    assert entry["auroc"] == number and entry["intervals"] == {} and result["best"] is None
    assert words in " ".join([result["verdict"], *entry["notes"]])


def test_a_probability_that_is_mostly_missing_gets_no_interval():
    values = [0.2, 0.9, 0.4, 0.7] + [None] * 36
    entry = compared([1, 0] * 20, probabilities=["p"], p=values)["scores"]["p"]
    assert entry["brier"] == pytest.approx(0.075) and "brier" not in entry["intervals"]
