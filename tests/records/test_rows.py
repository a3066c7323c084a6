import csv
import io
import json
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bayes_uq.errors import InputError
from bayes_uq.records import tables
from bayes_uq.records.rows import check_row, check_rows, read_rows, survey
from bayes_uq.records.tables import read_table

ROWS = [
    {"question": "Où, donc?", "answers": ["a", "b"], "correct": True, "My Note": "007"},
    {"question": 'Two\n"lines"; why?', "answers": ["c"], "My Note": ""},
]
CSV = (
    "question,answers,correct,My Note\n"
    '"Où, donc?","[""a"", ""b""]",TRUE,007\n"Two\n""lines""; why?",c,,\n'
)
SEMICOLONS = (
    "question;answers;correct;My Note\n"
    'Où, donc?;"[""a"", ""b""]";1;007\n"Two\n""lines""; why?";c;;\n'
)
TSV = SEMICOLONS.replace("; ", "@").replace(";", "\t").replace("@", "; ")
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
SAME = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "crlf.CSV": CSV.replace("\n", "\r\n"),
    "title.csv": "Quiz, March,,\n,,,\n\n" + CSV + ",,,\n\n",
    "case.csv": CSV.replace("question,answers", "Question, ANSWERS"),
    "spaces.csv": SEMICOLONS.replace("; ", "@").replace(";", "; ").replace("@", "; "),
    "semicolons.csv": SEMICOLONS,
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "clean.tsv": TSV,
    "excel.txt": TSV.encode("utf-16"),
    "clean.jsonl": JSONL,
    "wide.jsonl": JSONL.encode("utf-16"),
    "lines.json": "\n" + JSONL.replace("question", "Question"),
    "list.json": json.dumps(ROWS, indent=2),
    "notepad.json.txt": json.dumps(ROWS),
}
FAULTS = [
    ("a.csv", "question\nok\nOù?\n".encode("cp1252"), "line 3.*not UTF-8"),
    ("a.csv", "question\nok\n".encode("utf-16-le"), "line 1.*NUL.*not UTF-8"),
    ("a.csv", "question\nok\n".encode("utf-16")[:-1], "UTF-16"),
    ("a.csv", "Who?\nWhy?\n", "no header"),
    ("a.csv", "question,id\nWell, who?,1\n", "line 2.*3 cells"),
    ("a.csv", "question,note\nWell, who?,\n", "line 2.*3 cells"),
    ("a.csv", "question,\nWell, who?\n", "line 2.*no name"),
    ("a.csv", 'question,id\nok,1\n"Who?,2\nWhy?,3\n', "line 3.*quote"),
    ("a.csv", "question,Question\na,b\n", "'question' appears twice"),
    ("a.csv", "question,answers\nWho?,['a']\n", "line 2: 'answers'.*JSON list"),
    ("a.csv", "question\n", "no rows"),
    ("a.jsonl", "", "no rows"),
    ("a.jsonl", '"ok"\n\n{"question": "a",}\n', "line 3.*not valid JSON"),
    ("a.jsonl", '{"question": "a", "x": NaN}', "line 1.*NaN"),
    ("a.jsonl", '{"question": "a", "x": 1e999}', "infinite"),
    ("a.jsonl", '{"question": "a", "x": ["\\ud800"]}', "surrogate"),
    ("a.jsonl", '{"x": ' + "9" * 5000 + "}", "digits"),
    ("a.jsonl", '{"x": ' + "[" * 40 + "]" * 40 + "}", "nested"),
    ("a.json", "[" * 100_000, "nested"),
    ("a.json", '["ok", {"question": "a", "question": "b"}]', "item 2.*twice"),
    ("a.json", '["ok",\n"a"\n"b"]', "line 3"),
    ("a.json", "[1]", "item 1.*object or a string"),
    ("a.json", '{"data": []}', "no 'question'.*'data'"),
    ("a.xlsx", b"PK\x03\x04\xff", "CSV UTF-8"),
]


def save(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", SAME)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name):
    path = save(tmp_path / name, SAME[name])
    assert list(read_rows(path)) == ROWS
    assert survey(path) == survey(save(tmp_path / "reference.jsonl", JSONL))


@pytest.mark.parametrize(("name", "content", "message"), FAULTS, ids=[f[2] for f in FAULTS])
def test_faults_name_their_cause_and_place(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        survey(save(tmp_path / name, content))


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        survey(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="folder"):
        survey(tmp_path)


@pytest.mark.parametrize(("name", "header"), [("a.csv", "question\n"), ("a.txt", "")])
def test_one_column_is_never_cut(tmp_path, name, header):
    path = save(tmp_path / name, header + "Well, who; and why?\n\nA\u2028B?\n")
    assert [row["question"] for row in read_rows(path)] == ["Well, who; and why?", "A\u2028B?"]


def test_other_columns_and_an_unnamed_index(tmp_path):
    path = save(tmp_path / "a.csv", ",Text,LABEL,x\n0,good,,\n")
    assert list(read_table(path, columns=("text", "label"))) == [
        (f"{path}, line 2", {"": "0", "text": "good", "label": None, "x": ""})
    ]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text('a,;\t"\n é', max_size=8), max_size=4), st.sampled_from(",;\t"))
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, notes, delimiter):
    text = io.StringIO()
    table = [("question", "note"), *((f"Q{note}", note) for note in notes)]
    csv.writer(text, delimiter=delimiter).writerows(table)
    path = save(tmp_path_factory.getbasetemp() / "written.csv", text.getvalue())
    assert [tuple(row.values()) for row in read_rows(path)] == table[1:]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "x" * 101),
        ("a.csv", 'question\n"' + "x\n" * 60),
        ("a.json", json.dumps(["x" * 101])),
        ("a.json", json.dumps(["x"] * 300)),
    ],
)
def test_limits(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(tables, "MAX_ROW_CHARS", 100)
    monkeypatch.setattr(tables, "MAX_JSON_BYTES", 1000)
    with pytest.raises(InputError, match="limit"):
        survey(save(tmp_path / name, content))


@pytest.mark.parametrize(("name", "header"), [("a.csv", "question\n"), ("a.jsonl", "")])
def test_memory_does_not_grow_with_the_file(tmp_path, name, header):
    path = save(tmp_path / name, header + f'"{"x" * 2500}"\n' * 2000)
    tracemalloc.start()
    count = survey(path).rows
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 2000 and peak < 1_000_000


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("Who?", {"question": "Who?"}),
        ({"question": None, "x": None}, {"question": "", "x": None}),
        ({"question": None, "prompt": "p", "answer": None}, {"prompt": "p"}),
        ({"question": "q", "prompt": "p", "answer": ""},) * 2,
        ({"prompt": "p", "answers": [1969]}, {"prompt": "p", "answers": ["1969"]}),
        (
            {"messages": '[{"role": "user", "content": "Hi"}]'},
            {"messages": [{"role": "user", "content": "Hi"}]},
        ),
    ],
)
def test_rows_are_normalised(row, expected):
    assert check_row(row, "row 1") == expected
    assert check_row(expected, "row 1") == expected


@pytest.mark.parametrize(
    "row",
    [
        5,
        {"question": 5},
        {"question": "\ud800"},
        {"question": "q", "samples": "Paris"},
        {"question": "q", "samples": [None]},
        {"question": "q", "answers": {"text": ["a"]}},
        {"question": "q", "correct": 0.5},
        {"question": "q", "id": [1]},
        {"question": "q", "messages": [{"role": "user", "content": "Hi"}]},
        {"messages": [{"role": "user"}]},
        {"messages": []},
        {"prompt": "p", "context": "c"},
    ],
)
def test_wrong_rows_are_named(row):
    with pytest.raises(InputError, match=r"^row 7"):
        check_row(row, "row 7")


def test_reading_files_loads_no_array_library():
    code = "import sys, bayes_uq.records.results; print({'jax', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_data_frames_rows_are_read_as_its_file_is():
    rows = [{"Question": "Who?", "Context": text, 0: "kept"} for text in ("Ann ran.", float("nan"))]
    asked = {"question": "Who?", 0: "kept"}
    assert check_rows(rows) == [asked | {"context": "Ann ran."}, asked]


def test_a_files_name_is_not_taken_for_a_question():
    with pytest.raises(InputError, match=r"pass Path\('examples/questions.jsonl'\)"):
        check_rows("examples/questions.jsonl")
    assert check_rows("Who reads robots.txt") == [{"question": "Who reads robots.txt"}]
