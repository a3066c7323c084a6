import shutil
from base64 import b64decode
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure

import bayes_uq as bq

HOSTILE = '</script><img src=x onerror="alert(1)"><!-- {{ 7 * 7 }} $\\frac$ \u202e\x01'
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


def rows():
    for n in range(120):
        scores = {"aleatoric": n, "epistemic": n % 7, "p_false": n / 120, HOSTILE: n % 11}
        row = {"question": f"Question {n}?", "answer": f"a{n}", "correct": n * 37 % 120 >= n}
        yield row | {"samples": ["a", "b", "a"], "scores": scores}
    details = {
        "meanings": [0, 1, 1],
        "tokens": [[HOSTILE, -2.3], ["", None]],
        "claims": [{"start": 0, "end": 1, "text": HOSTILE, "doubt": 0.5}],
        "notes": {HOSTILE: HOSTILE},
    }
    texts = dict.fromkeys(("id", "question", "context", "answer", "answers"), HOSTILE)
    worst = {"scores": dict.fromkeys(scores, 0), "correct": False, "score_details": details}
    yield texts | worst | {"samples": [HOSTILE, "Au", "gold"]}
    odd = {"samples": 5, "answer": float("nan"), "score_details": {"tokens": 3, "claims": [{}]}}
    yield odd | {"question": "Odd \ud800", "correct": False, "scores": {"aleatoric": np.inf}}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    return bq.evaluate(rows(), report=path), path


def test_the_page_has_no_address_and_its_plots_are_sound_images(made):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(made[1].read_text("utf-8"))
    links = [a[name] for _, a in tags for name in ("src", "href") if name in a]
    assert len(links) == 5 and all(link.startswith("data:") for link in links)
    assert [tag for tag, _ in tags].count("script") == 3
    ranking = ElementTree.fromstring(b64decode(links[1].partition(",")[2]))
    assert any(text.startswith("</script><img") for text in ranking.itertext())


def test_plots_draw_the_evaluation_s_numbers(made):
    evaluation = made[0]
    entry = evaluation["scores"]["p_false"]
    line = bq.plot_risk_coverage(evaluation, "p_false", ax=Figure().subplots()).lines[0]
    assert line.get_ydata().mean() == pytest.approx(entry["aurc"])
    dot, bar = bq.plot_ranking(evaluation, "brier", ax=Figure().subplots()).lines
    assert [*dot.get_xdata(), *bar.get_xdata()] == [entry["brier"], *entry["intervals"]["brier"]]
    stated, wrong = bq.plot_reliability(evaluation, ax=Figure().subplots()).lines[1].get_data()
    assert len(stated) == 10 and np.corrcoef(stated, wrong)[0, 1] > 0.9
    dots = bq.plot_decomposition(evaluation, ax=Figure().subplots()).collections
    assert len(dots[0].get_offsets()) == evaluation.marked.correct.sum()


def test_the_risk_curves_keep_a_place_for_error_probability():
    good = ({"correct": n < 20} | dict.fromkeys("abcd", n) for n in range(40))
    evaluation = bq.evaluate([row | {"error_probability": row["a"] % 3 / 3} for row in good])
    lines = bq.plot_risk_coverage(evaluation, ax=Figure().subplots()).lines
    assert [line.get_label() for line in lines[:4]] == [*"abc", "error_probability"]


def test_a_report_with_nothing_to_plot_says_why(tmp_path):
    evaluation = bq.evaluate([{"u": 1, "correct": True}], report=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "<img" not in page and "Every answer is right" in page and "--posterior" in page
    with pytest.raises(bq.InputError, match="calibrate"):
        bq.plot_reliability(evaluation)


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome on the PATH")
def test_in_a_browser_text_stays_text_and_the_list_works(made):
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        page, events = driver.chromium.launch(executable_path=BROWSER).new_page(), []
        for event in ("request", "dialog", "pageerror", "console"):
            page.on(event, lambda found: events.append(getattr(found, "url", found)))
        page.goto(made[1].as_uri())
        page.select_option("#score", "aleatoric")
        first, cards = page.locator("#list > li").first, page.locator("#list > li")
        assert first.text_content().count(HOSTILE) == 10
        assert first.locator(".meaning").all_text_contents() == ["2×Au · gold", f"1×{HOSTILE}"]
        shade = "node => getComputedStyle(node).backgroundColor"
        assert first.locator(".shaded").first.evaluate(shade) == "rgba(230, 159, 0, 0.72)"
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 4
        assert cards.count() == 50
        page.click("#more")
        assert cards.count() == 100
        page.select_option("#order", "uncertain")
        assert "Odd" in first.text_content()
        page.fill("#search", "QUESTION 117")
        assert cards.count() == 1 and "a117" in first.text_content()
    assert [event for event in events if not str(event).startswith("data:")] == [made[1].as_uri()]
