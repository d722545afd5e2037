import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest

from tests.accelerator import pretend


def _call(function, *args):
    warnings.simplefilter("ignore")
    return function(pretend.install(), *args)


@pytest.fixture(scope="session")
def on_accelerator():
    """Return a call of ``function(device, *args)`` in a process that has the pretend device."""
    if not pretend.SUPPORTED:
        pytest.skip("this version of torch cannot register a device from Python")

    def start():
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def call(function, *args):
        nonlocal worker
        try:
            return worker.submit(_call, function, *args).result()
        except BrokenProcessPool:
            worker = start()  # One crash should not fail the tests after it.
            raise

    worker = start()
    yield call
    worker.shutdown()
