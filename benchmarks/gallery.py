"""The size and the speed of a large gallery: ``python -m benchmarks.gallery PHOTOS``.

Each photo gets a random coarse map. It needs playwright, and Chromium on PATH.
"""

import argparse
import itertools
import resource
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

from lightning_xai.data.image_files import find_images
from lightning_xai.explanations.output import PAGE, Output
from lightning_xai.results.gallery import Card, Layer

# Milliseconds from a change of filter until its cards are laid out.
_FILTER = """at => {
    const start = performance.now(), menu = document.querySelector("[name=predicted]");
    menu.selectedIndex = at % menu.length;
    menu.dispatchEvent(new Event("input", {bubbles: true}));
    document.body.offsetHeight;
    return performance.now() - start;
}"""


def write(folder: Path, photos: list[Path], count: int, pixel_maps: bool) -> None:
    """Write a page as ``explain`` does."""
    random, output = np.random.default_rng(0), Output(folder, {}, [], {})
    with output.writing([], [], False, list):
        line = dict.fromkeys(("target", "class", "caveat"))
        output.add_picture("first.png", Image.new("RGB", (1, 1)), line)
        for at, photo in zip(range(count), itertools.cycle(photos)):
            name, confidence = f"class {at % 37}", random.random()
            layers = [Layer("coarse", name, random.random((7, 7)))]
            if pixel_maps:
                layers.append(Layer("fine", name, random.laplace(size=(224, 224)) ** 3, True))
            picture, rows = Image.open(photo).convert("RGB"), [(name, f"{confidence:.1%}")] * 3
            card = Card(str(photo), picture, layers, rows=rows, confidence=confidence)
            card.predicted = [name]
            output.add_card(card)


def main() -> None:
    """Print the figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--pixel_maps", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        folder, photos = Path(name), find_images(options.photos)
        start, memory = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        write(folder, photos, options.images, options.pixel_maps)
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1e3
        print(f"Writing: {time.process_time() - start:.1f} CPU seconds, {grown:.0f} MB more memory")
        beside = sum(path.stat().st_size for path in folder.glob("*/*"))
        print(f"Page: {(folder / PAGE).stat().st_size / 1e6:.1f} MB; beside: {beside / 1e6:.1f} MB")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        loads = []
        for _ in range(3):
            page.goto((folder / PAGE).as_uri())
            loads.append(page.evaluate("performance.getEntriesByType('navigation')[0].duration"))
        filters = [page.evaluate(_FILTER, at) for at in range(1, 10)]
        print(
            f"Load: {statistics.median(loads):.0f} ms; filter: {statistics.median(filters):.0f} ms"
        )


if __name__ == "__main__":
    main()
