"""A fresh copy of what release 0.1.0 wrote. writer.py made the archive."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.cli.conftest import _own_folder_and_environment, refused, run  # noqa: F401


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(Path(__file__).with_name("0.1.0.tar.xz")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder


@pytest.fixture
def expected(unpacked):
    return json.loads((unpacked / "expected.json").read_text())


@pytest.fixture(autouse=True)
def _copied(unpacked, expected, tmp_path):
    """Evaluations get today's paths. Training runs keep theirs, as if the folder had moved."""
    shutil.copytree(unpacked, tmp_path, dirs_exist_ok=True)
    for start in tmp_path.rglob("start.json"):
        start.touch()  # The copied images count as changed just now.
    for protocol in tmp_path.rglob("protocol.json"):
        config = protocol.with_name("config.yaml")
        config.write_text(config.read_text().replace(expected["folder"], tmp_path.as_posix()))
