import os
from unittest.mock import patch

import pytest

from tests.docs.home import write_home


@pytest.fixture(scope="session")
def _files(tmp_path_factory):
    return write_home(tmp_path_factory.mktemp("home"))


@pytest.fixture
def home(_files, tmp_path, monkeypatch):
    """The reader's files. The working folder is empty, and the environment is restored."""
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ):
        yield _files
