"""The module that scores explainers, and callbacks that record what a trained method does."""

from typing import TYPE_CHECKING

from lightning_xai.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_xai.evaluation.curves import CurveLog
    from lightning_xai.evaluation.module import Evaluation
    from lightning_xai.evaluation.pictures import ClassPictures, DepthPictures, ImportancePictures
    from lightning_xai.evaluation.records import ImageRecords
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "ClassPictures",
    "CurveLog",
    "DepthPictures",
    "Evaluation",
    "ImageRecords",
    "ImportancePictures",
]
