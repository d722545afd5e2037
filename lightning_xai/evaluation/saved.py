"""Maps that were made earlier, as an explainer: finding each image's, and placing them on it.

An explainer sees pixels, and no names. So whoever knows the images calls :func:`matched` once,
before any work, and then :func:`for_batch` for each batch.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core import Attribution, Classifier, DataError, Explainer, InputError
from lightning_xai.core.errors import check_choice, counted
from lightning_xai.core.hardware import to_device
from lightning_xai.data.transforms import Box
from lightning_xai.evaluation.matching import ImageSource, MapFinder, Size, centre_box
from lightning_xai.evaluation.stored_maps import MapFolder, StoredMap, folder_stamp, open_maps
from lightning_xai.explainers import VAR, SmoothGrad
from lightning_xai.explainers.wrapper import RivalWrapper, Wrapper
from lightning_xai.results.run import ImageStore

_WHOLE: Box = (0.0, 0.0, 1.0, 1.0)
# Two crops of one picture are the same if rounding to its pixels could part their edges so far.
_PIXELS = 0.8
_MAX_NAMED = 3


class _Match(NamedTuple):
    """An image's maps by class, and the model's input in their frame, if it is not all of it."""

    maps: dict[int | None, StoredMap]
    window: Box | None = None


@dataclass(kw_only=True)
class Saved(Explainer):
    """Reads each image's map from a folder. It works in ``explain`` and ``evaluate``.

    A metric that runs the explainer again, such as ``randomisation`` or ``seconds``, gives NaN.

    Args:
        folder: The output of ``explain``, the folder of an evaluation, or a folder of
            ``<image name>.npy``, flat or with the images' own subfolders. Such an array is taken to
            be for the class that is explained. ``<image name>.<class index>.npy`` says its class.
            It is (h, w) at any resolution, perhaps with the image's channels, which are summed.
        method: Whose maps, if the folder holds those of several methods.
        frame: What a bare array covers: the model's ``"input"``, after any centre crop, or the
            whole ``"picture"``. It is needed if those differ. The other folders say it themselves.
        skip_other_classes: Whether an image whose map is for another class gets no score, and
            counts among the maps that are not finite. By default it stops the work.
    """

    folder: str | Path = field(kw_only=False)
    method: str | None = None
    frame: Literal["input", "picture"] | None = None
    skip_other_classes: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("frame", self.frame, ("input", "picture", None))
        self._root = Path(self.folder).expanduser().absolute()
        self._stamp: object = None
        self._matches: dict[str, _Match] = {}
        self._batch: Sequence[str] | None = None
        self._as_stored = True
        if self.contents().kind != "arrays" and self.frame is not None:
            raise InputError(
                f"frame would do nothing: {self.folder} says what its maps cover. Leave it out."
            )

    @property
    def caveat(self) -> str | None:
        """That of the method which made them."""
        return self._contents.caveat

    def contents(self) -> MapFolder:
        """Return what the folder holds now. It is read again only if its files have changed."""
        if (stamp := folder_stamp(self._root)) != self._stamp:
            self._contents, self._stamp = open_maps(self._root, self.method), stamp
            self.signed, self.class_specific = self._contents.signed, self._contents.class_specific
        return self._contents

    def check(self, model: Classifier) -> None:
        """Refuse maps that were made for a model whose classes have another order."""
        names = model.class_names or ()
        for index, name in self.contents().class_names.items():
            if name in names and names[index : index + 1] != (name,) and name != str(index):
                raise InputError(
                    f"In {self.folder}, {name!r} is class {index}, and in this model it is class "
                    f"{names.index(name)}. Give the model, and the order of class_names, that the "
                    "maps were made for."
                )

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) maps: as they are stored, or else fitted to the images' size."""
        if self._batch is None or len(self._batch) != len(images):
            raise InputError(
                "Saved maps are found by the names of the images, and a tensor has none. Give them "
                "to explain or evaluate, alone or inside VAR, or read them with read_maps."
            )
        size, rows = (images.shape[2], images.shape[3]), []
        for image, classes in zip(self._batch, targets.tolist(), strict=True):
            maps, window = self._matches[image]
            planes = [self._plane(model, image, maps, target) for target in classes]
            rows.append([one if self._as_stored else _placed(one, window, size) for one in planes])
        values = torch.stack([torch.stack([one.double() for one in row]) for row in rows])
        return to_device(values.to(images.dtype), images.device)

    def _plane(
        self, model: Classifier, image: str, maps: dict[int | None, StoredMap], target: int
    ) -> Tensor:
        if (stored := maps.get(target, maps.get(None))) is not None:
            return _as_plane(stored.read(), model.channels)
        if self.skip_other_classes:
            other = next(iter(maps.values()))
            return torch.full_like(_as_plane(other.read(), model.channels), torch.nan)
        raise InputError(
            f"{self.folder} has the map of {image} for class {', '.join(map(str, maps))}, and "
            f"class {target} ({model.class_name(target)}) is needed. The prediction can change "
            "with the crop. VAR and shared: need the rivals and the least probable class too. Save "
            "the maps of those, or add ,skip_other_classes=true to give such images no score."
        )

    def _matched(
        self,
        sources: Sequence[ImageSource],
        others: Iterable[ImageSource],
        channels: int,
        classes: int,
    ) -> "Saved":
        """Return a copy that knows each image's maps, or name all that keeps them from use."""
        contents, wanted = self.contents(), {source.id for source in sources}
        everyone = [*sources, *(other for other in others if other.id not in wanted)]
        finder, claims = MapFinder(contents), defaultdict(list)
        names = {source.id: finder.names(source) for source in everyone}
        for image, found in names.items():
            for name in found:
                claims[name].append(image)
        problems: dict[str, list[str]] = defaultdict(list)
        matches, shapes = {}, set()
        for source in everyone:
            found, faults = names[source.id], defaultdict(list)
            stored = [(name, one) for name in found for one in contents.images[name]]
            maps = {one.target if found[n] is None else found[n]: one for n, one in stored}
            if not maps and not self._had_no_targets(source):
                faults["no map"].append(source.id)
            elif shared := [name for name in found if len(claims[name]) > 1]:
                rivals = " and ".join(claims[shared[0]][:2])
                faults["an ambiguous map"].append(f"{shared[0]} fits {rivals}")
            elif len(maps) < len(stored):
                faults["an ambiguous map"].append(f"{' and '.join(found)} fit {source.id}")
            lacking = [one for one in source.targets if maps.keys().isdisjoint([None, *one])]
            if maps and lacking and not self.skip_other_classes:
                faults["only a map of another class"].append(
                    f"{source.id} needs class {min(lacking[0])}"
                )
            for one in maps.values():
                if (shape := contents.shapes.get(one)) is None:
                    faults["a map that cannot be read"].append(
                        f"{one.path.name} {contents.faults[one]}"
                    )
                elif (plane := _plane_shape(shape, channels)) is None:
                    faults["a map of the wrong shape"].append(f"{one.path.name} is {shape}")
                elif _has_channels(shape) and classes == channels:
                    faults["a map whose planes could be channels or classes"].append(
                        f"{one.path.name} is {shape}"
                    )
                else:
                    shapes.add(plane)
            window = self._window(source, next(iter(maps.values()))) if maps else None
            if window and (min(window[:2]) < 0 or max(window[2:]) > 1):
                faults["a map of less than the model sees"].append(source.id)
            matches[source.id] = _Match(maps, window)
            for fault, examples in faults.items() if source.id in wanted else ():
                problems[fault].append(examples[0])
        if problems:
            raise InputError(self._refusal(problems, len(sources), channels))
        self._require_frame(sources)
        self._require_same_images(sources)
        ready = copy.copy(self)
        ready._matches = {image: matches[image] for image in wanted}
        # The whole split decides, so that a run which gains images keeps one resolution.
        ready._as_stored = len(shapes) == 1 and not any(one.window for one in matches.values())
        return ready

    def _require_frame(self, sources: Sequence[ImageSource]) -> None:
        """Refuse to guess what a bare array covers, if the model sees only part of a picture."""
        if self._contents.kind != "arrays" or self.frame is not None:
            return
        for source in sources:
            if source.view != ("squash", 1) and source.framing is not None:
                whole = StoredMap(self._root)
                if self._window_in(whole, None, source.framing) is not None:
                    raise InputError(
                        f"The model sees only the centre of {source.id}, and the arrays in "
                        f"{self.folder} do not say what they cover. Add ,frame=input if they were "
                        "made from that crop, or ,frame=picture if from the whole pictures."
                    )

    def _require_same_images(self, sources: Sequence[ImageSource]) -> None:
        """Refuse an evaluation of other images with the same ids, such as another seed's."""
        if self._contents.kind != "evaluation":
            return
        store, tried = ImageStore(self._root / "images"), sources[:_MAX_NAMED]
        with suppress(DataError):
            records = [(one.differs, store.read(one.id, maps=False)) for one in tried]
            if all(differs and differs(self._contents.data, one) for differs, one in records):
                raise InputError(
                    f"{self.folder} scored other pixels or masks under the ids "
                    f"{', '.join(one.id for one in tried)}. Give the data that it was run on, with "
                    "the same options, or make the maps for these images."
                )

    def _had_no_targets(self, source: ImageSource) -> bool:
        """Return whether the evaluation saw this image, and found no object to explain in it."""
        if self._contents.kind != "evaluation":
            return False
        record = ImageStore(self._root / "images").read(source.id, maps=False)
        return bool(record) and not len(record["targets"])

    def _window(self, source: ImageSource, stored: StoredMap) -> Box | None:
        """Return the model's input in the frame of a map, or ``None`` if they are the same."""
        kind, view = self._contents.kind, self._contents.view
        if (kind == "arrays" and self.frame != "picture") or (view and view == source.view):
            return None
        if source.framing is None:
            raise InputError(
                "Each cell of a grid is cropped by itself, so no map of another frame fits it. "
                "Give maps of the grids as the model sees them."
            )
        return self._window_in(stored, view, source.framing)

    @staticmethod
    def _window_in(
        stored: StoredMap, view: tuple[str, float] | None, framing: Callable[[], tuple[Size, Box]]
    ) -> Box | None:
        # An unreadable image is named when its turn comes.
        with suppress(DataError):
            size, seen = framing()
            box = stored.box or (centre_box(size, *view) if view else _WHOLE)
            sides = (size[1], size[0]) * 2
            edges = [
                own if abs(edge - own) * side <= _PIXELS else edge
                for edge, own, side in zip(seen, box, sides, strict=True)
            ]
            left, top, right, bottom = (
                (edge - box[at % 2]) / (box[at % 2 + 2] - box[at % 2])
                for at, edge in enumerate(edges)
            )
            return None if tuple(edges) == tuple(box) else (left, top, right, bottom)
        return None

    def _refusal(self, problems: dict[str, list[str]], total: int, channels: int) -> str:
        by_name = "Save each as <image name>.npy, flat or in the images' own subfolders."
        if self._contents.kind != "arrays":
            example = next(iter(self._contents.images))
            by_name = f"It holds those of other images, such as {example}. Make them for these."
        remedies = {
            "no map": by_name,
            "an ambiguous map": "Keep one map for each, in the images' own subfolders.",
            "only a map of another class": "Save the maps of the classes that are explained, or "
            "add ,skip_other_classes=true to give such images no score.",
            "a map that cannot be read": "Save plain arrays of scores with numpy.save.",
            "a map of the wrong shape": f"Save (h, w), (1, h, w) or ({channels}, h, w).",
            "a map whose planes could be channels or classes": "Save the sum over the channels, "
            "or each class as <image name>.<class index>.npy.",
            "a map of less than the model sees": "It was made for a centre crop. Show the model "
            "the same crop, with resize and crop_fraction, or make maps of the whole pictures.",
        }
        lines = [f"Some of the {counted(total, 'image')} cannot be scored from {self.folder}."]
        for fault, examples in problems.items():
            named = "; ".join(examples[:_MAX_NAMED]) + ("; …" if examples[_MAX_NAMED:] else "")
            verb = "has" if len(examples) == 1 else "have"
            lines.append(f"{len(examples):,} {verb} {fault} ({named}). {remedies[fault]}")
        return "\n".join(lines)


def reads_saved(explainer: Explainer) -> bool:
    """Return whether an explainer's maps come from files, and so cannot be made again."""
    while isinstance(explainer, Wrapper):
        explainer = explainer.explainer
    return isinstance(explainer, Saved)


def matched(
    explainer: Explainer,
    sources: Sequence[ImageSource],
    others: Sequence[ImageSource] = (),
    *,
    channels: int,
    classes: int,
) -> Explainer:
    """Return an explainer whose saved maps, if it reads any, are known to fit these images.

    Args:
        explainer: Any.
        sources: All the images that will be explained.
        others: Further images of the same data, for which a map may have been meant.
        channels: Of the images.
        classes: How many outputs the model has.

    Raises:
        InputError: If maps are missing, ambiguous, unreadable, misshapen, or too few for VAR.
    """

    def match(saved: Saved) -> Saved:
        ready = saved._matched(sources, others, channels, classes)
        single = [image for image, one in ready._matches.items() if len(one.maps) == 1]
        # With the objects as rivals, an image of one object is not explained.
        enough = getattr(explainer, "classes", None) == "given" and len(single) < len(sources)
        if isinstance(explainer, RivalWrapper) and single and not enough:
            raise InputError(
                f"{type(explainer).__name__} needs the maps of several classes, and {saved.folder} "
                f"has only one map for {len(single):,} of {counted(len(sources), 'image')}, such "
                f"as {min(single)}. Save the rivals' maps too: give explain several targets, or "
                "name the files <image name>.<class index>.npy."
            )
        return ready

    return _changed(explainer, match)


def for_batch(explainer: Explainer, ids: Sequence[str]) -> Explainer:
    """Return a :func:`matched` explainer for the one batch of images that have these ids."""

    def bind(saved: Saved) -> Saved:
        bound = copy.copy(saved)
        bound._batch = ids
        return bound

    return _changed(explainer, bind)


def _changed(explainer: Any, change: Callable[[Saved], Saved]) -> Explainer:
    if isinstance(explainer, Saved):
        return change(explainer)
    if not reads_saved(explainer):
        return explainer
    if isinstance(explainer, SmoothGrad):
        raise InputError(
            "SmoothGrad explains noisy copies of an image, and saved maps cannot be made again. "
            "Put it around the method that made them."
        )
    wrapper = explainer.around(_changed(explainer.explainer, change))
    if isinstance(wrapper, VAR):
        wrapper.signed = wrapper.explainer.signed
    return wrapper


def _unbatched(shape: tuple[int, ...]) -> tuple[int, ...]:
    while len(shape) > 2 and shape[0] == 1:
        shape = shape[1:]
    return shape[:2] if shape[2:] == (1,) else shape


def _has_channels(shape: tuple[int, ...]) -> bool:
    return len(_unbatched(shape)) == 3


def _plane_shape(shape: tuple[int, ...], channels: int) -> tuple[int, ...] | None:
    """Return the (h, w) of an array that is one map, with its channels first, last or absent."""
    shape = _unbatched(shape)
    if len(shape) == 3 and channels in (shape[0], shape[2]):
        shape = shape[1:] if shape[0] == channels else shape[:2]
    return shape if len(shape) == 2 and min(shape) > 0 else None


def _as_plane(values: np.ndarray, channels: int) -> Tensor:
    plane = torch.from_numpy(values).reshape(_unbatched(values.shape))
    return plane if plane.ndim == 2 else plane.sum(0 if len(plane) == channels else 2)


def _placed(plane: Tensor, window: Box | None, size: Size) -> Tensor:
    """Return the part of an (h, w) map that lies in a window, at (H, W)."""
    left, top, right, bottom = window or _WHOLE
    whole = round(size[0] / (bottom - top)), round(size[1] / (right - left))
    # Only shrinking needs this step, which averages.
    shrunk = min(whole[0], plane.shape[0]), min(whole[1], plane.shape[1])
    maps = Attribution(plane[None, None].double(), torch.zeros(1, 1)).resized(shrunk).values
    across, down = [right - left, 0, left + right - 1], [0, bottom - top, top + bottom - 1]
    grid = F.affine_grid(maps.new_tensor([[across, down]]), [1, 1, *size], align_corners=False)
    return F.grid_sample(maps, grid, padding_mode="border", align_corners=False)[0, 0]
