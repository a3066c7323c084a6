import json

import numpy as np
import pytest

from bayes_uq.errors import InputError
from bayes_uq.evaluation.scored import read_scored

EXPECTED = {"entropy": [0.25, 1500, np.nan], "length": [3, 4, 5]}


def read(tmp_path, name, text, **options):
    (tmp_path / name).write_text(text, "utf-8")
    return read_scored(str(tmp_path / name), **options)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "id,correct,entropy,length,topic\n1,1,.25,3,a\n2,0,1.5e3,4,b\n3,1,NA,5,c\n"),
        (
            "a.csv",
            ",Correct ,scores.entropy,scores.length,year\n0,1,25%,3,1\n1,0,1500,4,1\n2,1,,5,1",
        ),
        ("a.csv", "Results\n\ncorrect;entropy;length\nyes;0,25;3\nno;1.500,0;4\nyes;-;5\n"),
        (
            "a.jsonl",
            '{"Correct": true, "entropy": 0.25, "length": 3, "seen": true, "answer": "NaN"}\n'
            '{"Correct": false, "entropy": "1500", "length": 4, "seen": false, "answer": 7}\n'
            '{"Correct": true, "entropy": NaN, "length": 5, "seen": true, "answer": 8}\n',
        ),
        (
            "a.out",
            '{"correct": true, "year": 1, "scores": {"entropy": 0.25, "length": 3}}\n'
            '{"correct": false, "year": 1, "scores": {"length": 4, "entropy": 1500}}\n'
            '{"correct": true, "year": 1, "scores": {"length": 5}}\n',
        ),
    ],
)
def test_other_tools_files_give_the_same_columns(tmp_path, name, text):
    found = read(tmp_path, name, text)
    np.testing.assert_equal(found.scores, EXPECTED)
    assert all("correct" in record for record in found.records) and found.settings is None


def test_our_own_output_brings_its_settings_whatever_its_name(tmp_path):
    (tmp_path / "a.csv.run.json").write_text(json.dumps({"format": 1, "settings": {"seed": 3}}))
    assert read(tmp_path, "a.csv", '{"scores": {"a": 1}}\n').settings == {"seed": 3}
    (tmp_path / "a.csv.run.json").write_text(json.dumps({"format": 99, "settings": {}}))
    with pytest.raises(InputError, match="newer"):
        read_scored(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("correct;a\n1;1,234\n0;2,500\n", r"line 2.*could be"),
        ("correct,a\n1,0.5\n0,0.2\n1,high\n", "line 4: 'a' is 'high'"),
        ("correct,question\n1,Why?\n", "has no scores"),
        ("correct,a\n", "has no rows"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "a.csv", text)


def test_a_misspelt_score_gets_a_hint():
    with pytest.raises(InputError, match="Did you mean 'entropy'"):
        read_scored([{"entropy": 1}], "entrpy")
