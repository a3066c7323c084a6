import json

import pytest

from bayes_uq.cli.main import main


@pytest.fixture
def table(tmp_path):
    lines = [f"{int(n * 37 % 100 >= n)},{1 - n / 100},{n % 3},1" for n in range(100)]
    (tmp_path / "t.csv").write_text("\n".join(["correct,confidence,[red]\x1b[2J,flat", *lines]))
    return str(tmp_path / "t.csv")


def test_json_has_each_score_s_metrics(table, capsys):
    assert main(["evaluate", table, "--json", "--flip", "confidence"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["accuracy"] == 0.52 and found["best"] == "confidence"
    assert found["scores"]["confidence"]["ece"] < 0.1 and found["scores"]["flat"]["auroc"] is None


def test_the_table_explains_and_obeys_nothing_in_a_name(table, capsys):
    assert main(["evaluate", table]) == 0
    out = capsys.readouterr().out
    assert r"[red]\x1b[2J" in out and "\x1b" not in out and "ECE" not in out
    assert "confidence: It ranks backwards" in out and "flat: The same on every row" in out


def test_a_calibration_is_saved_and_judged_on_a_file(table, tmp_path, capsys):
    out = str(tmp_path / "c.json")
    assert main(["calibrate", table, "--out", out, "--risk", "0.01"]) == 0
    assert "No threshold exists" in capsys.readouterr().out
    assert main(["evaluate", table, "--calibration", out, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["best"] == "error_probability"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate", "--report", "{}"], ".html"),
        (["evaluate", "--correctness", "exact"], "No row can be marked"),
        (["evaluate", "--correctness", "judge"], "--judge"),
        (["evaluate", "--judge", "x"], "--correctness judge"),
        (["evaluate", "--column", "right"], "No row has 'right'"),
        (["evaluate", "--group", "topic"], "No row has 'topic'"),
        (["evaluate", "--flip", "confidnce"], "Did you mean 'confidence'"),
        (["calibrate", "--out", "{}"], "is no calibration"),
        (["calibrate", "--out", "{}.json", "--risk", "10"], "below 1"),
        (["calibrate", "--out", "{}.json", "--scores", "flat"], "No score varies"),
        (["calibrate", "--out", "{}.json", "--column", "flat"], "100 right and 0 wrong"),
        (["calibrate", "--out", "{}.json", "--coverage", "0.9"], "'probabilities'"),
    ],
)
def test_mistakes_get_status_2_and_the_fix(table, capsys, arguments, message):
    assert main([arguments[0], table, *(a.format(table) for a in arguments[1:])]) == 2
    assert message in capsys.readouterr().err
