import os
import sys

import pytest

from lightning_xai.cli.main import main
from tests.cli.own_study import write_study


@pytest.fixture(autouse=True)
def _own_folder_and_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def run(capsys):
    """Run the command in this process, require success, and return what it printed."""

    def call(*args):
        status = main([str(arg) for arg in args])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed.out

    return call


@pytest.fixture
def refused(capsys):
    """Run the command, require status 2 and a short message, and return that message."""

    def call(*args):
        status = main([str(arg) for arg in args])
        message = capsys.readouterr().err
        assert status == 2
        assert "Traceback" not in message
        assert 1 <= len(message.splitlines()) <= 10
        return message

    return call


@pytest.fixture
def stages_in_process(monkeypatch):
    """Save the seconds that a new process takes to import torch."""

    def fit(args, *_):
        assert main(args) == 0

    monkeypatch.setattr("lightning_xai.experiments.stages._fit", fit)


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Fill the working folder with a user's own images, weights, code and configs."""
    write_study()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    sys.modules.pop("users_code", None)
