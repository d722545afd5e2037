"""The size and the speed of a large gallery: ``python -m benchmarks.gallery PHOTOS``.

Each photo gets a random coarse map. It needs playwright, and Chromium on PATH.
"""

import argparse
import itertools
import resource
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

from lightning_xai.data.image_files import find_images
from lightning_xai.explanations.output import PAGE, Output
from lightning_xai.results.gallery import Card, Layer

_FILTER = """at => {
    const menu = document.querySelector("[name=predicted]");
    menu.selectedIndex = at % menu.length;
    menu.dispatchEvent(new Event("input", {bubbles: true}));
    return new Promise(done => requestAnimationFrame(() => setTimeout(done)));
}"""


def write(folder: Path, photos: list[Path], count: int) -> None:
    """Write a page as ``explain`` does."""
    random, output = np.random.default_rng(0), Output(folder, {}, [], {})
    with output.writing([], [], False, list):
        line = dict.fromkeys(("target", "class", "caveat"))
        output.add_picture("first.png", Image.new("RGB", (1, 1)), line)
        for at, photo in zip(range(count), itertools.cycle(photos)):
            name, confidence = f"class {at % 37}", random.random()
            layers = [Layer("coarse", name, random.random((7, 7)))]
            picture, rows = Image.open(photo).convert("RGB"), [(name, f"{confidence:.1%}")] * 3
            card = Card(str(photo), picture, layers, rows=rows, confidence=confidence)
            card.predicted = [name]
            output.add_card(card)


def main() -> None:
    """Print the figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--images", type=int, default=5000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        folder, photos = Path(name), find_images(options.photos)
        start, memory = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        write(folder, photos, options.images)
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1e3
        print(f"Writing: {time.process_time() - start:.1f} CPU seconds, {grown:.0f} MB more memory")
        beside = sum(path.stat().st_size for path in folder.glob("*/*"))
        print(f"Page: {(folder / PAGE).stat().st_size / 1e6:.1f} MB; beside: {beside / 1e6:.1f} MB")
        program = shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        page = browser.new_page()
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def timed(what: str, work: Callable[[], object], times: int = 1) -> None:
            def clocks() -> np.ndarray:
                metrics = session.send("Performance.getMetrics")["metrics"]
                busy = next(one["value"] for one in metrics if one["name"] == "TaskDuration")
                return np.array([time.perf_counter(), busy])

            before = clocks()
            work()
            waited, busy = 1000 * (clocks() - before) / times
            print(f"{what}: {waited:.0f} ms, with {busy:.0f} ms of the page's own CPU time")

        timed("Loading", lambda: page.goto((folder / PAGE).as_uri()))
        timed("A filter", lambda: [page.evaluate(_FILTER, at) for at in range(1, 11)], 10)


if __name__ == "__main__":
    main()
