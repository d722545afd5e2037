import os
import sys

import pytest

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1")
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", LIGHTNING_XAI_CACHE="off")

import torch
from hypothesis import settings

# Tests run side by side, and their models are too small to gain from threads.
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _forget_wandb():
    """W&B keeps its service, and the mode that it first saw, until it is torn down."""
    yield
    if teardown := getattr(sys.modules.get("wandb"), "teardown", None):
        teardown()
