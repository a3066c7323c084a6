"""From `score` to `calibrate` and back, on the tiny models."""

import json
from pathlib import Path

import numpy as np
import pytest

import bayes_uq as bq
from bayes_uq.cli.main import main

MODEL = "tests/data/checkpoints/smollm2"
OPTIONS = {"samples": 0, "max_new_tokens": 2}
FLAGS = ["--model", MODEL, "--dtype", "float32", "--samples", "0", "--max-new-tokens", "2"]


@pytest.fixture(scope="module")
def scored(lm, tmp_path_factory):
    """A scored file whose wrong answers are those that only `p_false` can find."""
    folder = tmp_path_factory.mktemp("scored")
    rows = [{"question": f"{n}?"} for n in range(30)]
    doubts = [r["scores"]["p_false"] for r in bq.score(lm, rows, scores="p_false", **OPTIONS)]
    for row, doubt in zip(rows, doubts, strict=True):
        row["correct"] = doubt < sorted(doubts)[15]
    (folder / "rows.json").write_text(json.dumps(rows))
    out = folder / "scored.jsonl"
    assert main(["score", str(folder / "rows.json"), "--out", str(out), *FLAGS]) == 0
    return out


def test_the_recorded_model_is_reloaded_and_no_other_is_accepted(scored, lm, tmp_path, capsys):
    calibration = bq.calibrate(scored, out=tmp_path / "c.json")
    assert "p_false" in calibration.scores and calibration.summary["auroc"] > 0.9
    [record] = bq.score(lm, "Why?", calibration=calibration, **OPTIONS)
    assert 0 < record["scores"]["error_probability"] < 1
    command = ["score", str(scored.parent / "rows.json"), "--calibration", str(tmp_path / "c.json")]
    assert main([*command, *FLAGS, "--system", "Be brief."]) == 2
    assert "system was None" in capsys.readouterr().err
    with pytest.raises(bq.InputError, match="other weights"):
        bq.calibrate(scored, model="tests/data/checkpoints/gpt2")


def test_hidden_states_are_gathered_and_then_probed_in_scoring(lm):
    asked = [{"question": f"{n}?", "answer": str(n * n)} for n in range(60)]
    records = bq.score(lm, asked, scores="hidden_state", **OPTIONS)
    states = np.array([record["score_details"]["hidden_state"] for record in records])
    assert records[0]["scores"] == {} and states.shape == (60, lm.config.width)
    leading = np.linalg.svd((states - states.mean(0)) / states.std(0))[0][:, 0]
    rows = [
        row | {"correct": bool(value > np.median(leading)), "scores": {"perplexity": n % 7}}
        for n, (row, value) in enumerate(zip(asked, leading, strict=True))
    ]
    calibration = bq.calibrate(rows, model=lm, settings=OPTIONS)
    assert "hidden_state" in calibration.scores
    again = bq.score(lm, rows, scores="error_probability", calibration=calibration, **OPTIONS)
    assert bq.evaluate(again)["scores"]["error_probability"]["auroc"] > 0.9


def test_rows_in_memory_are_tied_to_the_model_that_is_named(scored, lm):
    records = [json.loads(line) for line in scored.read_bytes().splitlines()]
    calibration = bq.calibrate(records, model=lm, settings=OPTIONS, gather="none")
    assert "p_false" not in calibration.scores
    assert bq.score(lm, [], calibration=calibration, **OPTIONS) == []
    with pytest.raises(bq.InputError, match="max_new_tokens was 2"):
        bq.score(lm, [], calibration=calibration, samples=0)


@pytest.mark.parametrize(
    ("change", "noted"),
    [({"posterior": "0" * 64}, True), ({"model_fingerprint": None, "endpoint": "recorded"}, False)],
)
def test_a_model_that_is_not_at_hand_is_not_run(scored, tmp_path, change, noted):
    run = json.loads(Path(f"{scored}.run.json").read_bytes())
    run["settings"] |= change
    (tmp_path / "s.jsonl").write_bytes(scored.read_bytes())
    (tmp_path / "s.jsonl.run.json").write_text(json.dumps(run))
    calibration = bq.calibrate(tmp_path / "s.jsonl", log=pytest.fail)
    assert ("--posterior" in calibration.summary["notes"][0]) is noted
    with pytest.raises(bq.InputError):
        bq.calibrate(tmp_path / "s.jsonl", gather="p_false")


def test_a_real_nli_model_marks_the_rows():
    rows = [{"u": 1, "answer": answer, "answers": "Au"} for answer in ("au", "Ag", "x " * 600)]
    result = bq.evaluate(rows, correctness="nli", nli="tests/data/checkpoints/deberta-v3")
    assert result["rows"] == 2 and result.marked.correct[0] and "window" in result["notes"][0]
