"""``lightning_xai explain``: image files in, heatmaps and a page out."""

from lightning_xai.cli.explain.command import explain

__all__ = ["explain"]
