"""The ``evaluate`` command: from one config to a table of explainers by metrics."""

from lightning_xai.cli.evaluate.job import evaluate

__all__ = ["evaluate"]
