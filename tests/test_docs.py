"""The manual's examples run, its links lead somewhere, and its table of folders is true."""

import ast
import re
from pathlib import Path

import pytest

PAGES = sorted(Path("docs").glob("*.md"))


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
    order = ["errors", *re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)]
    for path in Path("bayes_uq").glob("*/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("bayes_uq."):
                assert order.index(node.module.split(".")[1]) <= order.index(path.parent.name), path
