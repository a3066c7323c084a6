"""Each notebook runs and plots, and its figures bear out its text."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parent
# Run after a notebook's last cell.
CLAIMS = {
    "applications": """
assert [n for n, record in enumerate(flagged) if record["out_of_distribution"]] == [2, 4, 5]
assert set(audited.label_error.nlargest(3).index) == {0, 20, 36}
assert [record["verdict"] for record in clarified] == ["ambiguous", "clear", "unknown"]
""",
    "bayesian_transformer": """
parts = {name: bq.decompose_variance(*mixture) for name, mixture in mixtures.items()}
assert len(parts) == 12 and all(u.aleatoric.mean() ** 0.5 < 0.3 for u in parts.values())
on_data, _, beyond = (parts["NUTS"].epistemic[region].mean() ** 0.5 for region in regions)
assert beyond > 3 * on_data
""",
    "endpoint": """
assert {record["abstain"] for record in decided} == {True, False}
assert evaluation["abstention"]["risk"] < 1 - evaluation["accuracy"]
""",
    "fine_tuning": """
aurocs = evaluation.to_frame().auroc
assert aurocs["epistemic"] > max(0.7, aurocs["total"], aurocs["aleatoric"])
""",
    "tour": 'assert evaluation["scores"]["mean_token_entropy"]["auroc"] > 0.65',
}


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_shows_what_it_says(path):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[path.stem]))
    NotebookClient(notebook, resources={"metadata": {"path": FOLDER}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
