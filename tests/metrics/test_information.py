import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from saliency.metrics import pic

from lightning_xai.core import InputError
from lightning_xai.metrics import AIC, SIC, aic, clipped_information, sic
from lightning_xai.metrics.information import SHARES
from lightning_xai.metrics.revealing import information, interpolated, random_pixels
from tests.metrics.planted import maps, passes_through, spot, weighted


def as_bytes(image):
    return (image * 255).round().byte().permute(1, 2, 0).numpy()


@pytest.mark.parametrize("metric", [AIC, SIC])
@pytest.mark.parametrize(("selection", "tolerance"), [("quantile", 1e-5), ("rank", 0.01)])
def test_curves_equal_the_authors(metric, selection, tolerance, monkeypatch):
    monkeypatch.setattr(np, "trapz", np.trapezoid, raising=False)
    model, images, truth = spot()
    images, values = (images * 255).round() / 255, truth[0] * 0.2 + torch.rand(32, 32)

    @torch.no_grad()
    def score(batch):
        p = model(torch.from_numpy(batch).permute(0, 3, 1, 2) / 255).softmax(1)[:, 0]
        return (p if metric is SIC else p > 0.5).double().numpy()

    expected = pic.compute_pic_metric(
        as_bytes(images[0]), values.numpy(), random_pixels(images, 0)[0], score, SHARES
    )
    found = metric(selection=selection).scores(model, images[:1], maps(values))
    assert 0.1 < expected.auc < 0.98
    assert found.values.item() == pytest.approx(expected.auc, abs=tolerance)
    np.testing.assert_allclose(found.points, expected.curve_x[::10], atol=1e-6)
    if selection == "quantile":
        np.testing.assert_allclose(found.curves[0, 0], expected.curve_y[::10], atol=1e-4)


@given(st.integers(0, 2**31), st.integers(2, 12), st.integers(2, 12), st.floats(0, 1))
def test_interpolation_finds_the_delaunay_surface(seed, height, width, share):
    # On a paraboloid all Delaunay triangulations give one surface, and any other a higher one.
    rows, columns = np.mgrid[:height, :width]
    image = np.stack([rows**2 + columns**2, 9 * rows + 5 * columns, 7 + 0 * rows], -1)
    kept = np.random.default_rng(seed).random((height, width)) < share
    expected = pic.create_blurred_image(image.astype(float), kept)
    found = interpolated(image.astype(np.uint8), kept)
    assert abs(found - expected).max() <= 0.501
    assert (found[..., 1:] == image[..., 1:]).all()


def test_a_sparse_map_reveals_the_whole_image_by_quantile_but_not_by_rank():
    model, images, _ = spot()
    empty = maps(torch.zeros(3, 32, 32))
    scores = SIC(selection="quantile").scores(model, images, empty)
    torch.testing.assert_close(scores.curves[0, 0], scores.points)
    assert (sic(model, images, empty) - 0.5).abs().min() > 0.01


def test_images_are_skipped_for_each_of_the_three_reasons():
    model, images, truth = spot()
    assert sic(model, images, maps(truth)).isfinite().all()
    assert sic(model, images, maps(truth), min_score=0.999).isnan().all()
    assert aic(model, images, maps(truth, target=1)).isnan().all()
    indifferent = weighted(torch.zeros(32, 32), 5.0)
    assert sic(indifferent, images, maps(truth)).isnan().all()
    # Two levels compress better than the ramps that replace them.
    flat = (truth[:1, None] > 0).float().expand(-1, 3, -1, -1)
    flat = flat.maximum((torch.arange(32) >= 20).float())
    assert model(flat).softmax(1)[0, 0] > 0.99
    assert sic(model, flat, maps(truth[:1])).isnan().all()


def test_one_pixel_in_a_hundred_is_always_kept():
    image = torch.rand(1, 3, 50, 40)
    assert random_pixels(image, 0).sum() == 20
    assert (random_pixels(image, 0) != random_pixels(image, 1)).any()


def test_a_single_row_of_pixels_is_refused():
    with pytest.raises(InputError, match="at least 2×2"):
        sic(weighted(torch.ones(1, 8)), torch.rand(1, 3, 1, 8), maps(torch.rand(1, 8)))


def test_the_protocol_of_var_ranks_by_magnitude_and_keeps_the_right_images():
    model, images, truth = spot()
    signed = maps(-truth + 0.1 * torch.rand(3, 32, 32))
    found = aic(model, images, signed, torch.tensor([0, 1, 0]), protocol="var")[:, 0]
    by_magnitude = aic(model, images, signed, negatives="abs")[:, 0]
    assert found[1].isnan()
    assert torch.equal(found[[0, 2]], by_magnitude[[0, 2]])
    assert (by_magnitude > aic(model, images, signed)[:, 0] + 0.2).all()
    with pytest.raises(InputError, match=r"protocol=var needs .* use negatives=abs"):
        aic(model, images, signed, protocol="var")
    with pytest.raises(InputError, match="a row of labels"):
        aic(model, images, signed, torch.eye(3, 2), protocol="var")


def test_accuracy_costs_no_pass_once_the_class_is_on_top():
    model, images, truth = spot()
    image, values = as_bytes(images[0]), truth[0] + 0.01 * torch.rand(32, 32)
    ranks = values.flatten().argsort(descending=True).argsort().view(32, 32).numpy()
    masks = [(ranks < round(share * 1024)) | random_pixels(images, 0)[0] for share in SHARES]
    pictures = torch.from_numpy(np.stack([interpolated(image, mask) for mask in masks]))
    first = model(pictures.permute(0, 3, 1, 2) / 255).argmax(1).tolist().index(0)
    assert 0 < first < 10
    with passes_through(model) as every:
        sic(model, images[:1], maps(values))
    with passes_through(model) as needed:
        aic(model, images[:1], maps(values))
    assert sum(every) - sum(needed) == len(SHARES) - first - 1


def test_points_beyond_the_ends_of_the_axis_are_counted():
    model, images, truth = spot()
    # Stripes compress well, and much worse with holes in them.
    striped = images[:1].where(torch.arange(32) < 16, torch.arange(32) % 2 * 0.2)
    values, always = torch.rand(32, 32), random_pixels(striped, 0)[0]
    ranks = values.flatten().argsort(descending=True).argsort().view(32, 32).numpy()
    masks = [always, *((ranks < round(share * 1024)) | always for share in SHARES), ranks >= 0]
    least, *lengths, most = (information(interpolated(as_bytes(striped[0]), m)) for m in masks)
    outside = sum(not least <= length <= most for length in lengths)
    assert 0 < outside < 13
    assert clipped_information(model, striped, maps(values)).item() == pytest.approx(outside / 13)
    assert clipped_information(model, images, maps(truth, target=1)).isnan().all()
