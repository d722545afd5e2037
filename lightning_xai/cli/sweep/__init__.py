"""The ``sweep`` command: a W&B sweep file, run on this machine with no account."""

from lightning_xai.cli.sweep.command import sweep

__all__ = ["sweep"]
