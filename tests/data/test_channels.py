"""Images of one or several channels, from their files to a batch."""

from dataclasses import dataclass

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import lightning_xai as lx
from lightning_xai import Classifier, InputError
from lightning_xai.core import DataError
from lightning_xai.data import Folder, Grid, Synthetic, as_datamodule, preprocess, read_image
from lightning_xai.data.transforms import EvaluationTransform, TrainingTransform
from lightning_xai.viz import as_picture

SIDE = 16


def noise(seed, bands, top=255, dtype=np.uint8, shape=(SIDE, SIDE)):
    return np.random.default_rng(seed).uniform(0, top, (*shape, bands)).astype(dtype)


def model_of(channels, classes="ab", side=SIDE, **options):
    layer = torch.nn.Linear(channels * side**2, len(classes))
    network = torch.nn.Sequential(torch.nn.Flatten(), layer).eval()
    return Classifier(network, [0] * channels, [1] * channels, (side, side), classes, **options)


@dataclass(kw_only=True)
class Band(lx.Explainer):
    """Its map is one channel of what the model sees."""

    channel: int = 0

    def attribute(self, model, images, targets):
        return images[:, [self.channel]]


def seen_by_explain(model, images, **options):
    """Return (B, C, H, W): what ``explain`` gives the model."""
    bands = {f"band{channel}": Band(channel=channel) for channel in range(model.channels)}
    maps = lx.explain(model, images, bands, progress=False, **options)
    return torch.cat([maps[name].values for name in bands], dim=1)


def planes(pixels):
    return torch.from_numpy(np.ascontiguousarray(pixels)).permute(2, 0, 1)


def write_bands(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, values, photometric="minisblack", planarconfig="contig", **options)


def write_folder(root, bands, classes="ab", count=12, **options):
    files = {
        f"{classes[at % len(classes)]}/{at}.tif": noise(at, bands, **options) for at in range(count)
    }
    for name, values in files.items():
        write_bands(root / name, values)
    return files


def test_colour_becomes_pillows_luminance_and_grey_is_repeated(tmp_path):
    for at in range(4):
        (tmp_path / "ab"[at % 2]).mkdir(exist_ok=True)
        pixels = noise(at, 3)
        Image.fromarray(pixels if at < 2 else pixels[..., 0]).save(
            tmp_path / f"{'ab'[at % 2]}/{at}.png"
        )
    for channels, mode in (1, "L"), (3, "RGB"):
        model = model_of(channels)
        batch = as_datamodule(tmp_path, model).dataset("test").batch(range(4))
        files = [tmp_path / name for name in batch.ids]
        pictures = [Image.fromarray(np.array(Image.open(file))) for file in files]
        right = (
            torch.stack([planes(np.atleast_3d(np.array(p.convert(mode)))) for p in pictures]) / 255
        )
        assert torch.equal(batch.images, right)
        for images in files, pictures, list(map(np.array, pictures)):
            assert torch.equal(preprocess(model, images), right)
            assert torch.equal(seen_by_explain(model, images), right)
        items = as_datamodule([(picture, 0) for picture in pictures], model)
        assert torch.equal(items.dataset("test").batch(range(4)).images, right)
    assert Folder(root=tmp_path).channels == 3


def test_the_luminance_of_deep_colours_is_not_rounded():
    values = noise(0, 3, 4096, np.uint16)
    right = values @ [0.299, 0.587, 0.114] / 4095
    assert preprocess(model_of(1), values)[0, 0].numpy() == pytest.approx(right, abs=2e-7)


@pytest.mark.parametrize("bands", [2, 4, 5, 13])
@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 4095), ("f4", 1)])
def test_every_band_reaches_the_batch(tmp_path, bands, dtype, white):
    files = write_folder(tmp_path, bands, top=white, dtype=dtype)
    data = Folder(root=tmp_path, image_size=SIDE, test_fraction=0.4)
    assert data.channels == bands
    batch = data.preview(4, "test")
    values = np.stack([files[name] for name in batch.ids])
    right = torch.from_numpy(values.astype("f4") / white).permute(0, 3, 1, 2)
    assert torch.equal(batch.images, right)
    if dtype != "f4":
        model = model_of(bands)
        for images in [tmp_path / name for name in batch.ids], values, right:
            assert torch.equal(preprocess(model, images), right)
            assert torch.equal(seen_by_explain(model, images), right)


@pytest.mark.parametrize(
    ("bands", "first", "options"),
    [
        (5, True, {"photometric": "minisblack", "planarconfig": "separate"}),
        (5, True, {}),
        (5, False, {}),
        (2, True, {"imagej": True, "metadata": {"axes": "CYX"}}),
        (6, True, {"ome": True, "metadata": {"axes": "CYX"}}),
        (8, False, {"photometric": "minisblack", "planarconfig": "contig", "compression": "zlib"}),
        (5, False, {"photometric": "rgb", "planarconfig": "contig"}),
        (4, False, {"photometric": "rgb"}),
        (4, False, {"photometric": "rgb", "extrasamples": [0]}),
        (3, False, {"photometric": "rgb", "byteorder": ">"}),
        (3, True, {"photometric": "rgb", "planarconfig": "separate"}),
        (3, False, {"photometric": "minisblack", "planarconfig": "contig"}),
    ],
)
@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 4095), ("f4", 1)])
def test_every_layout_of_a_tiff(tmp_path, bands, first, options, dtype, white, caplog):
    values = noise(0, bands, white, dtype, (12, 20))
    tifffile.imwrite(tmp_path / "a.tif", values.transpose(2, 0, 1) if first else values, **options)
    found = read_image(tmp_path / "a.tif", channels=bands, dtype="float32")
    np.testing.assert_array_equal(found, values.astype("f4") / white, strict=True)
    assert not caplog.records


def test_a_fourth_band_is_alpha_unless_four_channels_are_wanted(tmp_path):
    values = noise(0, 4)
    values[0, :2, 3] = 0, 255
    Image.fromarray(values).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png")[0, :2].tolist() == [[255] * 3, values[0, 1, :3].tolist()]
    for image in tmp_path / "a.png", Image.fromarray(values):
        assert torch.equal(preprocess(model_of(4), image)[0], planes(values) / 255)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_bands_turn_as_pillow_turns_a_picture(tmp_path, orientation):
    values, tag = noise(0, 5, shape=(6, 9)), [(274, "H", 1, orientation)]
    write_bands(tmp_path / "bands.tif", values, extratags=tag)
    tifffile.imwrite(tmp_path / "rgb.tif", values[..., :3], photometric="rgb", extratags=tag)
    assert np.array_equal(
        read_image(tmp_path / "bands.tif")[..., :3], read_image(tmp_path / "rgb.tif")
    )


def test_numpy_files_are_read_where_they_are_named_and_never_found(tmp_path):
    rows = ["path,label"]
    for at in range(6):
        np.save(tmp_path / f"{at}.npy", noise(at, 5, 1, "f4").transpose(2, 0, 1))
        rows.append(f"{at}.npy,{'ab'[at % 2]}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    model, right = model_of(5), planes(noise(0, 5, 1, "f4"))
    assert torch.equal(as_datamodule(tmp_path, model).dataset("test").batch([0]).images[0], right)
    assert torch.equal(preprocess(model, tmp_path / "0.npy")[0], right)
    with pytest.raises(InputError, match="no images"):
        preprocess(model, tmp_path)
    np.save(tmp_path / "objects.npy", np.full((4, 4), None))
    with pytest.raises(DataError, match=r"Cannot read .*objects\.npy"):
        read_image(tmp_path / "objects.npy")


def test_a_count_that_does_not_fit_is_refused_before_any_work(tmp_path):
    write_folder(tmp_path, 5)
    with pytest.raises(DataError, match=r"0\.tif has 5 channels, and 3 are needed"):
        as_datamodule(tmp_path, model_of(3)).setup("test")
    with pytest.raises(InputError, match="channels is 5, and the model takes 1 channel"):
        Folder(root=tmp_path, channels=5).framed_for(model_of(1))
    with pytest.raises(DataError, match="image-0 has 3 channels, and 5 are needed"):
        lx.explain(model_of(5), noise(0, 3))
    with pytest.raises(InputError, match="channels is 0"):
        Folder(root=tmp_path, channels=0)
    Image.fromarray(noise(0, 3)).save(tmp_path / "a" / "photo.png")
    with pytest.raises(DataError, match=r"photo\.png has 3 channels, and 5 are needed"):
        Folder(root=tmp_path).setup()


def test_a_volume_and_a_cut_file_are_named(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, noise(0, 7).transpose(2, 0, 1), imagej=True, metadata={"axes": "ZYX"})
    with pytest.raises(DataError, match=r"a\.tif is a volume.*each slice"):
        read_image(path)
    write_bands(path, noise(0, 7))
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(DataError, match=r"a\.tif: it is a damaged TIFF"):
        read_image(path)


def test_images_that_differ_in_one_band_are_no_copies(tmp_path):
    smooth = np.dstack(
        [np.array(Image.fromarray(b).resize((64, 64), 3)) for b in noise(0, 6, shape=(4, 4)).T]
    )
    marked = smooth.copy()
    marked[20:30, 20:30, 5] ^= 128
    write_bands(tmp_path / "a/first.tif", smooth)
    write_bands(tmp_path / "a/packed.tif", smooth, compression="zlib")
    write_bands(tmp_path / "b/marked.tif", marked)
    first, packed, other = Folder(root=tmp_path).catalogue().groups
    assert first == packed != other


@pytest.mark.parametrize("bands", [1, 2, 7])
@pytest.mark.parametrize(
    "transform",
    [
        TrainingTransform(8, 0.3, True, 0.4),
        TrainingTransform(40, 1, True, 0),
        EvaluationTransform(8, "crop", 0.9),
        EvaluationTransform(8, "squash", 1, "bicubic"),
    ],
)
@pytest.mark.parametrize(("dtype", "white", "error"), [("u1", 255, 2), ("f4", 1, 1e-5)])
def test_each_band_is_transformed_as_a_grey_picture_is(bands, transform, dtype, white, error):
    values = noise(0, bands, white, dtype, (23, 31))
    for seed in range(4):
        found, _ = transform(values, None, seed)
        alone = [
            transform(band[..., None].repeat(3, 2), None, seed)[0]
            for band in values.transpose(2, 0, 1)
        ]
        assert found.dtype == values.dtype
        np.testing.assert_allclose(
            found, np.dstack([one[..., 0] for one in alone]).astype(float), atol=error
        )


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_a_published_view_of_floats_is_that_of_bytes_without_their_rounding(mode):
    pixels = noise(0, 3, shape=(23, 37)) // 2 + 64
    view = {
        "image_size": (8, 8),
        "crop_fraction": 0.8,
        "crop_mode": mode,
        "interpolation": "bicubic",
    }
    model = Classifier(torch.nn.Flatten(), (0.2, 0.4, 0.6), (1, 1, 1), **view)
    rounded, exact = preprocess(model, pixels), preprocess(model, pixels * np.uint16(257))
    assert 0 < (rounded - exact).abs().max() < 1.2 / 255


def test_grids_and_built_in_data_take_the_models_channels(tmp_path):
    files = write_folder(tmp_path / "test", 5, "abcd", 4, top=4096, dtype="u2")
    grids = Grid(Folder(root=tmp_path, image_size=SIDE))
    batch = grids.preview(1, "test")
    first = files[batch.ids[0].split("+")[0].removeprefix("test/")]
    assert grids.channels == 5
    assert torch.equal(batch.images[0, :, :SIDE, :SIDE], planes(first.astype("f4") / 4095))
    data = Synthetic(test_size=8, image_size=SIDE)
    grey = Grid(data).framed_for(model_of(1)).preview(1, "test").images[0]
    right = np.array(as_picture(Grid(data).preview(1, "test").images[0]).convert("L"))
    assert torch.equal(grey[0], torch.from_numpy(right) / 255)


@pytest.mark.parametrize("channels", [1, 2, 5])
def test_any_other_count_than_three_is_drawn_as_its_mean(channels):
    image = planes(noise(0, channels)) / 255
    drawn = np.array(as_picture(image))
    assert np.abs(drawn - image.mean(0).numpy()[..., None] * 255).max() < 0.501
