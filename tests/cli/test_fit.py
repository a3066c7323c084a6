import json
import shutil
from pathlib import Path

import pytest

import bayes_uq as bq
from bayes_uq.cli.main import main
from bayes_uq.posteriors.checkpoints import Checkpoint

CHECKPOINTS = Path("tests/data/checkpoints")


def command(*words):
    return main([*map(str, words), "--dtype", "float32"])


def test_a_killed_fit_resumes_and_score_takes_up_its_settings(tmp_path, monkeypatch, capsys):
    train, out, scored = tmp_path / "train.csv", tmp_path / "posterior", tmp_path / "scored.jsonl"
    train.write_text("prompt,answers\nThe end,is near\n")
    fit = ["fit", train, "--model", CHECKPOINTS / "smollm2", "--method", "swag", "--steps", 12]
    fit += ["--rank", 2, "--layers", 1, "--stop", "."]
    assert command(*fit, "--out", tmp_path / "whole") == 0

    def die_at_the_end(checkpoint, state, write=Checkpoint.write):
        write(checkpoint, state)
        if state.step:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "write", die_at_the_end)
        assert command(*fit, "--out", out) == 1
    assert "Step 12: loss" in capsys.readouterr().err and not out.exists()
    for _ in range(2):  # from the checkpoint, and then from the finished folder
        assert command(*fit, "--out", out) == 0
        assert "Step" not in capsys.readouterr().err
    assert bq.posterior_info(out) == bq.posterior_info(tmp_path / "whole")
    assert not list(tmp_path.glob("*.checkpoint"))
    assert command(*fit, "--out", out, "--seed", 1) == 2
    assert "differs in seed" in capsys.readouterr().err

    assert command(*fit, "--out", tmp_path / "other", "--seed", 1) == 0
    score = ["score", train, "--posterior", out, "--scores", "epistemic", "--members", 2]
    assert command(*score, "--model", CHECKPOINTS / "llama2") == 2
    assert "was fitted on" in capsys.readouterr().err
    monkeypatch.chdir(tmp_path)  # the base was named by a relative path
    assert command(*score, "--out", scored) == 0
    assert json.loads(scored.read_text())["scores"]["epistemic"] > 0
    shutil.copytree(tmp_path / "other", out, dirs_exist_ok=True)
    assert command(*score, "--out", scored) == 2
    assert "other settings: posterior was" in capsys.readouterr().err


def test_a_classifier_is_fitted_and_scored_from_tables(tmp_path, capsys):
    train, new, out = tmp_path / "train.csv", tmp_path / "new.txt", tmp_path / "posterior"
    train.write_text("Text,Label\nthe a,spam\nto to to,ham\n")
    new.write_text("to to to\n")
    model = CHECKPOINTS / "bert"
    assert command("fit", train, "--model", model, "--layers", 0, "--out", out) == 0
    assert command("score", new, "--posterior", out) == 0
    record = json.loads(capsys.readouterr().out)
    assert record["answer"] == "ham" and sum(record["probabilities"].values()) == pytest.approx(1)
    assert list(record["scores"]) == ["total", "aleatoric", "epistemic"]


def test_a_folder_of_other_files_is_neither_read_nor_written(tmp_path, capsys):
    (train := tmp_path / "train.csv").write_text("question,answers\nWho?,me\n")
    assert command("fit", train, "--model", "unread", "--out", tmp_path) == 2
    assert command("score", train, "--posterior", tmp_path) == 2
    assert capsys.readouterr().err.count("not a saved posterior") == 2
