"""The types that every other layer shares."""

from lightning_xai.core.attribution import Attribution
from lightning_xai.core.batch import Batch
from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import (
    CheckpointError,
    DataError,
    InputError,
    UnsupportedModelError,
    near_names,
    require_positive,
)
from lightning_xai.core.explainer import Explainer, Targets
from lightning_xai.core.runner import ModelRunner
from lightning_xai.core.seeding import derive_seed, image_generators
from lightning_xai.core.tasks import Task

__all__ = [
    "Attribution",
    "Batch",
    "CheckpointError",
    "Classifier",
    "DataError",
    "Explainer",
    "InputError",
    "ModelRunner",
    "Targets",
    "Task",
    "UnsupportedModelError",
    "derive_seed",
    "image_generators",
    "near_names",
    "require_positive",
]
