"""Tensors in, pictures out."""

from lightning_xai.viz.charts import threshold_figure
from lightning_xai.viz.overlays import as_picture, map_defect, overlay
from lightning_xai.viz.sheets import contact_sheet, depth_sheet, importance_sheet

__all__ = [
    "as_picture",
    "contact_sheet",
    "depth_sheet",
    "importance_sheet",
    "map_defect",
    "overlay",
    "threshold_figure",
]
