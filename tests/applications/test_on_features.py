"""The tasks on arrays, on three blobs whose right answers are known."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import entr, softmax

import bayes_uq as bq
from bayes_uq.applications.active_learning import acquire
from bayes_uq.applications.arrays import number_labels
from bayes_uq.applications.distillation import _cross_entropy, soft_labels
from bayes_uq.applications.heads import NoisyLabels, fit_head

KEY, NAMES = jax.random.key(0), np.array(["a", "b", "c"])


def blobs(rows, seed=0):
    classes = np.arange(rows) % 3
    noise = np.random.default_rng(seed).normal(size=(rows, 6))
    return (8 * np.eye(6)[classes] + noise).astype(np.float32), classes


@pytest.fixture(scope="module")
def head():
    return fit_head(*blobs(150), 3, key=KEY)


def test_false_alarms_are_as_chosen_on_average():
    new, rates = blobs(600, seed=1000)[0], []
    for seed in range(60):
        detector = bq.fit_detector(*blobs(99, seed), false_alarms=0.1)
        rates.append(np.mean(detector(new) > detector.threshold))
    assert np.mean(rates) == pytest.approx(0.1, abs=0.025)


@pytest.mark.parametrize("method", ["mahalanobis", "relative_mahalanobis", "combined", "sngp"])
def test_the_gap_between_classes_is_out_of_distribution(method):
    x, classes = blobs(150)
    x[:, 3] *= 1e-33  # as in the dead units of real encoders
    detector = bq.fit_detector(x, NAMES[classes], method=method)
    scores, nearest = detector.judge([*8 * np.eye(6)[:3], [-3, -3, -3, 9, 9, 9]])
    assert (scores > detector.threshold).tolist() == [False, False, False, True]
    assert nearest[:3] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (30, {}, "at least 38"),
        (60, {"method": "relative_mahalanobis"}, "or a background"),
        (60, {"method": "sngp"}, "two or more classes"),
        (60, {"method": "mahalanobis", "background": np.eye(6)}, "Only relative"),
        (60, {"background": np.eye(2)}, "as many features"),
        (60, {"background": [[np.nan] * 6]}, "Row 1 of the features"),
        (60, {"labels": [1, 2]}, "60 rows of features for 2"),
        (2, {"labels": [1, np.nan]}, "Label 2 is nan"),
        (2, {"labels": ["a", None]}, "Label 2 is None"),
        (2, {"labels": np.eye(2)}, "Label 1 is"),
        (60, {"background": [[1, 2], [3]]}, "differ in length"),
        (20_002, {"labels": [0, 1] * 10_001, "method": "combined"}, "up to 20,000"),
        (60, {"false_alarms": 5}, "below 1"),
    ],
)
def test_a_detector_that_cannot_be_fitted_says_why(rows, options, message):
    with pytest.raises(bq.InputError, match=message):
        bq.fit_detector(blobs(rows)[0], **options)


@pytest.mark.parametrize("other", ["Café", "café.", "cafe\u0301"])
def test_labels_that_differ_only_in_form_are_pointed_out(other):
    with pytest.warns(UserWarning, match="count as two classes"):
        classes, places = number_labels(["café", other, 1, "1"])
    assert len(classes) == 3 and places[2] == places[3]


def test_noisy_labels_are_a_mixture_with_the_uniform():
    logits = np.log(np.float32([[0.9, 0.1], [0.9, 0.1]]))
    nll = NoisyLabels(noise=0.2).nll(logits, np.int32([1, -1]), {})
    assert nll.tolist() == pytest.approx([-np.log(0.8 * 0.1 + 0.1), 0])


def test_an_audit_tells_wrong_labels_from_unfamiliar_rows():
    x, classes = blobs(150)
    x[[0, 1, 2]] = 8 * np.eye(6)[[0, 0, 2]]  # twins, whose wrong labels must not vouch for them
    x[2, 5], classes[[0, 1, 2]] = 15, 1
    found = bq.audit_features(x, NAMES[classes], folds=3)
    assert found.verdict[:3] == ["probably wrong", "probably wrong", "unfamiliar"]
    assert found.suggested_label[:2] == ["a", "a"] and set(found.verdict[3:]) == {"plausible"}
    assert found.label_error[0] == found.label_error[1] > 0.9 > found.label_error[3:].max()


def test_an_audit_accuses_no_label_where_the_features_say_nothing():
    noise = np.random.default_rng(0).normal(size=(30, 6))
    found = bq.audit_features(noise, np.arange(30) % 3, folds=3)
    assert "probably wrong" not in found.verdict and found.label_error.max() < 0.9


@pytest.mark.parametrize(
    ("strategy", "expected", "first"),
    [
        ("margin", [3, 2], 1),
        ("entropy", [2, 3], 1.0297),
        ("bald", [0, 1], 0.5623),
        ("batch_bald", [0, 4], 0.5623),
    ],
)
def test_each_strategy_has_its_own_favourite(strategy, expected, first):
    a, b, even = np.eye(3)[0], np.eye(3)[1], [0.5, 0.5, 0]
    lean = [[0.99, 0.01, 0]] * 3
    rows = [[a, a, a, b], [a, a, a, b], [[0.5, 0.2, 0.3]] * 4, [even] * 4, [[0.1, 0.9, 0], *lean]]
    logits = np.log(np.float32(rows).swapaxes(0, 1) + 1e-30)
    known = SimpleNamespace(
        probabilities=lambda pool: np.exp(logits[:, pool]).mean(0),
        uncertainty=lambda pool: bq.decompose(logits[:, pool]),
        logits=lambda pool: logits[:, pool],
    )
    picks, scores = acquire(known, np.arange(5), 2, strategy=strategy, key=KEY)
    assert picks.tolist() == expected and scores[0] == pytest.approx(first, abs=1e-4)


def test_the_loop_asks_for_each_row_once_and_learns():
    (x, classes), asked = blobs(25), []

    def annotate(places):
        asked.extend(places)
        return [None if n == 4 else NAMES[classes[n]] for n in places]

    rounds = list(bq.active_learning(x, annotate, labels={0: "a"}, count=10))
    assert sorted(asked) == list(range(1, 25)) and len(rounds) == 3
    assert len(rounds[-1].labels) == 24 and rounds[-1].predict(x) == NAMES[classes].tolist()
    with pytest.raises(bq.InputError, match="0 labels for 20"):
        next(bq.active_learning(x, lambda _: []))


def test_distillation_weights_fall_with_disagreement_and_the_student_learns(head):
    x, classes = blobs(300, seed=1)
    x = (x - head.shift) / head.scale
    labels, weights = soft_labels(head.posterior, x, key=KEY)
    p = softmax(np.asarray(bq.predict(head.posterior, x, key=KEY)), -1)
    information = entr(p.mean(0)).sum(-1) - entr(p).sum(-1).mean(0)
    assert labels == pytest.approx(p.mean(0), abs=1e-5)
    assert weights == pytest.approx(1 - information / np.log(3), abs=1e-5) and weights.min() < 0.95
    student = bq.distil(head.posterior, nnx.Linear(6, 3, rngs=nnx.Rngs(0)), x, key=KEY, steps=200)
    assert np.mean(student(x).argmax(1) == classes) > 0.98


def test_the_students_loss_is_a_weighted_mean():
    logits, targets = np.log(np.float32([[0.5, 0.5], [0.9, 0.1]])), np.float32([[1, 0], [0, 0.25]])
    expected = (np.log(2) + 0.25 * np.log(10)) / 1.25
    assert float(_cross_entropy(lambda x: x, (logits, targets))) == pytest.approx(expected)
