"""What an earlier version stored opens whole. Each numbered folder is from `make_stored.py`."""

import json
import shutil
from pathlib import Path

import pytest

import bayes_uq as bq
from bayes_uq.cli.main import main
from bayes_uq.posteriors import methods
from bayes_uq.records.results import read_results
from tests.stored.subjects import QUESTIONS, SCORE, Network, predictions, tuned_scores

pytestmark = pytest.mark.parametrize("folder", sorted(Path("tests/stored").glob("[0-9]*")), ids=str)


def expected(folder, name):
    return json.loads((folder / "expected.json").read_bytes())[name]


def test_posteriors_predict_what_they_did(folder):
    stored = expected(folder, "predictions")
    assert len(stored) >= 11 and stored.keys() <= set(methods.NAMES)
    for name, values in stored.items():
        posterior = bq.load_posterior(folder / name, Network())
        assert predictions(posterior) == pytest.approx(values, abs=1e-4), name


def test_a_fine_tuned_decoder_scores_as_it_did(folder):
    posterior = bq.load_fine_tuned(folder / "fine_tuned", dtype="float32")
    assert tuned_scores(posterior) == pytest.approx(expected(folder, "fine_tuned"), rel=1e-2)


def test_a_calibration_decides_as_it_did_and_accepts_its_settings(folder):
    calibration = bq.load_calibration(folder / "calibration.json")
    for record in (records := expected(folder, "calibrated")):
        assert calibration.apply(record) == record | {"scores": pytest.approx(record["scores"])}
    assert [record["abstain"] for record in records] == [False, True]
    assert (
        main(["score", QUESTIONS, *SCORE, "--calibration", str(folder / "calibration.json")]) == 0
    )


def test_a_scored_file_is_evaluated_and_resumes(folder, tmp_path):
    stored = list(read_results(folder / "scored.jsonl"))
    assert bq.evaluate(folder / "scored.jsonl")["scores"].keys() == stored[0]["scores"].keys()
    shutil.copy(folder / "scored.jsonl.run.json", tmp_path)
    (out := tmp_path / "scored.jsonl").write_bytes((folder / "scored.jsonl").read_bytes()[:-9])
    assert main(["score", QUESTIONS, *SCORE, "--out", str(out)]) == 0
    *kept, last = read_results(out)
    assert kept == stored[:-1] and last["scores"].keys() == stored[-1]["scores"].keys()
