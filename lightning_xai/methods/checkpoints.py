"""Reading and writing checkpoint files."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import CheckpointIO

from lightning_xai.core import CheckpointError
from lightning_xai.core.configs import expands_beyond
from lightning_xai.core.files import atomic_write
from lightning_xai.methods.exports import CONFIG, SPLITS, find_export, incomplete, read_export
from lightning_xai.models.loading.hub import hub_id
from lightning_xai.models.loading.weights import HEADER, has_header, read_tensor_file
from lightning_xai.results import Run

FORMAT_VERSION = 1
# More than a config may hold, because the settings include every class name.
_MAX_HEADER_VALUES = 1_000_000


def checkpoint_file(source: str | Path) -> Path:
    """Return the file itself, a finished run's best checkpoint, or the folder of an export."""
    if (export := find_export(source)) is not None:
        return export
    if hub_id(source):
        raise CheckpointError(
            f"{source} is no local path, and no lightning_xai export on Hugging Face. Check the "
            "path, or the id and the connection."
        )
    path = Path(source).expanduser()
    if not path.is_dir():
        return path
    run = Run(path)
    if (path / SPLITS).is_file():
        raise incomplete(source, CONFIG)
    if not run.best.is_file():
        raise CheckpointError(
            f"{path} holds no checkpoints/best.ckpt. Give the folder of a run of "
            "'lightning_xai fit', an export, or a checkpoint file."
        )
    run.read_summary()
    return run.best


def checked(contents: Any, path: str | Path) -> dict[str, Any]:
    """Return a file's contents, if they are a checkpoint that this release can read."""
    header = contents[HEADER] if has_header(contents) else None
    fields = {"format_version": int, "method": str, "settings": dict}
    if not (
        isinstance(header, dict)
        and all(isinstance(header.get(name), kind) for name, kind in fields.items())
        and isinstance(contents.get("state_dict"), dict)
    ):
        raise CheckpointError(
            f"{path} is not a lightning_xai checkpoint. Give one that 'lightning_xai fit' wrote, "
            "or its run folder."
        )
    if expands_beyond(header, _MAX_HEADER_VALUES):
        raise CheckpointError(
            f"The settings in {path} expand to more than {_MAX_HEADER_VALUES:,} values. It is "
            "damaged or was edited: copy it again."
        )
    if header["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format {header['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade lightning_xai."
        )
    return contents


def read_checkpoint(source: str | Path) -> dict[str, Any]:
    """Return the checkpoint in a file, run folder or export, on the CPU. No code in it is run."""
    path = checkpoint_file(source)
    return checked(read_export(path) if path.is_dir() else read_tensor_file(path), path)


class AtomicCheckpointIO(CheckpointIO):
    """A Trainer plugin with which a failed save leaves the previous checkpoint whole."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        """Write beside the target, then replace it."""
        with atomic_write(Path(path)) as stream:
            try:
                torch.save(checkpoint, stream)
            except RuntimeError as error:
                # torch hides the error of a full disk behind one about its archive.
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Read tensors and plain values only, whatever ``weights_only`` says."""
        return read_checkpoint(path)

    def remove_checkpoint(self, path: str | Path) -> None:
        """Delete the file."""
        Path(path).unlink(missing_ok=True)
