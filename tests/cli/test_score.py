import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bayes_uq.cli.main import main
from bayes_uq.scoring.table import SCORES
from tests.stand_in import MODEL, Raw, stand_in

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
    path.write_text("".join(f"Question {number}?\n" for number in range(600)))
    command = ["score", str(path), *TINY, "--scores", "sequence_nll"]
    with subprocess.Popen([*PROGRAM, *command, "--out", out]) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    assert 0 < out.read_bytes().count(b"\n") < 600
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


def test_the_manual_lists_every_score_as_the_table_has_it(capsys):
    assert main(["methods", "--markdown"]) == 0
    assert capsys.readouterr().out in Path("docs/scores.md").read_text("utf-8")


def test_an_endpoint_is_asked_nothing_twice_and_its_key_stays_secret(
    questions, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-a-secret-key")
    with stand_in(lambda r: "Ann" if r.greedy or r.index < 3 else "Bo") as server:
        command = ["score", questions, "--endpoint", server.url, "--model", MODEL, "--samples", "4"]
        command += ["--reply-cache", str(tmp_path / "replies"), "--scores"]
        assert main([*command, "mismatch_rate"]) == 0
        first, asked = capsys.readouterr(), len(server.requests)
        assert main([*command, "mismatch_rate,distinct_share"]) == 0
        second = capsys.readouterr()
        assert main([*command, "eigenscore"]) == 2
    assert asked == len(server.requests) == 4 and "calls" in first.err
    assert lines(second.out)[1]["scores"] == {"mismatch_rate": 0.25, "distinct_share": 0.5}
    assert "This run can give: sequence_nll" in capsys.readouterr().err
    assert server.requests[0].authorization == f"Bearer {key}"
    kept = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert key not in "".join([*first, *second]) and key.encode() not in kept


def test_a_failed_request_costs_its_row_and_a_wrong_key_the_run(questions, capsys):
    options = ["--model", MODEL, "--reply-cache", "off", "--scores", "mismatch_rate"]
    with stand_in(lambda r: Raw(400, "Too long.") if "Who?" in r.text else "Bo") as server:
        assert main(["score", questions, "--endpoint", server.url, *options]) == 1
    assert [record["answer"] for record in lines(capsys.readouterr().out)] == [None, "Bo"]
    with stand_in(lambda _: "Bo", key="another key") as server:
        assert main(["score", questions, "--endpoint", server.url, *options]) == 2
    assert "OPENAI_API_KEY" in capsys.readouterr().err


def test_a_column_named_answer_and_the_way_to_ask_again_are_pointed_out(tmp_path, capsys):
    path, out = tmp_path / "quiz.csv", tmp_path / "out.jsonl"
    path.write_text("Question,Answer\nWho?,Ann\nWhere?,\n")
    with stand_in(lambda r: Raw(400) if "Where?" in r.text else "Bo") as server:
        command = [
            "score",
            str(path),
            "--endpoint",
            server.url,
            "--model",
            MODEL,
            "--out",
            str(out),
        ]
        command += ["--reply-cache", str(tmp_path / "replies"), "--scores", "mismatch_rate"]
        assert main(command) == 1
        said = capsys.readouterr().err
        assert "name it 'answers'" in said and f"delete {out}" in said
        server.reply = lambda _: "Here"
        out.unlink()
        assert main(command) == 0
    assert [record["samples"][0] for record in lines(out.read_text("utf-8"))] == ["Bo", "Here"]


def test_rows_with_their_own_text_get_a_users_score_and_no_model(tmp_path, capsys):
    rows, code = tmp_path / "rows.jsonl", tmp_path / "mine.py"
    rows.write_text(json.dumps({"question": "Who?", "answer": "Ann", "samples": ["Ann", "Bo"]}))
    code.write_text("def letters(samples):\n    return sum(map(len, samples))\n")
    assert main(["score", str(rows), "--scores", f"{code}:letters,mismatch_rate"]) == 0
    shown = capsys.readouterr()
    assert lines(shown.out)[0]["scores"] == {"letters": 5, "mismatch_rate": 0.5}
    assert "no model is used" in shown.err
    assert main(["score", str(rows), "--scores", f"{code}:leters"]) == 2
    code.write_text("def letters(samples)\n")
    for name, message in [(f"{code}:letters", "SyntaxError"), (str(code), ":FUNCTION")]:
        assert main(["score", str(rows), "--scores", name]) == 2
        assert message in capsys.readouterr().err


def test_help_imports_no_array_library():
    command = [sys.executable, "-X", "importtime", *PROGRAM[1:], "score", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "argparse" in imported and not {"jax", "numpy"} & set(imported)
