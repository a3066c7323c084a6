"""The first notebook runs, and shows what it says that it shows."""

import nbformat
import numpy as np
from nbclient import NotebookClient


def test_every_method_fits_the_curve_in_the_first_notebook(monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # as in conftest.py, for the kernel
    notebook = nbformat.read("notebooks/bayesian_transformer.ipynb", as_version=4)
    setup = next(cell for cell in notebook.cells if "\nnuts = " in cell.source)
    setup.source += '\nnuts = {"chains": 1, "warmup": 40, "draws": 20}'  # most of the time is here
    NotebookClient(notebook).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    table = "".join(output.text for output in notebook.cells[-2].outputs).splitlines()[1:]
    on_data, _, beyond, noise = np.array([line.split()[-4:] for line in table], float).T
    assert len(table) == 12
    assert (noise < 0.3).all()  # the curve's own deviation is 0.6
    assert beyond[0] > 3 * on_data[0]  # NUTS
