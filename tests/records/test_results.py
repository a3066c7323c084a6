import errno
import json
import os
import subprocess
import sys

import pytest

from bayes_uq.errors import InputError
from bayes_uq.records.atomic import write_atomically
from bayes_uq.records.results import open_results, read_results
from bayes_uq.records.rows import Survey

RECORDS = [{"id": n, "answer": "é\u2028"} for n in range(60)]
SURVEY = Survey(len(RECORDS), "digest")
SETTINGS = {"seed": 0, "stop": ("\n",)}


def run(path, *, survey=SURVEY, settings=SETTINGS):
    with open_results(path, survey=survey, settings=settings) as results:
        found = results.done
        for record in RECORDS[found:]:
            results.write(record)
    return found


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def out(tmp_path):
    path = tmp_path / "out.jsonl"
    run(path)
    return path


def test_a_finished_run_is_utf8_tidy_and_not_repeated(out):
    before = contents(out.parent)
    assert set(before) == {"out.jsonl", "out.jsonl.run.json"}
    assert "é".encode() in before["out.jsonl"]
    assert run(out) == 60
    assert contents(out.parent) == before
    assert list(read_results(out)) == RECORDS


def test_resumes_from_a_cut_at_any_byte(out):
    whole = out.read_bytes()
    for size in [*range(35), len(whole) - 1]:
        out.write_bytes(whole[:size])
        assert run(out) == whole[:size].count(b"\n")
        assert out.read_bytes() == whole


def test_resumes_after_ctrl_c(tmp_path):
    path = tmp_path / "out.jsonl"
    opened = open_results(path, survey=SURVEY, settings=SETTINGS)
    with pytest.raises(KeyboardInterrupt), opened as results:
        results.write(RECORDS[0])
        raise KeyboardInterrupt
    assert run(path) == 1
    assert list(read_results(path)) == RECORDS


def test_a_live_run_is_left_alone_and_a_killed_one_resumes(tmp_path):
    path = tmp_path / "out.jsonl"
    code = f"""
from bayes_uq.records.results import Survey, open_results
with open_results({str(path)!r}, survey={SURVEY}, settings={SETTINGS}) as results:
    for record in {RECORDS[:52]!a}:
        results.write(record)
    print(flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:
        child.stdout.readline()
        with pytest.raises(InputError, match="Another run"):
            run(path)
        child.kill()
    assert run(path) == 52
    assert list(read_results(path)) == RECORDS


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"settings": SETTINGS | {"seed": 1}}, "seed was 0 and is now 1"),
        ({"settings": {"seed": 0}}, "stop was"),
        ({"survey": Survey(60, "other")}, "other input"),
    ],
)
def test_another_run_s_file_is_refused(out, change, message):
    before = contents(out.parent)
    with pytest.raises(InputError, match=message):
        run(out, **change)
    assert contents(out.parent) == before


@pytest.mark.parametrize(
    "edit",
    [
        lambda lines: lines[:57] + lines[58:],
        lambda lines: lines[::-1],
        lambda lines: lines + lines[:1],
        lambda lines: [b'{"question": "Who?"}\n'],
        lambda lines: [b'{"question": "Who?"}'],
        lambda lines: [b"my notes"],
    ],
)
def test_an_edited_or_replaced_file_is_refused(out, edit):
    out.write_bytes(b"".join(edit(out.read_bytes().splitlines(keepends=True))))
    before = contents(out.parent)
    with pytest.raises(InputError, match="edited or replaced"):
        run(out)
    assert contents(out.parent) == before


@pytest.mark.parametrize(
    ("sidecar", "message"),
    [(None, "not empty"), ("{", "not empty"), ("[]", "not empty"), ('{"format": 2}', "newer")],
)
def test_a_file_without_a_usable_sidecar_is_refused(tmp_path, sidecar, message):
    path = tmp_path / "in.jsonl"
    path.write_text('"Who?"\n')
    if sidecar:
        (tmp_path / "in.jsonl.run.json").write_text(sidecar)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message):
        run(path)
    assert contents(tmp_path) == before


def test_a_stale_sidecar_is_replaced(out):
    out.unlink()
    assert run(out, settings={"seed": 1}) == 0
    assert json.loads(contents(out.parent)["out.jsonl.run.json"])["settings"] == {"seed": 1}


def test_nan_is_never_written(tmp_path):
    path = tmp_path / "out.jsonl"
    opened = open_results(path, survey=SURVEY, settings={})
    with opened as results, pytest.raises(ValueError, match="JSON"):
        results.write({"score": float("nan")})
    assert path.read_bytes() == b""


def test_unusable_paths(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        run(tmp_path / "absent" / "out.jsonl")
    with pytest.raises(InputError, match="folder"):
        run(tmp_path)


def test_a_full_disk_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_atomically(tmp_path / "a", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        write_atomically(tmp_path / "a", b"new")
    assert contents(tmp_path) == {"a": b"old"}


def test_a_write_that_runs_out_of_room_can_be_resumed(tmp_path):
    resource = pytest.importorskip("resource")
    path, limits = tmp_path / "out.jsonl", resource.getrlimit(resource.RLIMIT_FSIZE)
    code = f"""
import resource
from bayes_uq.records.results import Survey, open_results
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, {limits[1]}))
with open_results({str(path)!r}, survey={SURVEY}, settings={SETTINGS}) as results:
    for record in {RECORDS!a}:
        results.write(record)
"""
    failed = subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True)
    assert "RunError: Cannot write" in failed.stderr
    assert 0 < run(path) < 60
    assert list(read_results(path)) == RECORDS
