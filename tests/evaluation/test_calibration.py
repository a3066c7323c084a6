import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import bayes_uq as bq
from bayes_uq.evaluation.error_model import PENALTIES, cross_fit, fit_error_model, ridge_path
from bayes_uq.evaluation.fitting import fit_threshold
from bayes_uq.evaluation.metrics import auroc

SETTINGS = {"model": "a", "model_fingerprint": "1", "nli": "n", "nli_fingerprint": "2"}
SETTINGS |= {"verifier": None, "verifier_fingerprint": None, "samples": None, "stop": ["x"]}
SETTINGS |= {"seed": 0, "system": None}


def population(rows, seed):
    """Two scores that each tell a part, on odd scales and one backwards, and one of noise."""
    random = np.random.default_rng(seed)
    z = random.normal(size=(3, rows))
    error = expit(1.5 * z[0] + 1.5 * z[1] - 1)
    scores = {"heavy": np.exp(5 * z[0]), "backwards": -(z[1] ** 3), "noise": z[2]}
    return scores, random.random(rows) > error, error


def as_records(scores, correct):
    return [
        {"correct": bool(right), "scores": {name: float(scores[name][n]) for name in scores}}
        for n, right in enumerate(correct)
    ]


@pytest.fixture(scope="module")
def calibration():
    fitted = bq.calibrate(as_records(*population(600, 0)[:2]), risk=0.15)
    return replace(fitted, settings=SETTINGS)


def test_it_recovers_the_true_probability_and_keeps_the_risk_on_new_rows(calibration):
    scores, correct, error = population(20_000, 1)
    found = calibration.model(scores)
    assert abs(found - error).mean() < 0.05
    assert auroc(found, correct) > auroc(scores["heavy"], correct) + 0.08
    given = found <= calibration.threshold
    assert error[given].mean() <= 0.15 and given.mean() > 0.3
    assert calibration.summary["abstention"]["coverage"] == pytest.approx(given.mean(), abs=0.08)


@pytest.mark.parametrize("noise", [1, 0], ids=["overlapping", "separable"])
def test_the_regression_is_scikit_learn_s(noise):
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 3))[:, [0, 1, 2, 2]]
    y = x[:, 0] + noise * random.normal(size=300) > 1.8
    path = ridge_path(np.c_[np.ones(300), x], y)
    for penalty, weights in zip(PENALTIES[::4], path[::4], strict=True):
        fit = LogisticRegression(alpha=penalty, solver="newton-cholesky", tol=1e-10).fit(x, y)
        assert weights == pytest.approx([*fit.intercept_, *fit.coef_[0]], abs=1e-5)


def test_many_useless_scores_do_not_look_useful_even_on_repeated_rows():
    random = np.random.default_rng(0)
    scores = {str(n): random.normal(size=60).repeat(3) for n in range(30)}
    correct, groups = (random.random(60) < 0.5).repeat(3), np.arange(60).repeat(3)
    found = cross_fit(scores, correct, groups, seed=0)
    assert auroc(found, correct) < 0.62 and np.mean((found - ~correct) ** 2) < 0.28


def test_an_optional_score_stays_only_if_it_helps():
    scores, correct, _ = population(300, 2)
    model = fit_error_model(scores, correct, np.arange(300), seed=0, optional=["noise", "heavy"])
    assert list(model.terms) == ["heavy", "backwards"]


def test_copies_of_a_few_rows_give_no_guarantee():
    rows = np.arange(60).repeat(10)
    data, asked = ({"u": rows * 1.0}, rows < 50), {"risk": 0.1, "confidence": 0.95, "seed": 0}
    assert fit_threshold(*data, np.arange(600), **asked)[1] is not None
    assert fit_threshold(*data, rows, **asked) == (None, None, None)


def test_a_risk_that_cannot_be_kept_is_said_so_and_marks_nothing():
    rows = [{"u": n, "correct": n % 2} for n in range(200)]
    calibration = bq.calibrate(rows, risk=0.1)
    assert "No threshold exists" in calibration.summary["notes"][0]
    assert "abstain" not in calibration.apply({"scores": {"u": 0}, "abstain": False})


def test_a_row_without_a_score_has_a_reason_and_abstains(calibration):
    scores = {"heavy": 0, "backwards": 9, "noise": 0}
    record = {"answer": "x", "scores": scores, "errors": {"error_probability": "old"}}
    assert calibration.apply(record).keys() == {"answer", "scores", "abstain"}
    assert calibration.apply(record)["abstain"] is False and "error_probability" not in scores
    for broken, reason in [
        ({"scores": scores | {"noise": None}}, "noise"),
        ({"answer": None}, "no"),
    ]:
        found = calibration.apply(record | broken)
        assert found["scores"]["error_probability"] is None and found["abstain"] is True
        assert reason in found["errors"]["error_probability"]


def test_a_score_that_is_missing_on_wrong_answers_is_learned_as_such():
    scores, correct, _ = population(300, 3)
    scores["noise"][np.flatnonzero(~correct)[:40]] = np.nan
    model = fit_error_model(scores, correct, np.arange(300), seed=0)
    assert model.terms["noise"].missing > 1


def test_the_text_s_traits_count_and_are_no_scores():
    rows = [
        {"question": f"Name metal {n}", "answer": "gold" if n % 2 else "metal", "answers": ["gold"]}
        | {"scores": {"u": n % 7}}
        for n in range(60)
    ]
    calibration = bq.calibrate(rows)
    assert calibration.scores == ("u",) and calibration.summary["auroc"] == 1
    echo = {"question": "Name a gas", "answer": "gas", "scores": {"u": 0}}
    assert calibration.apply(echo)["scores"]["error_probability"] > 0.9


@pytest.mark.parametrize("kind", ["choices", "labels"])
def test_prediction_sets_name_the_classes(kind, tmp_path):
    def row(p, label):
        shares = [p, 0.99 - p, 0.01]
        named = {"probabilities": dict(zip("012", shares, strict=True))}
        placed = {"probabilities": shares, "choices": list("012")}
        return (placed if kind == "choices" else named) | {"label": label, "scores": {"total": -p}}

    rows = [row(0.6 + n / 200, int(n < 20)) | {"correct": n >= 20} for n in range(59)]
    bq.calibrate(rows, coverage=0.9, out=tmp_path / "c.json")
    calibration = bq.load_calibration(tmp_path / "c.json")
    assert np.mean([str(r["label"]) in calibration.apply(r)["prediction_set"] for r in rows]) >= 0.9
    assert [calibration.apply(row(p, 0))["prediction_set"] for p in (0.9, 0.4)] == [
        ["0"],
        ["1", "0"],
    ]


@pytest.mark.parametrize(
    "same",
    [
        {"model": "moved", "seed": 5, "samples": 10, "stop": ("x",), "dtype": "float32"},
        {"nli_fingerprint": None, "verifier": "v", "verifier_fingerprint": "3"},
    ],
)
def test_what_does_not_change_the_scores_is_accepted(calibration, same):
    assert calibration.check(SETTINGS | same) is None


@pytest.mark.parametrize(
    "other",
    [
        {"model_fingerprint": "9"},
        {"model_fingerprint": None},  # a server that goes by the same name
        {"nli_fingerprint": "9"},
        {"samples": 5},
        {"system": ""},
    ],
)
def test_another_model_or_setting_is_refused_by_name(calibration, other):
    with pytest.raises(bq.InputError, match=f"{next(iter(other)).split('_')[0]} was"):
        calibration.check(SETTINGS | other)


def test_a_calibration_without_settings_warns(calibration):
    with pytest.warns(UserWarning, match="not checked"):
        replace(calibration, settings=None).check(SETTINGS)


def test_the_file_round_trips_and_replaces_nothing_else(calibration, tmp_path):
    for _ in range(2):
        calibration.save(tmp_path / "c.json")
    loaded = bq.load_calibration(tmp_path / "c.json")
    assert loaded == calibration and loaded.digest == calibration.digest
    (tmp_path / "data.json").write_text('{"kind": "mine"}')
    with pytest.raises(bq.InputError, match="is no calibration"):
        calibration.save(tmp_path / "data.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "newer"),
        ({"kind": "other"}, "not a calibration"),
        ({"intercept": float("nan")}, "damaged"),
        ({"terms": {}}, "damaged"),
        ({"terms": {"a": {"knots": [2, 1], "log_odds": [0, 1], "missing": None}}}, "damaged"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(calibration, tmp_path, change, message):
    calibration.save(path := tmp_path / "c.json")
    path.write_text(json.dumps(json.loads(path.read_bytes()) | change))
    with pytest.raises(bq.InputError, match=message):
        bq.load_calibration(path)


def with_states(rows, signal, seed):
    """Groups of five rows. Errors follow the first of 40 coordinates as strongly as `signal`."""
    random = np.random.default_rng(seed)
    states = 50 + random.normal(size=(rows, 40)) * np.geomspace(0.01, 100, 40)
    wrong = random.logistic(size=rows) < signal * (states[:, 0] - 50) / 0.01
    return [
        {"correct": not error, "context": str(n // 5), "scores": {"noise": random.random()}}
        | {"score_details": {"hidden_state": state.tolist()}}
        for n, (state, error) in enumerate(zip(states, wrong, strict=True))
    ]


def test_a_probe_finds_what_the_hidden_state_knows_and_is_saved(tmp_path):
    rows, new = with_states(600, 3, 0), with_states(1000, 3, 1)
    del rows[0]["score_details"]
    bq.calibrate(rows, gather="hidden_state", out=tmp_path / "c.json")
    calibration = bq.load_calibration(tmp_path / "c.json")
    entry = bq.evaluate(new, calibration=calibration)["scores"]["error_probability"]
    truth = [record["score_details"]["hidden_state"][0] for record in new]
    assert entry["auroc"] > auroc(truth, [record["correct"] for record in new]) - 0.04
    assert entry["ece"] < 0.06
    other = calibration.apply({"scores": {"noise": 0}, "score_details": {"hidden_state": [1, 2]}})
    assert "2 values, not 40" in other["errors"]["error_probability"]
    with pytest.raises(bq.InputError, match="needs hidden_state"):
        bq.evaluate([row | {"score_details": {}} for row in new], calibration=calibration)


def test_a_probe_of_noise_claims_nothing():
    summary = bq.calibrate(with_states(100, 0, 2), gather="hidden_state").summary
    assert summary["auroc"] < 0.62 and summary["log_loss"] < 0.75
