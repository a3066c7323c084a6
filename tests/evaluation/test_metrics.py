import json
from functools import partial
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

from bayes_uq.errors import InputError
from bayes_uq.evaluation.metrics import aupr, aurc, auroc, brier, ece, log_loss, prr, risk_coverage

CASES = json.loads(Path("tests/data/answer_scores.json").read_bytes())
RANKING = {"auroc": auroc, "aurc": aurc, "prr": prr, "prr_half": partial(prr, max_rejection=0.5)}


@pytest.mark.parametrize("case", CASES["ranking_cases"], ids=lambda case: case["id"])
def test_rankings_have_the_reference_values_in_any_order(case):
    pairs = list(zip(case["uncertainty"], case["quality"], strict=True))
    for order in (pairs, pairs[::-1], pairs[1::2] + pairs[::2]):
        for name, expected in case["expected"].items():
            assert RANKING[name](*zip(*order, strict=True)) == pytest.approx(expected["value"])


def test_ties_count_as_the_mean_over_their_orders():
    scores, quality = np.array([0, 1, 1, 1, 2, 2]), np.array([1, 0, 1, 0.5, 1, 0])
    orders = (np.lexsort([breaks, scores]) for breaks in permutations(range(6)))
    curves = [1 - quality[order].cumsum() / np.arange(1, 7) for order in orders]
    assert risk_coverage(scores, quality) == pytest.approx(np.mean(curves, 0))


def test_proper_scores_have_their_closed_forms():
    assert brier([0.9, 0.4], [True, False]) == pytest.approx((0.01 + 0.16) / 2)
    assert log_loss([0.9, 0.4], [True, False]) == pytest.approx(-np.log(0.9 * 0.6) / 2)
    assert log_loss([1, 0.4], [False, False]) == np.inf
    assert aupr([1, 1, 1, 1], [True, True, True, False]) == 0.25


@pytest.mark.parametrize("case", CASES["calibration_cases"], ids=lambda case: case["id"])
def test_ece_has_the_reference_value(case):
    expected = case["expected"]["ece"]["value"]
    assert ece(case["confidence"], case["correct"], bins=case["bins"]) == pytest.approx(expected)


def test_auroc_is_the_share_of_pairs_in_order():
    random = np.random.default_rng(0)
    scores, right = random.choice([-np.inf, 0, 1, 2, np.inf], 50), random.random(50) < 0.6
    wrong, others = scores[~right, None], scores[right]
    assert auroc(scores, right) == pytest.approx(np.mean((wrong > others) + (wrong == others) / 2))


@pytest.mark.parametrize(
    ("metric", "values", "correct"),
    [
        (auroc, [], []),
        (auroc, [1, 2], [1]),
        (auroc, [1, 2], [1, 0.5]),
        (auroc, [1, 2], [1, None]),
        (ece, [90, 80], [1, 0]),
        (ece, [0.5, None], [1, 0]),
    ],
)
def test_unusable_input_is_refused(metric, values, correct):
    with pytest.raises(InputError):
        metric(values, correct)
