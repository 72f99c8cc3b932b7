from pathlib import Path

import nbformat
from nbclient import NotebookClient


def test_the_notebook_runs(monkeypatch):
    monkeypatch.setenv("LOFARFA_QUICK", "1")
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks" / "foobi.ipynb", as_version=4)
    NotebookClient(notebook, timeout=120).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert "too many sources" in "".join(output.get("text", "") for output in outputs)
