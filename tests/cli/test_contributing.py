import re
import shlex
from pathlib import Path

import pytest
from PIL import Image

from tests.cli.shorthand import summary

PAGE = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text()


@pytest.mark.usefixtures("stages_in_process")
def test_the_examples_work_together_from_outside_the_package(run, monkeypatch, tmp_path):
    code = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[0]
    # A name of its own, since other tests import a module called mine.
    Path("contributed.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    for split, count in (("train", 10), ("test", 2)):
        for name, colour in (("healthy", "green"), ("diseased", "brown")):
            (folder := Path("data/leaves", split, name)).mkdir(parents=True)
            for number in range(count):
                Image.new("RGB", (32, 32), colour).save(folder / f"{number}.png")
    line = re.findall(r"PYTHONPATH=\. lightning_xai (.*?)```", PAGE, re.DOTALL)[0]
    args = shlex.split(line.replace("\\\n", "").replace("mine.", "contributed."))
    run(*args, "--data.image_size=32", "--earlier_stage.trainer.max_epochs=1", "--run_dir=a")
    assert 1 / 32**2 < summary("a")["metrics"]["test/SquaredGradient/PeakShare"] < 1
