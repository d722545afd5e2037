import argparse
import zipfile
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
import safetensors.torch
import torch
from lightning.fabric.utilities.data import AttributeDict

from lightning_xai.core.errors import CheckpointError
from lightning_xai.models.loading.weights import read_tensor_file

WRITERS = {
    "torch": torch.save,
    "legacy": lambda content, path: torch.save(content, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
}


@pytest.mark.parametrize("name", ["weights.pt", "weights.safetensors"])
@pytest.mark.parametrize("writer", WRITERS)
def test_the_format_is_read_from_the_file_not_its_name(tmp_path, writer, name):
    weight = torch.rand(3, 4)
    WRITERS[writer]({"weight": weight}, tmp_path / name)
    assert torch.equal(read_tensor_file(tmp_path / name)["weight"], weight)


@pytest.mark.parametrize("share", [0.1, 0.5, 0.99])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_truncated_file_is_refused(tmp_path, writer, share):
    path = tmp_path / "weights"
    WRITERS[writer]({"weight": torch.rand(30, 40)}, path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(CheckpointError, match="truncated"):
        read_tensor_file(path)


def test_harmless_extras_load_without_widening_what_torch_allows(tmp_path):
    allowed = set(torch.serialization.get_safe_globals())
    extras = AttributeDict(
        arguments=argparse.Namespace(root=Path("data"), other=PureWindowsPath("C:/data")),
        score=np.float32(0.5),
        table=np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3)),
    )
    torch.save(extras, tmp_path / "last.ckpt")
    assert read_tensor_file(tmp_path / "last.ckpt") == {
        "arguments": argparse.Namespace(
            root=PurePosixPath("data"), other=PureWindowsPath("C:/data")
        ),
        "score": 0.5,
        "table": [[0, 1, 2], [3, 4, 5]],
    }
    assert set(torch.serialization.get_safe_globals()) == allowed


@pytest.mark.parametrize("writer", ["torch", "legacy"])
def test_code_in_a_file_never_runs(tmp_path, writer):
    marker = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return open, (str(marker), "w")

    WRITERS[writer]({"state_dict": Payload()}, tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match="could run code"):
        read_tensor_file(tmp_path / "model.pt")
    assert not marker.exists()


def test_a_pickled_module_is_named_with_the_remedy(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match=r"Linear.*state_dict"):
        read_tensor_file(tmp_path / "model.pt")


@pytest.mark.filterwarnings("ignore:.*torch.jit")  # Deprecated, but such files are still about.
def test_torchscript_is_refused(tmp_path):
    torch.jit.script(torch.nn.Linear(2, 2)).save(tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match="TorchScript"):
        read_tensor_file(tmp_path / "model.pt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html>", "not a checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_other_contents_are_named(tmp_path, content, message):
    (tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        read_tensor_file(tmp_path / "model.pt")


def test_other_paths_are_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        archive.writestr("photos/cat.txt", "cat")
    for path, message in {
        tmp_path / "photos.zip": "zip archive",
        tmp_path / "absent.pt": "does not exist",
        tmp_path: "not a file",
        (tmp_path / "photos.zip").as_uri(): "is a URL",
    }.items():
        with pytest.raises(CheckpointError, match=message):
            read_tensor_file(path)
