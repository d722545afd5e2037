"""The module that scores explainers, and callbacks that record what a trained method does."""

from typing import TYPE_CHECKING

from lightning_xai.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_xai.evaluation.callbacks import (
        ClassPictures,
        CurveLog,
        DepthPictures,
        ImageRecords,
        ImportancePictures,
    )
    from lightning_xai.evaluation.logger.callback import ExplanationLogger
    from lightning_xai.evaluation.module import Evaluation
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "ClassPictures",
    "CurveLog",
    "DepthPictures",
    "Evaluation",
    "ExplanationLogger",
    "ImageRecords",
    "ImportancePictures",
]
