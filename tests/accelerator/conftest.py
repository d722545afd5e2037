import warnings
from functools import partial

import pytest

from benchmarks.gpu_check import Worker
from tests.accelerator import pretend


def _call(function, *args):
    warnings.simplefilter("ignore")
    return function(pretend.install(), *args)


@pytest.fixture(scope="session")
def on_accelerator():
    """Return a call of ``function(device, *args)`` in a process that has the pretend device."""
    if not pretend.SUPPORTED:
        pytest.skip("this version of torch cannot register a device from Python")
    with Worker() as worker:
        yield partial(worker, _call)
