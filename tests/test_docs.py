"""The manual's examples run, its links lead somewhere, and its tables of names are true."""

import ast
import re
from itertools import batched
from pathlib import Path

import pytest

import bayes_uq as bq
from bayes_uq.scoring.table import SCORES

PAGES = sorted(Path("docs").glob("*.md"))
FIELDS = {"question", "answer", "samples"}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [pytest.param(Path("README.md"), marks=pytest.mark.hub), *filter(examples, PAGES)],
    ids=str,
)
def test_examples_run(page):
    namespace = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, str(page), "exec"), namespace)
    assert len(namespace) > 2


def test_links_resolve_and_the_readme_lists_every_page():
    def targets(page):
        links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
        return {page.parent / link for link in links}

    assert [
        t for page in [Path("README.md"), *PAGES] for t in targets(page) if not t.exists()
    ] == []
    assert targets(Path("README.md")) >= set(PAGES)


def test_folders_import_only_from_those_above_them():
    table = Path("docs/architecture.md").read_text("utf-8")
    order = ["errors", "checks", *re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)]
    for path in Path("bayes_uq").glob("*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for name in (f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names):
                package, *rest = name.strip(".").split(".")
                if package == "bayes_uq":
                    assert rest and order.index(rest[0]) <= order.index(path.parts[1]), path


def test_the_site_and_the_reference_leave_nothing_out():
    assert set(re.findall(r"\w+\.md", Path("mkdocs.yml").read_text())) == {p.name for p in PAGES}
    listed = re.findall(r"^::: .*\.(\w+)$", Path("docs/reference.md").read_text(), re.MULTILINE)
    assert set(bq.__all__) <= set(listed)


def test_each_method_of_the_survey_names_code_and_a_test_that_exist():
    text = Path("docs/survey.md").read_text("utf-8")
    rows = [line.split("|") for line in re.findall(r"^\| \d.*", text, re.MULTILINE)]
    assert len(rows) > 40
    for *_, names, test, _ in rows:
        assert set(re.findall("`(.*?)`", names)) <= {*SCORES, *(f"bq.{n}" for n in bq.__all__)}
        for file, function in batched(re.findall("`(.*?)`", test), 2, strict=True):
            assert f"def {function}(" in Path("tests", file).read_text("utf-8")


def test_the_scores_that_replace_the_peers_exist():
    text = Path("docs/migrating.md").read_text("utf-8")
    cells = re.findall(r"^\|.*\|(.*)\|$", text, re.MULTILINE)
    assert set(re.findall("`([a-z_]+)`", " ".join(cells))) - set(SCORES) == FIELDS
