import json
import signal
import subprocess
import sys
import time

import pytest

from bayes_uq.cli.main import main
from bayes_uq.scoring.table import SCORES

TINY = ["--model", "tests/data/checkpoints/smollm2", "--nli", "tests/data/checkpoints/deberta-v3"]
TINY += ["--dtype", "float32", "--max-new-tokens", "3", "--system", ""]
PROGRAM = [sys.executable, "-c", "import sys; from bayes_uq.cli.main import main; sys.exit(main())"]


def lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


@pytest.fixture
def questions(tmp_path):
    path = tmp_path / "questions.jsonl"
    path.write_text('{"id": "a", "question": "Who?"}\n{"id": "b", "question": "Où?"}\n', "utf-8")
    return str(path)


def test_a_spreadsheets_file_gives_the_clean_files_result(questions, tmp_path, capsys):
    assert main(["score", questions, *TINY]) == 0
    clean = capsys.readouterr().out
    assert [record["id"] for record in lines(clean)] == ["a", "b"]
    saved = tmp_path / "Quiz.CSV"
    saved.write_text("My quiz;\r\nID;Question\r\na;Who?\r\n;\r\nb;Où?\r\n", "utf-8-sig", newline="")
    assert main(["score", str(saved), *TINY]) == 0
    assert capsys.readouterr().out == clean


def test_a_terminal_gets_a_table_in_which_text_stays_text(tmp_path, capsys, monkeypatch):
    path = tmp_path / "questions.jsonl"
    path.write_text(json.dumps({"question": "[red]\x1b[2J?"}))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "120")
    assert main(["score", str(path), *TINY, "--posterior", "dropout"]) == 0
    shown = capsys.readouterr().out
    assert r"[red]\x1b[2J?" in shown and "\x1b[2J" not in shown
    assert all(word in shown for word in ("semantic", "aleatoric", "epistemic", "[cut off]"))


def test_an_unanswered_row_is_named_also_after_resuming(tmp_path, capsys):
    path, out = tmp_path / "questions.jsonl", tmp_path / "out.jsonl"
    path.write_text('{"question": "Who?"}\n{"id": "blank", "question": ""}\n')
    for _ in range(2):
        assert main(["score", str(path), *TINY, "--out", str(out)]) == 1
        assert "Row 2 (id 'blank'): The question is empty." in capsys.readouterr().err
        assert [record["answer"] is None for record in lines(out.read_text("utf-8"))] == [
            False,
            True,
        ]


def test_other_settings_never_overwrite(questions, tmp_path, capsys):
    command = ["score", questions, *TINY, "--out", str(tmp_path / "out.jsonl")]
    assert main(command) == 0
    written = (tmp_path / "out.jsonl").read_bytes()
    assert main([*command, "--seed", "1"]) == 2
    assert "seed was 0 and is now 1" in capsys.readouterr().err
    assert (tmp_path / "out.jsonl").read_bytes() == written


def test_faults_are_reported_before_a_model_is_looked_for(questions, tmp_path, capsys):
    broken, missing = tmp_path / "broken.jsonl", ["--model", str(tmp_path / "nothing")]
    broken.write_text('{"question": "Who?"}\n{"question": \n')
    assert main(["score", str(broken), *missing]) == 2
    assert "line 2" in capsys.readouterr().err
    assert main(["score", questions, *missing, "--scores", "eigen"]) == 2
    assert "no score 'eigen'" in capsys.readouterr().err


def test_a_killed_run_resumes_to_the_same_result(tmp_path, capsys):
    path, out = tmp_path / "questions.txt", tmp_path / "out.jsonl"
    path.write_text("".join(f"Question {number}?\n" for number in range(2000)))
    command = ["score", str(path), *TINY, "--scores", "sequence_nll"]
    with subprocess.Popen([*PROGRAM, *command, "--out", out]) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    assert 0 < out.read_bytes().count(b"\n") < 2000
    assert main([*command, "--out", str(out)]) == 0
    assert main(command) == 0
    resumed, whole = lines(out.read_text("utf-8")), lines(capsys.readouterr().out)
    assert [(r["question"], r["answer"]) for r in resumed] == [
        (r["question"], r["answer"]) for r in whole
    ]


def test_methods_lists_every_score(capsys):
    assert main(["methods", "--json"]) == 0
    assert [entry["name"] for entry in json.loads(capsys.readouterr().out)] == list(SCORES)
    assert main(["methods"]) == 0
    assert "discrete_semantic_entropy" in capsys.readouterr().out


def test_help_imports_no_array_library():
    command = [sys.executable, "-X", "importtime", *PROGRAM[1:], "score", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "argparse" in imported and not {"jax", "numpy"} & set(imported)
