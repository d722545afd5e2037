"""The tutorial, in a real kernel, with fewer images than it asks for."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.docs.examples import ROOT

TUTORIAL = ROOT / "docs/tutorial.ipynb"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tutorial")


@pytest.fixture(scope="module")
def shown(folder):
    """What each cell displays, by the cell's last line."""
    notebook = nbformat.read(TUTORIAL, as_version=4)
    (parameters,) = (
        cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())
    )
    parameters.source += "\ntraining_images = scored_images = 8"
    notebook.cells.append(nbformat.v4.new_code_cell("explanations.plot()"))
    NotebookClient(notebook, timeout=600).execute(cwd=str(folder))
    return {
        cell.source.splitlines()[-1]: [one.data for one in cell.get("outputs", ()) if "data" in one]
        for cell in notebook.cells
    }


@pytest.mark.parametrize("line", ["explanations", "explanations.plot()"])
def test_explanations_show_themselves_as_one_picture(shown, line):
    (picture,) = shown[line]
    assert picture["image/png"].startswith("iVBORw0KGgo")


def test_results_show_themselves_as_a_table(shown):
    table = shown["results"][-1]["text/html"]
    assert "<table" in table
    for name in ("gradcam", "var:ig,steps=16", "random", "centre"):
        assert name in table


@pytest.mark.usefixtures("shown")
def test_the_report_is_where_the_text_says(folder):
    assert "var:ig,steps=16" in (folder / "tutorial-report/report.html").read_text("utf-8")


def test_it_is_stored_without_outputs():
    cells = nbformat.read(TUTORIAL, as_version=4).cells
    assert [cell.source for cell in cells if cell.get("outputs")] == []
