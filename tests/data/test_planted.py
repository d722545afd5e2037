"""Planted's marks, judged by the pixels that differ from the source's."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_xai.core import Classifier, InputError
from lightning_xai.data import Folder, Grid, ImageDataModule, Mark, Planted, Sample
from tests.data import layouts

SHAPES = ["ring", "disc", "square", "cross", "triangle", "star", "checker", "stripes", "logo"]
GREY = 100


class Plain(ImageDataModule):
    """Grey pictures. The object is a square at the lower left."""

    class_names = ["ant", "bee", "cat", "dog"]  # noqa: RUF012

    def __init__(self, count=8, shape=(40, 40), masks=True, **options):
        super().__init__(**{"image_size": 40} | options)
        self.count, self.shape, self.masks = count, shape, masks

    def list_samples(self):
        mask = np.zeros(self.shape, bool)
        mask[20:36, 4:20] = True
        image = np.full((*self.shape, 3), GREY, np.uint8)
        samples = [
            Sample(str(n), n % 4, image, mask if self.masks else None) for n in range(self.count)
        ]
        return {"train": [], "val": [], "test": samples}


def pictures(data):
    return [data.picture("test", at) for at in range(len(data.dataset("test")))]


def changed(picture):
    return (picture.image != GREY).any(2)


def box_of(pixels):
    rows, columns = np.nonzero(pixels)
    corners = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    return corners / (pixels.shape[::-1] * 2)


@pytest.mark.parametrize("rotation", [0, 60])
@pytest.mark.parametrize("look", [*SHAPES, "text"])
def test_the_truth_is_where_the_pixels_change(look, rotation):
    mark = Mark(look, size=(0.3, 0.6), rotation=rotation, text="Hi" if look == "text" else None)
    for picture in pictures(Planted(Plain(4), [mark])):
        box, mask = picture.marks[0]
        assert box == pytest.approx(box_of(changed(picture)), abs=1.01 / 40)
        assert mask.sum() > 0.4 * changed(picture).sum()
        assert (changed(picture)[mask]).mean() > 0.95


def test_a_translucent_square_has_its_closed_form():
    mark = Mark("square", color="#ff0000", opacity=0.4, size=0.25, place=(1, 0))
    expected = np.full((40, 40, 3), GREY)
    expected[:10, 30:] = (0.6 * GREY + 0.4 * 255, 0.6 * GREY, 0.6 * GREY)
    images = Planted(Plain(), [mark]).dataset("test").batch([0]).images
    assert np.array_equal((images[0].permute(1, 2, 0) * 255).round(), expected)


def test_each_class_bears_a_mark_with_its_share():
    mark = Mark(classes=["bee", 2], share=0.8, other_share=0.1)
    data = Planted(Plain(1200, (8, 8), masks=False), [mark])
    shares = np.reshape([changed(one).any() for one in pictures(data)], (-1, 4)).mean(0)
    assert shares == pytest.approx([0.1, 0.8, 0.8, 0.1], abs=0.06)


def test_marks_depend_on_the_seed_and_the_id_alone():
    def images(source, seed=0):
        dataset = pickle.loads(pickle.dumps(Planted(source, [Mark()], seed=seed).dataset("test")))
        return {
            item.id: item.image.tobytes() for item in map(dataset.__getitem__, range(len(dataset)))
        }

    assert images(Plain(limit=4)).items() < images(Plain()).items()
    assert len({*images(Plain()).values(), *images(Plain(), 1).values()}) > 12


def test_marks_do_not_overlap_and_an_intervention_moves_no_other():
    marks = [Mark("square", [0], size=0.25), *[Mark("square", size=0.2)] * 3]
    data = Planted(Plain(12), [*marks, Mark("square", size=0.25, place=(0.5, 0.5))])
    forms = data, data.intervened(apply=[0]), data.intervened(withhold=[1])
    for usual, more, fewer in zip(*map(pictures, forms), strict=True):
        assert changed(more).sum() == 2 * 10**2 + 3 * 8**2
        assert all(more.marks[at].box == drawn.box for at, drawn in usual.marks.items())
        assert np.array_equal(changed(fewer), changed(usual) & ~usual.marks[1].mask)


def test_a_mark_on_the_object_lies_in_its_mask():
    for picture in pictures(Planted(Plain(), [Mark("square", place="object")])):
        assert changed(picture)[20:36, 4:20].sum() == changed(picture).sum() == 64


def test_marks_stay_in_the_crop_that_the_model_sees():
    data = Planted(Plain(shape=(80, 200), masks=False), [Mark("square", size=0.25)])
    model = Classifier(torch.nn.Flatten(), image_size=(40, 40), crop_fraction=0.5)
    images = data.framed_for(model).dataset("test").batch(range(8)).images
    assert (images[:, 0] == 1).sum((1, 2)).tolist() == [100] * 8


def test_the_masks_can_be_the_marks_of_an_images_class():
    marks = [Mark("square", [0, 1], color="red"), Mark("square", color="blue")]
    data = Planted(Plain(), marks, regions="marks")
    batch = data.dataset("test").batch(range(8))
    assert torch.equal(batch.masks[:, 0], batch.images[:, 0] == 1)
    assert batch.objects[:4, 0].tolist() == [0, 1, -1, -1]
    assert data.describe()["test"]["masks"] == 4


@pytest.mark.parametrize("texture", ["plain", "stripes", "checker", "dots", "clouds"])
def test_a_background_changes_all_but_the_object(texture):
    mark = Mark("background", color="red", texture=texture)
    masked, bare = (pictures(Planted(Plain(masks=has), [mark]))[0] for has in (True, False))
    assert (~changed(masked)).sum() == (~changed(masked))[20:36, 4:20].sum() == 256
    assert np.array_equal(changed(bare), bare.marks[0].mask)
    assert changed(bare)[0, 0]
    assert not changed(bare)[20, 20]


def test_a_tint_blur_and_jpeg_apply_to_the_marks_too(tmp_path):
    def image(*marks):
        square = Mark("square", color="black", size=0.5, place=(0, 0))
        return pictures(Planted(Plain(), [*marks, square]))[0].image

    assert image(Mark("tint", color="blue"))[[0, -1], 0].tolist() == [[0, 0, 51], [80, 80, 131]]
    # Across an edge, a Gaussian of 2 pixels gives the normal distribution's integral.
    assert image(Mark("blur", size=0.05))[5, 21, 0] == pytest.approx(0.773 * GREY, abs=1)
    Image.fromarray(image()).save(tmp_path / "a.jpg", quality=9)
    with Image.open(tmp_path / "a.jpg") as file:
        assert np.array_equal(image(Mark("jpeg", quality=9)), np.asarray(file))


def test_a_picture_keeps_its_transparency_and_counts_by_content(tmp_path):
    def data(name, green):
        pixels = np.zeros((10, 10, 4), np.uint8)
        pixels[:, :2] = pixels[:, 8:] = (0, green, 0, 255)
        Image.fromarray(pixels).save(tmp_path / name)
        return Planted(Plain(), [{"look": "picture", "file": str(tmp_path / name), "size": 0.25}])

    picture = pictures(data("a.png", 255))[0]
    assert picture.image[changed(picture)].tolist() == [[0, 255, 0]] * 40
    cases = ("a.png", 255), ("b.png", 255), ("a.png", 200)
    first, moved, edited = (data(*case).describe()["contents"] for case in cases)
    assert first == moved != edited


def test_every_option_changes_the_hash():
    marks = [Mark(classes=[0])]
    options = {}, {"seed": 1}, {"regions": "marks"}, {"apply": [0]}, {"withhold": [0]}
    forms = [Plain(), Planted(Plain(), [Mark(classes=[1])]), Planted(Plain(9), marks)]
    forms += [Planted(Plain(), marks, **one) for one in options]
    assert len({one.describe()["contents"] for one in forms}) == len(forms)


def test_a_model_trained_here_is_not_tested_on_those_photos(tmp_path):
    layouts.write_class_folders(tmp_path, {"ant": 0, "bee": 1}, 10)
    trained = Planted(Folder(root=str(tmp_path)), [Mark()])
    history, seen = trained.history_after_training(), trained.dataset("train").samples
    source = Folder(root=str(tmp_path), split_seed=3, test_fraction=0.5)
    for data in (source, Planted(source, [Mark("star")])):
        leaks = [
            {one.id for one in seen} & {one.id for one in form.dataset("test").samples}
            for form in (data, data.for_history(history))
        ]
        assert leaks[0]
        assert not leaks[1]


def test_grey_images_and_grids_get_marks():
    data = Planted(Plain(channels=1), [Mark("square", color="lime", size=0.25)])
    images = Grid(data).dataset("test").batch([0]).images
    assert images.shape == (1, 1, 80, 80)
    assert ((images * 255).round() == round(0.587 * 255)).sum() == 400


@pytest.mark.parametrize(
    ("mark", "options", "message"),
    [
        ({"look": "blob"}, {}, "look is 'blob'"),
        ({"colour": "red"}, {}, "Did you mean 'color'"),
        ({"color": "reddish"}, {}, "CSS name"),
        ({"size": 24}, {}, "size is 24"),
        ({"size": [0.3, 0.2]}, {}, "the least and the greatest"),
        ({"share": "90%"}, {}, "Give numbers"),
        ({"place": ["left", 0]}, {}, "Give numbers"),
        ({"share": 90}, {}, "share is 90"),
        ({"place": "corner"}, {}, "anywhere, object or"),
        ({"place": [10, 10]}, {}, "anywhere, object or"),
        ({"look": "text"}, {}, "text is None"),
        ({"look": "text", "text": "猫"}, {}, "ASCII"),
        ({"text": "hello"}, {}, "text does nothing for a ring"),
        ({"look": "picture", "file": "absent.png"}, {}, "is no file"),
        ({"classes": "ant"}, {}, "a list of classes"),
        ({"classes": ["ants"]}, {}, "Did you mean 'ant'"),
        ({"classes": [4]}, {}, "from 0 to 3"),
        ({"other_share": 0.1}, {}, "name the mark's classes"),
        ({}, {"regions": "marks"}, "no mark names a class"),
        ({}, {"apply": [2]}, "to apply or withhold is 2"),
        ({}, {"apply": [0], "withhold": [0]}, "both applied and withheld"),
        ({"size": 0.6}, {}, "no room for mark 1"),
    ],
)
def test_bad_marks_are_refused(mark, options, message):
    with pytest.raises(InputError, match=message):
        pictures(Planted(Plain(), [mark, mark], **options))
