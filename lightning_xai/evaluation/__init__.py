"""Callbacks that record what a method does: pictures, curves and per-image results."""

from lightning_xai.evaluation.curves import CurveLog
from lightning_xai.evaluation.pictures import ImportancePictures
from lightning_xai.evaluation.records import ImageRecords

__all__ = ["CurveLog", "ImageRecords", "ImportancePictures"]
