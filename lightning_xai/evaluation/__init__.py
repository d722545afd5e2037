"""The module that scores explainers, and callbacks that record what a trained method does."""

from lightning_xai.evaluation.curves import CurveLog
from lightning_xai.evaluation.module import Evaluation
from lightning_xai.evaluation.pictures import ClassPictures, DepthPictures, ImportancePictures
from lightning_xai.evaluation.records import ImageRecords

__all__ = [
    "ClassPictures",
    "CurveLog",
    "DepthPictures",
    "Evaluation",
    "ImageRecords",
    "ImportancePictures",
]
