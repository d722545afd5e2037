"""``make test-quick`` runs the files and tests that quick.txt names."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ENTRIES = (ROOT / "tests/quick.txt").read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_entry_exists(entry):
    path, _, name = entry.partition("::")
    assert path
    assert (ROOT / path).exists()
    if name:
        body = ast.parse((ROOT / path).read_text(encoding="utf-8")).body
        assert name in [node.name for node in body if isinstance(node, ast.FunctionDef)]


def test_each_folder_of_tests_has_an_entry():
    folders = {path.relative_to(ROOT).parts[1] for path in ROOT.glob("tests/*/**/test_*.py")}
    assert folders <= {Path(entry).parts[1] for entry in ENTRIES}
