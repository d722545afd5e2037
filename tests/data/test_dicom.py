"""DICOM files against the formulas of the standard: PS3.3, C.7.6.3 and C.11."""

import io
import logging
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate

import lightning_xai as lx
from lightning_xai import InputError
from lightning_xai.core import DataError
from lightning_xai.core.history import read_history, stored_history
from lightning_xai.data import Folder, find_images, preprocess, read_image, read_mask
from tests.data.test_channels import SIDE, model_of, seen_by_explain

RAMP = np.linspace(0, 4095, SIDE**2).reshape(SIDE, SIDE).astype(np.uint16)
CT = {"RescaleSlope": 1, "RescaleIntercept": -1024}


def item(**elements):
    dataset = Dataset()
    dataset.update(elements)
    return dataset


def table(first, entries, bits, packed=None):
    dataset = Dataset()
    dataset.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries), first, bits])
    dataset.add_new("LUTData", "OW", entries.astype(packed or "<u2").tobytes())
    return [dataset]


def write(path, values, bits=12, kind="MONOCHROME2", syntax=uid.ExplicitVRLittleEndian, **elements):
    file = item(PatientName="Roe^Jane", PatientID="ID-4711", SOPInstanceUID="1.2.3")
    file.SOPClassUID, file.file_meta = uid.CTImageStorage, FileMetaDataset()
    file.file_meta.TransferSyntaxUID = syntax
    if values is not None:
        file.Rows, file.Columns = values.shape[:2]
        file.SamplesPerPixel, file.PlanarConfiguration = np.atleast_3d(values).shape[2], 0
        file.PhotometricInterpretation, file.PixelData = kind, values.tobytes()
        file.BitsAllocated, file.BitsStored, file.HighBit = 8 * values.itemsize, bits, bits - 1
        file.PixelRepresentation = int(values.dtype.kind == "i")
    file.update(elements)
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


def grey(path, **options):
    return read_image(path, channels=1, dtype=np.float32, **options)[..., 0]


def close(expected):
    return pytest.approx(np.clip(expected, 0, 1), abs=2e-7)


def linear(values, centre, width):
    return (values - (centre - 0.5)) / (width - 1) + 0.5


@pytest.mark.parametrize(
    ("function", "formula"),
    [
        (None, linear),
        ("LINEAR_EXACT", lambda x, centre, width: (x - centre) / width + 0.5),
        ("SIGMOID", lambda x, centre, width: 1 / (1 + np.exp(-4 * (x - centre) / width))),
    ],
)
@pytest.mark.parametrize("kind", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("slope", [0.5, -1])
def test_rescale_then_the_first_window_then_inversion(tmp_path, function, formula, kind, slope):
    stated = {"WindowCenter": [-1100, 0], "WindowWidth": [900, 5], "VOILUTFunction": function}
    shape = {"PresentationLUTShape": "INVERSE" if kind == "MONOCHROME1" else "IDENTITY"}
    path = write(
        tmp_path / "a.dcm", RAMP, 12, kind, **CT | {"RescaleSlope": slope}, **stated, **shape
    )
    right = formula(RAMP * float(slope) - 1024, -1100, 900)
    assert grey(path) == close(1 - right if kind == "MONOCHROME1" else right)


@pytest.mark.parametrize(
    "syntax",
    [uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian, uid.DeflatedExplicitVRLittleEndian],
)
def test_signed_pixels_with_other_data_in_their_unused_bits(tmp_path, syntax):
    values = RAMP.astype(np.int16) - 2048
    stored = ((values & 0xFFF) | 0x5000).astype("<i2" if syntax.is_little_endian else ">i2")
    assert grey(write(tmp_path / "a.dcm", stored, syntax=syntax)) == close(RAMP / 4095)


@pytest.mark.parametrize(("bits", "packed"), [(12, None), (8, None), (8, "u1")])
def test_lookup_tables(tmp_path, bits, packed):
    stored = RAMP.astype(np.int16) - 2048
    modality = (np.linspace(0, 1, 3000) ** 2 * 5000).astype(int)
    voi = (np.linspace(0, 1, 4000) ** 0.5 * (2**bits - 1)).astype(int)
    tables = {
        "ModalityLUTSequence": table(-1500, modality, 16),
        "VOILUTSequence": table(100, voi, bits, packed),
    }
    path = write(tmp_path / "a.dcm", stored, WindowCenter=1, WindowWidth=2, **tables)
    values = modality[(stored + 1500).clip(0, 2999)]
    assert grey(path) == close(voi[(values - 100).clip(0, 3999)] / (2**bits - 1))


def test_an_enhanced_file_of_one_frame(tmp_path):
    shared = item(PixelValueTransformationSequence=[item(**CT)])
    own = item(FrameVOILUTSequence=[item(WindowCenter=40, WindowWidth=400)])
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": [own]}
    path = write(tmp_path / "a.dcm", RAMP, NumberOfFrames=1, **groups)
    assert grey(path) == close(linear(RAMP - 1024.0, 40, 400))


def test_without_a_window_a_dark_file_stays_dark(tmp_path):
    assert grey(write(tmp_path / "a.dcm", RAMP // 20)) == close(RAMP // 20 / 4095)
    assert grey(
        write(tmp_path / "b.dcm", RAMP // 20, 12, "MONOCHROME1", WindowCenter=0, WindowWidth=0)
    ) == close(1 - RAMP // 20 / 4095)
    assert grey(write(tmp_path / "c.dcm", (RAMP // 64).astype("u1"), 8)) == close(RAMP // 64 / 255)
    assert grey(write(tmp_path / "d.dcm", (RAMP // 128).astype("u1"), 6)) == close(RAMP // 128 / 63)
    write(tmp_path / "ct/a.dcm", RAMP, 16, **CT)
    write(tmp_path / "ct/b.dcm", RAMP // 8, 16, RescaleSlope=0.5, RescaleIntercept=-24)
    bright, dark = preprocess(model_of(1), tmp_path / "ct")[:, 0].numpy()
    assert bright == close(RAMP / 4095)
    assert dark == close((RAMP // 8 * 0.5 + 1000) / 4095)


@pytest.mark.parametrize(("bits", "shared"), [(10, 14), (15, 16), (12, 12)])
@pytest.mark.parametrize("rescale", [{}, CT])
def test_one_picture_in_either_polarity_has_the_same_pixels(tmp_path, bits, shared, rescale):
    shades = RAMP // 4
    plain = write(tmp_path / "a.dcm", shades, bits, **rescale)
    turned = write(tmp_path / "b.dcm", 2**bits - 1 - shades, bits, "MONOCHROME1", **rescale)
    for path in (plain, turned):
        assert grey(path, bit_depth=shared) == close(shades / (2**shared - 1))


def test_colours(tmp_path):
    rgb = np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3), np.uint8)
    planar = {"PlanarConfiguration": 1, "PixelData": rgb.transpose(2, 0, 1).tobytes()}
    assert np.array_equal(read_image(write(tmp_path / "a.dcm", rgb, 8, "RGB", **planar)), rgb)
    matrix = np.array([[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]])
    ybr = np.rint(rgb @ matrix.T + [0, 128, 128]).clip(0, 255).astype(np.uint8)
    assert (
        np.abs(read_image(write(tmp_path / "b.dcm", ybr, 8, "YBR_FULL")) - rgb.astype(int)).max()
        <= 1
    )
    deep = write(tmp_path / "c.dcm", rgb * np.uint16(3), 12, "RGB")
    assert read_image(deep, dtype="float32") == close(rgb * 3.0 / 4095)
    palette, elements = np.random.default_rng(1).integers(0, 2**16, (3, 256)), {}
    for colour, entries in zip(("Red", "Green", "Blue"), palette, strict=True):
        elements[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        elements[f"{colour}PaletteColorLookupTableData"] = entries.astype("<u2").tobytes()
    indexed = write(tmp_path / "d.dcm", rgb[..., 0], 8, "PALETTE COLOR", **elements)
    assert read_image(indexed, dtype="float32") == close(palette.T[rgb[..., 0]] / 65535)


def test_lossless_compression(tmp_path):
    stream = io.BytesIO()
    Image.fromarray(RAMP).save(stream, "JPEG2000", no_jp2=True)
    packed = {"syntax": uid.JPEG2000Lossless, "PixelData": encapsulate([stream.getvalue()])}
    assert grey(write(tmp_path / "a.dcm", RAMP, 16, **packed)) == close(RAMP / 4095)


def test_files_without_a_suffix_or_a_preamble(tmp_path):
    files = [write(tmp_path / name, RAMP) for name in ("1.2.840.113", "IM000001")]
    write(tmp_path / "DICOMDIR", None)
    (tmp_path / "README").write_text("notes")
    whole = write(tmp_path / "old.DCM", RAMP, syntax=uid.ImplicitVRLittleEndian).read_bytes()
    (tmp_path / "old.DCM").write_bytes(whole[144 + int.from_bytes(whole[140:144], "little") :])
    assert find_images(tmp_path) == [*files, tmp_path / "old.DCM"]
    for found in preprocess(model_of(1), tmp_path):
        assert found[0].numpy() == close(RAMP / 4095)


def write_folder(root):
    scans = {}
    for at in range(12):
        scans[name := f"{'ab'[at % 2]}/{at}.dcm"] = np.random.default_rng(at).permuted(RAMP)
        write(root / name, scans[name], **CT, WindowCenter=100 * at, WindowWidth=2000)
    return scans


def test_one_window_replaces_the_files_own_and_a_trained_model_keeps_it(tmp_path):
    scans = write_folder(tmp_path)
    options = {"root": tmp_path, "image_size": SIDE, "channels": 1, "test_fraction": 0.4}
    own, given = Folder(**options), Folder(**options, window=(-1000, 1000))
    batch = own.preview(1, "test")
    (name,), model = batch.ids, model_of(1)
    units = scans[name] - 1024.0
    assert batch.images[0, 0].numpy() == close(linear(units, 100 * int(name[2:-4]), 2000))
    assert given.describe()["contents"] != own.describe()["contents"]
    right = given.preview(1, "test").images
    assert right[0, 0].numpy() == close((units + 1000) / 2000)
    for image in tmp_path / name, units, units.astype(np.int16):
        assert torch.equal(preprocess(model, image, window=(-1000, 1000)), right)
    model.history = read_history(stored_history(given.history_after_training()), "run")
    assert torch.equal(seen_by_explain(model, tmp_path / name), right)
    assert torch.equal(own.for_history(model.history).preview(1, "test").images, right)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": (400, 40)}, "a centre and a width"),
        ({"window": "12"}, "value of black"),
        ({"window": 40}, "value of black"),
        ({"window": (0, float("inf"))}, "value of black"),
        ({"window": (0, 9), "bit_depth": 12}, "only one"),
        ({"window": (5000, 6000)}, "most scans have no value in it"),
        ({"bit_depth": 12}, "would do nothing"),
        ({"bit_depth": 33}, "1 to 32"),
    ],
)
def test_a_scale_that_means_nothing_is_refused_everywhere(tmp_path, options, message):
    write_folder(tmp_path)
    for read in (
        lambda: Folder(root=tmp_path, **options).setup(),
        lambda: preprocess(model_of(1), tmp_path, **options),
        lambda: read_image(tmp_path / "a/0.dcm", **options),
    ):
        with pytest.raises(InputError, match=message):
            read()


def test_scans_with_and_without_a_window_are_mixed_with_a_warning(tmp_path, caplog):
    write_folder(tmp_path)
    write(tmp_path / "a/bare.dcm", RAMP)
    Folder(root=tmp_path).describe()
    assert "12 of 13 scans state their own window" in caplog.text


@pytest.mark.parametrize(
    ("values", "elements", "message"),
    [
        (None, {"SOPClassUID": uid.RTStructureSetStorage}, "no image .RT Structure Set"),
        (RAMP, {"NumberOfFrames": 2, "PixelData": RAMP.tobytes() * 2}, "2 frames.*each frame"),
        (
            RAMP,
            {"syntax": uid.JPEGLosslessSV1, "PixelData": encapsulate([b"ab"])},
            "pip install pylibjpeg",
        ),
        (RAMP, {"syntax": uid.MPEG2MPML, "PixelData": encapsulate([b"ab"])}, "without compression"),
    ],
)
def test_a_file_that_is_no_single_image_stops_a_dataset_at_once(
    tmp_path, values, elements, message
):
    write_folder(tmp_path)
    write(tmp_path / "a/odd.dcm", values, **elements)
    with pytest.raises(DataError, match=rf"odd\.dcm is a DICOM .*{message}"):
        Folder(root=tmp_path).setup()


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    write_folder(tmp_path)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    for read in Folder(root=tmp_path).setup, lambda: lx.explain(model_of(1), tmp_path, "ixg"):
        with pytest.raises(InputError, match=r"pip install 'lightning_xai\[dicom\]'"):
            read()


def test_no_output_names_the_patient(tmp_path, caplog, capsys):
    write(tmp_path / "in/good.dcm", RAMP, **CT, WindowCenter=40, WindowWidth=400)
    write(tmp_path / "in/cut.dcm", RAMP, PixelData=b"12")
    # A damaged length puts the text of other elements in the place of a number.
    wrong = write(tmp_path / "in/wrong.dcm", RAMP, WindowCenter="12345678", WindowWidth=9)
    wrong.write_bytes(wrong.read_bytes().replace(b"12345678", b"Roe^Jane"))
    with caplog.at_level(logging.INFO):
        found = lx.explain(
            model_of(1), tmp_path / "in", "ixg", out=tmp_path / "out", progress=False
        )
    assert len(found.skipped) == 2
    texts = [caplog.text, *capsys.readouterr(), *found.skipped]
    outputs = b"".join(
        [*map(str.encode, texts), *(f.read_bytes() for f in (tmp_path / "out").iterdir())]
    )
    assert b'"window": [-160.0, 239.0]' in outputs
    assert b"Roe^" not in outputs
    assert b"ID-4711" not in outputs


def test_a_preamble_that_is_a_tiff_header_does_not_hide_the_window(tmp_path):
    path = write(tmp_path / "a.dcm", RAMP, WindowCenter=40, WindowWidth=400)
    stream = io.BytesIO()
    Image.new("L", (1, 1)).save(stream, "TIFF")
    path.write_bytes(stream.getvalue().ljust(128, b"\0") + path.read_bytes()[128:])
    with Image.open(path) as picture:
        assert picture.size == (1, 1)
    assert grey(path) == close(linear(RAMP, 40, 400))
    with pytest.raises(DataError, match="as an image but not as a mask"):
        read_mask(write(tmp_path / "mask.dcm", RAMP))
