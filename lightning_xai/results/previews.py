"""A training run's maps of a few fixed images, as they change. docs/runs.md gives the files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from lightning_xai.core.files import atomic_write
from lightning_xai.viz.overlays import overlay
from lightning_xai.viz.sheets import contact_sheet

PREVIEWS, _IMAGES, _TESTED = "previews", "images.npz", "tested"
_MOMENT = re.compile(r"step_(\d+)_epoch_(\d+)")
#: The size of a stored picture.
TILE = (128, 128)
_MOST_MOMENTS = 4
# Values from 0 to 1 cannot lie much further apart.
_LARGEST_DEVIATION = 0.5


def write_preview_images(
    run: Path, ids: Sequence[str], pictures: Sequence[Image.Image], masks: np.ndarray | None
) -> None:
    """Store the images at the size ``TILE``, and any (B, H, W) masks."""
    arrays = {"ids": np.array(ids), "images": np.array([one.resize(TILE) for one in pictures])}
    arrays |= {} if masks is None else {"masks": masks}
    with atomic_write(run / PREVIEWS / _IMAGES) as stream:
        np.savez_compressed(stream, allow_pickle=False, **arrays)


def write_preview_maps(run: Path, maps: np.ndarray, moment: tuple[int, int] | None) -> None:
    """Store (B, h, w) maps of a step and an epoch, or else of the weights that are tested."""
    name = _TESTED if moment is None else "step_{:06d}_epoch_{:03d}".format(*moment)
    with atomic_write(run / PREVIEWS / f"{name}.npy") as stream:
        np.save(stream, maps.astype(np.float16))


@dataclass(frozen=True)
class Previews:
    """What a run has stored.

    Attributes:
        ids: Of the images.
        pictures: The images.
        masks: (B, H, W), if the data has any.
        moments: The (B, h, w) maps of a few evenly spaced validations, by their captions.
        tested: Those of the best weights, if the run was tested.
    """

    ids: list[str]
    pictures: list[Image.Image]
    masks: np.ndarray | None
    moments: dict[str, np.ndarray]
    tested: np.ndarray | None

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a run's ``previews`` folder."""
        with (folder / _IMAGES).open("rb") as stream, np.load(stream) as stored:
            ids, masks = stored["ids"].tolist(), stored.get("masks")
            pictures = [Image.fromarray(image).resize(TILE) for image in stored["images"]]

        def maps(name: str) -> np.ndarray:
            values = np.load(folder / f"{name}.npy").astype(np.float32)
            if values.ndim != 3 or len(values) != len(pictures):
                raise ValueError(f"{name}.npy has the wrong shape")
            return values

        found = filter(None, (_MOMENT.fullmatch(path.stem) for path in folder.glob("*.npy")))
        every = sorted((int(one[1]), int(one[2]) + 1, one[0]) for one in found)
        places = np.linspace(0, len(every) - 1, min(len(every), _MOST_MOMENTS)).round()
        shown = [every[int(place)] for place in places]
        by_epoch = len({epoch for _, epoch, _ in shown}) == len(shown)
        moments = {
            f"epoch {epoch}" if by_epoch else f"step {step}": maps(name)
            for step, epoch, name in shown
        }
        tested = maps(_TESTED) if (folder / f"{_TESTED}.npy").exists() else None
        return cls(ids, pictures, masks, moments, tested)

    def over_time(self) -> Image.Image:
        """Draw a column for each image, and a row for each moment."""
        best = {} if self.tested is None else {"best weights": self.tested}
        return self._sheet({name: self._row(maps) for name, maps in (self.moments | best).items()})

    def across_seeds(self, others: Sequence["Previews"]) -> Image.Image | None:
        """Draw the mean and the standard deviation of the seeds' maps, if those are shares."""
        if self.tested is None or not others:
            return None
        alike = (one.tested for one in others if one.ids == self.ids and one.tested is not None)
        maps = np.stack([self.tested, *(one for one in alike if one.shape == self.tested.shape)])
        if len(maps) <= len(others) or not _are_shares(maps):
            return None
        deviation = np.minimum(maps.std(0, ddof=1) / _LARGEST_DEVIATION, 1)
        return self._sheet({"mean": self._row(maps.mean(0)), "deviation": self._row(deviation)})

    def _row(self, maps: np.ndarray) -> list[Image.Image]:
        limit = 1 if _are_shares(maps) else None
        return [overlay(*pair, limit=limit) for pair in zip(self.pictures, maps, strict=True)]

    def _sheet(self, rows: dict[str, list[Image.Image]]) -> Image.Image:
        has_masks = self.masks is not None and self.masks.any()
        truth = {"true mask": self._row(np.asarray(self.masks, np.float32))} if has_masks else {}
        return contact_sheet({"image": self.pictures} | rows | truth)


def _are_shares(maps: np.ndarray) -> bool:
    return bool(maps.min() >= 0 and maps.max() <= 1)
