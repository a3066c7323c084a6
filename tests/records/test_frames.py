"""Results as tables and data frames, and data frames as rows."""

import numpy as np
import pandas as pd
import pytest

import bayes_uq as bq
from bayes_uq.records.rows import check_rows

RECORDS = bq.Records(
    {"question": f"Who is {n}?", "answer": "Ann", "answers": ["Ann" if n % 3 else "Bo"]}
    | {"scores": {"degree": None if n == 0 else (n % 3 == 0) + n % 2, "eigv": n}}
    for n in range(60)
)


def test_a_frame_has_a_column_for_each_score_and_evaluates_as_its_records_do():
    frame = RECORDS.to_frame()
    assert list(frame) == ["question", "answer", "answers", "degree", "eigv"]
    assert np.isnan(frame.degree[0]) and frame.eigv.tolist() == list(range(60))
    assert bq.evaluate(frame.assign(year=range(60))) == bq.evaluate(RECORDS)
    assert bq.Records().to_frame().empty


def test_a_field_with_a_scores_name_is_kept():
    frame = bq.Records([{"total": "mine", "scores": {"total": 1}}, {"total": "too"}]).to_frame()
    assert frame.fillna(-1).to_dict("list") == {"total": ["mine", "too"], "scores.total": [1, -1]}


def test_a_notebook_shows_text_as_text_and_says_what_it_leaves_out():
    hostile = {"question": "<img src=x>\u202e", "scores": {"<b>": 0.5}, "errors": {"a": "<i>"}}
    shown = bq.Records([hostile, *RECORDS])._repr_html_()
    assert "&lt;img src=x&gt;\\u202e" in shown and "0.500" in shown and "20 of 61 rows" in shown
    assert not any(tag in shown for tag in ("<img", "<b>", "<i>"))
    assert "Who is 59?" in RECORDS[-2:]._repr_html_()


def test_an_evaluation_and_a_calibration_show_their_figures():
    evaluation, calibration = bq.evaluate(RECORDS), bq.calibrate(RECORDS)
    entry, row = evaluation["scores"]["degree"], evaluation.to_frame().loc["degree"]
    assert [row.auroc, row.auroc_low, row.auroc_high] == [
        entry["auroc"],
        *entry["intervals"]["auroc"],
    ]
    assert f"{entry['auroc']:.3f}" in evaluation._repr_html_()
    assert f"{calibration.summary['auroc']:.3f}" in calibration._repr_html_()


def test_a_frame_is_read_as_rows():
    columns = {"Question": ["Who?", "Why?"], "answers": [np.array(["Ann"]), None]}
    frame = pd.DataFrame(columns | {"context": pd.array([None, "So."], "string")})
    expected = [{"question": "Who?", "answers": ["Ann"]}, {"question": "Why?", "context": "So."}]
    assert check_rows(frame) == expected


@pytest.mark.parametrize("job", [bq.audit, bq.select, bq.evaluate, bq.calibrate])
def test_an_unknown_option_is_named(job):
    with pytest.raises(bq.InputError, match="There is no option 'sed'"):
        job(RECORDS, sed=1)


def test_a_frame_with_gaps_gives_its_files_rows(tmp_path):
    (path := tmp_path / "rows.csv").write_text("question,answers,answer\nWhen?,1969,1969\nWho?,,\n")
    assert check_rows(pd.read_csv(path)) == check_rows(path)
    frame = pd.DataFrame([{"text": "a", "id": 7, "errors": {"ood": "No."}}, {"text": "b"}])
    first, second = check_rows(frame, "labels")
    assert first["id"] == 7 and second == {"text": "b", "errors": None}
    with pytest.raises(bq.InputError, match="column"):
        bq.embed(frame)
