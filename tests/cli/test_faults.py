"""What can go wrong around a command ends in a clear message, and loses nothing."""

import errno
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from filelock import lock_descriptor
from huggingface_hub import HfApi, constants, errors

from bayes_uq.cli.main import main
from bayes_uq.records.atomic import reserved
from tests.cli.test_score import PROGRAM, TINY, lines
from tests.stand_in import MODEL, Raw, stand_in

BERT = ["--model", "tests/data/checkpoints/bert", "--dtype", "float32"]
INTENTS = "examples/intents.csv"
QUESTIONS = [["id", "question"], ["a", "Who?"], ["b", "Où; quand?"]]
TEXTS = [
    ["text", "label"],
    *([f"{'to ' * (n % 7)}{'a ' * (n % 8)}é", "ab"[n % 2]] for n in range(1, 41)),
]
SCORES = [["correct", "entropy"], *([str(n % 3 == 0), str(n % 3 + n % 7)] for n in range(60))]
# Each command, with {} for its input, and rows that it takes.
COMMANDS = {
    "score": (["score", "{}", *TINY], QUESTIONS),
    "clarify": (["clarify", "{}", *TINY, "--samples", "2", "--max-reply-tokens", "2"], QUESTIONS),
    "fit": (["fit", "{}", *BERT, "--layers", "0", "--steps", "2"], TEXTS),
    "ood": (["ood", "{}", "{}", *BERT], TEXTS),
    "audit": (["audit", "{}", *BERT, "--folds", "2"], TEXTS),
    "select": (["select", "examples/requests.txt", "--labelled", "{}", *BERT], TEXTS),
    "calibrate": (["calibrate", "{}"], SCORES),
    "evaluate": (["evaluate", "{}"], SCORES),
}
WITH_MODEL = [name for name, (command, _) in COMMANDS.items() if "--model" in command]


def run(name, source, out, *more):
    command = [str(source) if word == "{}" else word for word in COMMANDS[name][0]]
    where = ["--report", f"{out}.html"] if name == "evaluate" else ["--out", str(out)]
    return main([*command, *where, *map(str, more)])


def clean_file(name, folder):
    header, *rows = COMMANDS[name][1]
    path = folder / "rows.jsonl"
    path.write_text("".join(f"{json.dumps(dict(zip(header, r, strict=True)))}\n" for r in rows))
    return path


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_spreadsheets_file_gives_the_clean_files_result(name, tmp_path, capsys):
    header, *rows = COMMANDS[name][1]
    table = [
        ["My rows", ""],
        [header[0].title(), header[1].upper() if name in WITH_MODEL else header[1]],
        rows[0],
        ["", ""],
        *rows[1:],
    ]
    saved = tmp_path / "Rows.CSV"
    text = "".join(";".join(f'"{cell}"' for cell in row) + "\r\n" for row in table)
    saved.write_text(text, "utf-8-sig", newline="")
    results = []
    for source in (clean_file(name, tmp_path), saved):
        (folder := tmp_path / source.suffix[1:]).mkdir()
        status = run(name, source, folder / "out")
        written = {path: data for path, data in contents(folder).items() if path.suffix != ".html"}
        results.append((status, capsys.readouterr().out, written))
    assert results[0] == results[1] and results[0][0] != 2 and any(results[0][1:])


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    (folder / "long.jsonl").write_text(f'{{"question": "{"a" * 10**8}"}}\n')
    (folder / "long.csv").write_text(f"question,text,correct\n{'a' * 10**8},b,1\n")
    (folder / "deep.jsonl").write_text(f'{{"question": {"[" * 10**6}{"]" * 10**6}}}\n')
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_huge_or_deeply_nested_row_is_refused_by_its_line(name, hostile, tmp_path, capsys):
    for file, message in [
        ("long.jsonl", "line 1: the row is longer than"),
        ("long.csv", "line 2: the row is longer than"),
        ("deep.jsonl", "line 1: values are nested"),
    ]:
        assert run(name, hostile / file, tmp_path / "out") == 2
        assert message in capsys.readouterr().err
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_full_disk_is_named_and_the_same_command_then_finishes(name, tmp_path, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    source = clean_file(name, tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert run(name, source, tmp_path / "out") == 1
    assert "No space left on device. Free some" in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.tmp"))
    assert run(name, source, tmp_path / "out") != 2
    assert "holds" in capsys.readouterr().err


@pytest.mark.parametrize("name", WITH_MODEL)
def test_a_second_run_on_one_output_is_refused(name, tmp_path, capsys):
    source, out = clean_file(name, tmp_path), tmp_path / "out"
    with reserved(out) if name == "fit" else out.open("a") as held:
        assert name == "fit" or lock_descriptor(held.fileno(), blocking=False)
        before = contents(tmp_path)
        assert run(name, source, out) == 2
        assert contents(tmp_path) == before
    assert "Another run is writing" in capsys.readouterr().err


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """A checkpoint in the hub's cache as someone/tiny. Any other model is gated or unknown."""

    def refuse(self, repo_id, **_):
        kind = errors.GatedRepoError if "gated" in repo_id else errors.RepositoryNotFoundError
        raise kind("no", response=type("Response", (), {"headers": {}, "request": None}))

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(HfApi, "repo_info", refuse)
    root = tmp_path / "hub" / "models--someone--tiny"
    (root / "refs").mkdir(parents=True)
    (root / "refs" / "main").write_text("0" * 40)
    return shutil.copytree("tests/data/checkpoints/smollm2", root / "snapshots" / ("0" * 40))


@pytest.mark.parametrize("name", WITH_MODEL)
def test_an_unknown_gated_or_truncated_model_is_named(name, cached, tmp_path, capsys):
    os.truncate(cached / "model.safetensors", 9000)
    for model, message in [
        ("someone/unknown", "neither a folder nor a model"),
        ("someone/gated", "is gated"),
        ("someone/tiny", "hf cache rm model/someone/tiny"),
        (cached, "Copy or download it again"),
    ]:
        assert run(name, clean_file(name, tmp_path), tmp_path / "out", "--model", model) == 2
        assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize("damage", [b"", b'{"a": [1', b"\xff\xfe\0", b"[" * 10**6], ids=len)
@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_file_in_the_hubs_cache_is_named(file, damage, cached, tmp_path, capsys):
    (cached / file).write_bytes(damage)
    source = clean_file("score", tmp_path)
    assert run("score", source, tmp_path / "out", "--model", "someone/tiny") == 2
    assert "hf cache rm model/someone/tiny" in capsys.readouterr().err


def test_a_truncated_posterior_calibration_or_training_checkpoint_is_named(tmp_path, capsys):
    source, out = clean_file("fit", tmp_path), tmp_path / "out"
    (tmp_path / "out.checkpoint").write_bytes(b"\x40" + bytes(20))
    assert run("fit", source, out) == 2 and "Delete it to start" in capsys.readouterr().err
    (tmp_path / "out.checkpoint").unlink()
    assert run("fit", source, out) == 0
    [weights] = out.glob("weights-*")
    weights.write_bytes(weights.read_bytes()[:-8] + bytes(8))
    assert main(["score", INTENTS, "--posterior", str(out)]) == 2
    assert "differs from what was saved" in capsys.readouterr().err
    for path, message in [
        (*out.glob("weights-*"), "cannot be read"),
        (out / "posterior.json", "valid"),
    ]:
        os.truncate(path, path.stat().st_size - 9)
        assert main(["score", INTENTS, "--posterior", str(out)]) == 2
        assert message in capsys.readouterr().err
    assert main(["score", INTENTS, "--calibration", str(out / "posterior.json")]) == 2
    assert "is damaged" in capsys.readouterr().err


def test_damaged_compiled_programs_cost_one_warning(tmp_path):
    (source := tmp_path / "rows.jsonl").write_text(
        '{"question": "Who?", "answer": "Ann", "samples": ["Ann", "Bo"]}'
    )
    command = [*PROGRAM, "score", source, "--scores", "degree_jaccard,eigv_jaccard"]
    variables = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert len([os.truncate(path, 100) for path in (tmp_path / "compiled").iterdir()]) > 1
    second = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert second.stdout == first.stdout and second.stderr.count("Delete that folder") == 1


def ask(server, source, *more):
    command = ["score", source, "--endpoint", server.url, "--model", MODEL, "--samples", "0"]
    return main([*map(str, command), "--retries", "0", "--concurrency", "1", *map(str, more)])


def test_a_damaged_kept_reply_is_asked_for_again(tmp_path, capsys):
    source, kept = clean_file("score", tmp_path), tmp_path / "kept"
    with stand_in(lambda _: "Paris") as server:
        assert ask(server, source, "--reply-cache", kept) == 0
        first = capsys.readouterr().out
        for path, data in contents(kept).items():
            (kept / path).write_bytes(data.replace(b"Paris", b"Pariz"))
        assert ask(server, source, "--reply-cache", kept) == 0
    assert capsys.readouterr().out == first and len(server.requests) == 4


def test_a_server_that_goes_away_is_no_fault_of_the_input(tmp_path, capsys):
    (source := tmp_path / "rows.txt").write_text("".join(f"Who is {n}?\n" for n in range(99)))
    options = ["--reply-cache", tmp_path, "--out", tmp_path / "out", "--extra-body", '{"a": 1}']
    with stand_in(lambda _: "Ann") as server:
        server.screen = lambda _: Raw(503) if len(server.requests) > 80 else None
        assert ask(server, source, *options) == 1
        assert "answered 503" in capsys.readouterr().err
        server.screen = lambda _: None
        assert ask(server, source, *options) == 0
        assert ask(server, source, *options[:-1], '{"a": 2}') == 2
        assert "extra_body was" in capsys.readouterr().err
    assert len(lines(Path(tmp_path, "out").read_text())) == 99
    assert len(server.requests) < 105 and server.requests[0].body["a"] == 1


def test_a_later_run_goes_on_from_a_limit(tmp_path):
    source, out = clean_file("score", tmp_path), tmp_path / "out"
    assert run("score", source, out, "--limit", 1) == 0
    [first] = lines(out.read_text("utf-8"))
    assert run("score", source, out) == 0
    assert lines(out.read_text("utf-8"))[:-1] == [first]
