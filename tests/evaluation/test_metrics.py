import json
from pathlib import Path

import numpy as np
import pytest

from bayes_uq.errors import InputError
from bayes_uq.evaluation.metrics import auroc, ece

CASES = json.loads(Path("tests/data/answer_scores.json").read_bytes())
RANKED = [case for case in CASES["ranking_cases"] if "auroc" in case["expected"]]


@pytest.mark.parametrize("case", RANKED, ids=lambda case: case["id"])
def test_auroc_has_the_reference_value(case):
    expected = case["expected"]["auroc"]["value"]
    assert auroc(case["uncertainty"], case["quality"]) == pytest.approx(expected)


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
