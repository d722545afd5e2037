"""One photo's Grad-CAM in a new process, from the first import to the files on disk."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
import torch.nn.functional as F

from benchmarks.agreement import maps_agree
from benchmarks.maps import stretched
from benchmarks.setting import MODEL, Setting, require
from benchmarks.table import Row, speed_up
from benchmarks.timing import race

_PYTHON = """
import sys
import lightning_xai as lx

model, photo, out = sys.argv[1:]
lx.explain(model, photo, "gradcam", out=out, overwrite=True, device=DEVICE)
"""
# It is told the layer, checks nothing, and writes no page.
_PEER = """
import sys
import numpy as np
import timm
import torch
from PIL import Image
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.image import scale_cam_image, show_cam_on_image

model, photo, out = sys.argv[1:]
network = timm.create_model(model, pretrained=True).eval().to(DEVICE)
config = network.pretrained_cfg
picture = Image.open(photo).convert("RGB")
resample = Image.Resampling[config["interpolation"].upper()]
pixels = np.float32(picture.resize(config["input_size"][:0:-1], resample)) / 255
inputs = torch.from_numpy((pixels - config["mean"]) / config["std"]).float().permute(2, 0, 1)
with GradCAM(network, [network.layer4]) as explainer:
    maps = explainer(inputs[None], targets=None)
np.save(f"{out}.npy", maps[0])
large = scale_cam_image(maps, picture.size)[0]
Image.fromarray(show_cam_on_image(np.float32(picture) / 255, large, True)).save(f"{out}.png")
"""


def one_photo(setting: Setting) -> Iterator[Row]:
    """The command and ``lx.explain``, beside a script on grad-cam. The weights are on disk."""
    require("pytorch_grad_cam")
    photo, device = setting.photo_files[0], str(setting.device)
    with TemporaryDirectory() as name:
        folder = Path(name)
        model = _stored_model(setting, folder)

        def script(text: str, out: str) -> list[object]:
            return ["-c", text.replace("DEVICE", repr(device)), model, photo, folder / out]

        command = ["-m", "lightning_xai", "explain", photo, "--model", model, "--method", "gradcam"]
        command += ["--out", folder / "command", "--overwrite", "--device", device]
        calls = command, script(_PYTHON, "python"), script(_PEER, "peer")
        *timings, theirs = race([partial(_run, call) for call in calls], setting.rounds(5))
        expected = torch.from_numpy(np.load(folder / "peer.npy"))[None, None]
        rows = {"command": "`lightning_xai explain`", "python": "`lx.explain`"}
        for (out, title), ours in zip(rows.items(), timings, strict=True):
            (raw,) = (torch.from_numpy(np.load(path)) for path in (folder / out).glob("*.npy"))
            found = F.interpolate(raw[None, None], expected.shape[2:], mode="bilinear")
            difference = maps_agree(stretched(found), expected, 1e-3)
            work = f"{title}, one photo from a cold start"
            yield speed_up(work, "a script on grad-cam", ours, theirs, 1, difference)


def _stored_model(setting: Setting, folder: Path) -> str:
    """Return a name by which both timm and we load the model without a download."""
    network = setting.network().cpu()
    if not (setting.tiny or setting.untrained):
        return MODEL
    network.pretrained_cfg["input_size"] = (3, setting.size, setting.size)
    timm.models.save_for_hf(network, str(folder / "model"), safe_serialization=True)
    return f"local-dir:{folder / 'model'}"


def _run(arguments: list[object]) -> None:
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
        # pip compiles what it installs. In a checkout, the warm-up does so.
        "PYTHONDONTWRITEBYTECODE": "",
    }
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, env=environment, check=True, capture_output=True)
