"""COCO's instance annotations, read into one region for each category in an image."""

import json
import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as run_lengths

#: A mask as pycocotools encodes it.
Encoded = Any


class Region(NamedTuple):
    """All the instances of a category in an image, and the share of the image that they cover."""

    label: int
    area: float
    encoded: Encoded


class Annotations(NamedTuple):
    """The categories in the order of their ids, and each file's regions, the largest first."""

    class_names: list[str]
    regions: dict[str, list[Region]]


def read_annotations(path: Path) -> Annotations:
    """Read an instances file. Crowds count as instances."""
    content = json.loads(path.read_bytes())
    categories = _by_key(content["categories"], "id")
    labels = {number: label for label, number in enumerate(sorted(categories, key=int))}
    images = _by_key(content["images"], "id")
    sizes = {number: (int(one["height"]), int(one["width"])) for number, one in images.items()}
    parts: dict[int, dict[int, list[Encoded]]] = {number: defaultdict(list) for number in images}
    for instance in content["annotations"]:
        try:
            number, label = instance["image_id"], labels[instance["category_id"]]
            parts[number][label] += _encode(instance["segmentation"], *sizes[number])
        except (KeyError, TypeError, ValueError) as error:
            cause = f"found no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"annotation {instance.get('id')}: {cause}") from None
    return Annotations(
        [categories[number]["name"] for number in labels],
        {
            name: _merged(parts[image["id"]], math.prod(sizes[image["id"]]))
            for name, image in sorted(_by_key(content["images"], "file_name").items())
        },
    )


def draw_regions(regions: Sequence[Region]) -> np.ndarray:
    """Return (H, W, K) masks of 0 and 1."""
    return _decode([region.encoded for region in regions])


def _by_key(rows: list[dict[str, Any]], key: str) -> dict[Any, dict[str, Any]]:
    found: dict[Any, dict[str, Any]] = {}
    for row in rows:
        if found.setdefault(row[key], row) is not row:
            raise ValueError(f"the {key} {row[key]} is listed twice")
    return found


def _merged(parts: dict[int, list[Encoded]], pixels: int) -> list[Region]:
    merged = {label: run_lengths.merge(encoded) for label, encoded in parts.items() if encoded}
    regions = [Region(at, int(run_lengths.area(one)) / pixels, one) for at, one in merged.items()]
    return sorted(regions, key=lambda region: (-region.area, region.label))


def _encode(segmentation: Any, height: int, width: int) -> list[Encoded]:
    """Check what pycocotools' C code takes on trust, and encode it."""
    if not isinstance(segmentation, dict):
        polygons = [np.array(points, float).reshape(-1, 2) for points in segmentation]
        if not polygons:
            raise ValueError("it has no outline")
        if not all(np.isfinite(points).all() for points in polygons):
            raise ValueError("its outline has a point that is not a number")
        if not all((abs(points) <= (2 * width, 2 * height)).all() for points in polygons):
            raise ValueError(f"its outline lies far outside the image of {width} × {height}")
        # Two points enclose nothing, and would be taken for a box.
        outlines = [points.ravel().tolist() for points in polygons if len(points) > 2]
        return run_lengths.frPyObjects(outlines, height, width) if outlines else []
    size, counts = [int(side) for side in segmentation["size"]], segmentation["counts"]
    if size == [height, width]:
        if isinstance(counts, str):
            encoded: Encoded = run_lengths.encode(_decode([{"size": size, "counts": counts}]))
            if encoded[0]["counts"] == counts.encode():
                return encoded
        elif sum(runs := [int(run) for run in counts]) == height * width and min(runs) >= 0:
            return run_lengths.frPyObjects([{"size": size, "counts": runs}], height, width)
    raise ValueError(f"its run lengths do not fill the image of {width} × {height}")


def _decode(encoded: list[Encoded]) -> np.ndarray:
    with warnings.catch_warnings():
        # pycocotools' array wrapper predates NumPy 2.
        warnings.filterwarnings("ignore", "__array__ implementation", DeprecationWarning)
        return run_lengths.decode(encoded)
