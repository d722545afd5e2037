import pytest
import torch
from torch import nn

from lightning_xai.core import Classifier, InputError
from lightning_xai.data import CIFAR10, ImageNet, Imagenette, Synthetic
from lightning_xai.data.pairing import imagenet_classes, match_classes
from tests.data.layouts import IMAGENETTE


def named(names):
    return Classifier(nn.Identity(), class_names=names)


def spelled(style):
    """ImageNet's classes as different libraries list them."""
    full = list(imagenet_classes().values())
    short = [name.split(",")[0] for name in full]
    if style == "torchvision":
        short[134], short[639] = "crane bird", "maillot tank suit"
    underscores = [name.replace(" ", "_").lower() for name in short]
    return {"timm": full, "wnids": list(imagenet_classes()), "keras": underscores}.get(style, short)


@pytest.mark.parametrize("style", ["timm", "torchvision", "keras", "wnids"])
def test_imagenet_and_its_subsets_pair_with_every_spelling(style):
    model = named(spelled(style))
    identity = [(index,) for index in range(1000)]
    assert ImageNet().pair_with(model) == identity
    assert Imagenette(imagenet_labels=True).pair_with(model) == identity
    assert Imagenette().pair_with(model) == [(index,) for index in IMAGENETTE.values()]
    cranes_and_cardigans = ["n03126707", "n02012849", "n02963159", "n02113186"]
    assert match_classes(cranes_and_cardigans, model.class_names) == [517, 134, 474, 264]


def test_imagenet_in_another_order_is_not_taken_for_the_usual_one():
    names = spelled("wnids")
    names[282], names[292] = names[292], names[282]
    assert match_classes(spelled("wnids"), names)[282] == 292
    short = spelled("torchvision")
    short[282], short[292] = "tiger", "tiger cat"
    with pytest.raises(InputError, match="crane"):
        ImageNet().pair_with(named(short))


def test_a_folder_of_wnids_pairs_with_a_model_trained_on_imagenette():
    assert match_classes(["n03888257", "n02102040"], Imagenette().class_names) == [9, 1]


@pytest.mark.parametrize(
    ("classes", "outputs", "expected"),
    [
        (["a", "a", "b"], ["a", "a", "b"], [0, 1, 2]),
        (["cat", "dog"], ["dog", "cat"], [1, 0]),
        (["cat", "Cat"], ["Cat", "cow", "cat"], [2, 0]),
        (["Cardigan", "cardigan"], ["cardigan", "Cardigan, Welsh corgi"], [1, 0]),
        (["cat", "dog"], ["0", "1"], [0, 1]),
        (["1", "2", "3"], ["0", "1", "2"], [0, 1, 2]),
        (["1", "2", "10"], ["1", "10", "2"], [0, 2, 1]),
    ],
)
def test_classes_are_found_by_name_or_else_by_position(classes, outputs, expected):
    assert match_classes(classes, outputs) == expected


@pytest.mark.parametrize(
    ("classes", "outputs", "message"),
    [
        (["cat", "dogs", "x"], ["cat", "dog", "y"], "class 'dogs' is not.*Did you mean 'dog'"),
        (["1", "2", "11"], ["1", "2", "10"], "class '11' is not"),
        (["cat", "dog"], ["0", "1", "2"], "2 classes.*3 outputs"),
        (["crane", "cat"], ["crane", "cat", "crane"], r"'crane' could be.*0 .* or 2 "),
        (["sofa", "couch"], ["couch, sofa", "cat"], "'sofa' and 'couch' are both"),
    ],
)
def test_other_classes_are_refused(classes, outputs, message):
    with pytest.raises(InputError, match=message):
        match_classes(classes, outputs)


def test_cifar10_is_not_imagenet():
    with pytest.raises(InputError, match="'airplane' is not among the model's 1000"):
        CIFAR10().pair_with(named(spelled("timm")))


def test_a_model_without_names_is_run_once_and_left_as_found():
    def model(outputs):
        layers = nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3 * 16 * 16, outputs)
        return Classifier(nn.Sequential(*layers))

    data, fitting = Synthetic(image_size=16), model(8)
    assert data.pair_with(fitting) == [(index,) for index in range(8)]
    assert fitting.class_names is None
    assert fitting.training
    assert torch.equal(fitting.network[0].running_var, torch.ones(3))
    with pytest.raises(InputError, match=r"8 classes.*9 outputs"):
        data.pair_with(model(9))
