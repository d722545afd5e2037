"""The images' install script, with a stand-in for pip."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCKER = Path(__file__).parents[1] / "docker"


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_each_image_passes_its_torch_index_on(target):
    stage = (DOCKER / "Dockerfile").read_text().split(f" AS {target}\n")[1].split("FROM ")[0]
    assert re.search(r'ARG TORCH_INDEX.*install\.sh \S+ "\$TORCH_INDEX"', stage, re.DOTALL)


@pytest.mark.skipif(sys.platform == "win32", reason="needs sh")
def test_the_torch_from_the_index_is_kept(tmp_path):
    pip = f'echo "$*" >> "{tmp_path}/calls"; printf "numpy==2.0\\ntorch==2.9.0+cu126\\n"'
    (tmp_path / "bin").mkdir()
    for name, script in {"python": "", "lightning_xai": "", "pip": pip}.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    subprocess.run(["sh", DOCKER / "install.sh", tmp_path, "INDEX"], env=variables, check=True)
    first, *_, last = (tmp_path / "calls").read_text().splitlines()
    assert first == "install --index-url INDEX torch torchvision"
    assert f"--constraint {tmp_path}/torch.txt" in last
    assert (tmp_path / "torch.txt").read_text() == "torch==2.9.0+cu126\n"
