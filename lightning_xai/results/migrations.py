"""Reading what version 0.1 stored. No other module knows how that differs from today's files."""

from pathlib import Path
from typing import Any

from lightning_xai.core.configs import read_config
from lightning_xai.results.run import Run


def view_of_checkpoint(source: str | Path) -> dict[str, Any]:
    """Return how a checkpoint's run framed its test images, which only that run's config says."""
    path = Path(source).expanduser()
    run = Run(path if path.is_dir() else path.parent.parent)
    if not (run.config.is_file() and (path.is_dir() or path.parent == run.checkpoints)):
        return {}
    match read_config(run.config):
        case {"data": {"init_args": {"resize": resize}}}:
            return {"resize": resize}
    return {}
