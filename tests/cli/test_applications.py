import json
import sys
from pathlib import Path

import pytest

import bayes_uq as bq
from bayes_uq.cli.main import main
from tests.stand_in import MODEL, stand_in

TINY = ["--model", "tests/data/checkpoints/bert", "--dtype", "float32"]
INTENTS, REQUESTS = "examples/intents.csv", "examples/requests.txt"


def lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


@pytest.mark.parametrize(
    ("command", "rows", "score"),
    [
        (["ood", INTENTS, REQUESTS], 6, "ood"),
        (["audit", INTENTS, "--folds", "2"], 42, "label_error"),
        (["select", REQUESTS, "--labelled", INTENTS, "--count", "4"], 4, "acquisition"),
    ],
)
def test_a_cut_file_resumes_and_other_settings_are_refused(command, rows, score, tmp_path, capsys):
    out = tmp_path / "out.jsonl"
    command = [*command, *TINY, "--out", str(out)]
    assert main(command) == 0
    whole = out.read_text()
    values = [record["scores"][score] for record in lines(whole)]
    assert len(values) == rows and len(set(values)) > 2
    out.write_text(whole[: len(whole) // 2])
    assert main(command) == 0
    assert [r["scores"][score] for r in lines(out.read_text())] == pytest.approx(values, rel=1e-3)
    assert main([*command, "--seed", "1"]) == 2 and "seed was 0" in capsys.readouterr().err


def test_a_bad_text_costs_only_its_row_and_earlier_scores_stay(tmp_path, capsys):
    path = tmp_path / "new.jsonl"
    rows = [{"text": "rain", "scores": {"own": 1}}, {"text": " "}, {"text": "a " * 200}]
    path.write_text("\n".join(map(json.dumps, rows)))
    assert main(["ood", INTENTS, str(path), *TINY]) == 0
    fine, empty, long = lines(capsys.readouterr().out)
    assert list(fine["scores"]) == ["own", "ood"] and fine["nearest_label"] in {
        "weather",
        "music",
        "bank",
    }
    assert empty["out_of_distribution"] is None and "empty" in empty["errors"]["ood"]
    assert long["scores"] == {"ood": None} and "at most 96" in long["errors"]["ood"]


def test_an_audit_passes_over_a_row_without_a_label(tmp_path, capsys):
    path = tmp_path / "saved.csv"
    saved = Path(INTENTS).read_text().replace("text,label", "Text,Label\nno label,")
    path.write_text(saved.replace(",", ";"), "utf-8-sig")
    assert main(["audit", str(path), "--folds", "2", *TINY]) == 0
    first, *rest = lines(capsys.readouterr().out)
    assert first["verdict"] is None and "no label" in first["errors"]["label_error"]
    assert len(rest) == 42 and all(record["verdict"] for record in rest)


def test_a_text_that_is_too_long_is_not_picked_or_learned(tmp_path, capsys):
    path = tmp_path / "pool.csv"
    path.write_text(f"text,label\nrain,\n{'a ' * 200},\nsong,\n")
    assert main(["select", str(path), "--labelled", INTENTS, *TINY]) == 0
    shown = capsys.readouterr()
    assert {(r["row"], r["text"]) for r in lines(shown.out)} == {(1, "rain"), (3, "song")}
    assert "1 of 3 texts cannot be picked" in shown.err and "line 3" in shown.err
    path.write_text(f"text,label\nrain,a\n{'a ' * 200},b\n")
    with pytest.raises(bq.InputError, match=r"line 3: .* at most 96"):
        bq.select(REQUESTS, labelled=str(path), model=TINY[1], dtype="float32")


def test_without_labels_picks_are_random_distinct_and_shown_as_text(tmp_path, capsys, monkeypatch):
    path = tmp_path / "pool.txt"
    path.write_text("[red]\x1b[2J\nsame\nsame\n")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main(["select", str(path), *TINY]) == 0
    shown = capsys.readouterr()
    assert r"[red]\x1b[2J" in shown.out and shown.out.count("same") == 1
    assert "random" in shown.err and "Only 2" in shown.err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["ood", REQUESTS, REQUESTS], "at least 38"),
        (["ood", INTENTS, "examples/questions.jsonl"], "line 1 has no 'text'"),
        (["ood", INTENTS, REQUESTS, "--embedding", "answer"], "Name a decoder"),
        (["audit", REQUESTS], "two or more classes"),
        (["select", INTENTS], "has a label already"),
    ],
)
def test_bad_input_is_refused(command, message, capsys):
    assert main([*command, *TINY]) == 2 and message in capsys.readouterr().err


def test_an_endpoint_writes_the_readings_that_a_local_model_answers(tmp_path, capsys):
    path, out = tmp_path / "questions.csv", tmp_path / "out.jsonl"
    path.write_text('Question,Readings\nWho?,"[""Who now?"", ""Who then?""]"\nWhy?,\n')
    command = ["clarify", str(path), "--out", str(out), "--samples", "2", "--max-new-tokens", "2"]
    command += ["--model", "tests/data/checkpoints/smollm2", "--dtype", "float32", "--system", ""]
    command += ["--nli", "tests/data/checkpoints/deberta-v3", "--reply-cache", "off"]
    with stand_in(lambda _: "1. Why so?") as server:
        command += ["--clarifier", MODEL, "--clarifier-endpoint", server.url]
        assert main(command) == 0
    given, written = lines(out.read_text())
    assert given["readings"] == ["Who now?", "Who then?"] and written["readings"] == ["Why so?"]
    assert written["scores"]["ambiguity"] == 0 and given["verdict"]
    assert given["truncated"] and "2 of 2 answers were cut off" in capsys.readouterr().err
    assert main(command) == 0 and "holds all 2" in capsys.readouterr().err  # with no server
