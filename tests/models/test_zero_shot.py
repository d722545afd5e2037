import copy
import json
import shutil

import pytest
import torch
import torch.nn.functional as F

from lightning_xai.core import InputError
from lightning_xai.data import preprocess
from lightning_xai.explainers import Saliency
from lightning_xai.models.identity import weights_hash
from lightning_xai.models.loading.sources import load_network
from tests.models.tiny_hub import photos, processed, save_zero_shot

NAMES = ["cat", "sea_lion", "dog"]
TEXTS = ["a photo of a cat", "a photo of a sea lion", "a photo of a dog"]


class Saved:
    def __init__(self, folder, family):
        self.folder, self.family = folder, family
        self.model, self.tokenizer = save_zero_shot(folder, family)
        self.paths = photos(folder)

    def output(self, texts, inputs=None):
        padding = {"padding": "max_length", "max_length": 12}
        padding = padding if self.family == "Siglip" else {"padding": True}
        tokens = self.tokenizer(texts, return_tensors="pt", **padding)
        inputs = processed(self.folder, self.paths) if inputs is None else inputs
        return self.model(pixel_values=inputs, **tokens)

    def logits(self, model):
        return model(preprocess(model, self.paths))


@pytest.fixture(scope="module", params=["Siglip", "CLIP"])
def saved(request, tmp_path_factory):
    torch.manual_seed(0)
    return Saved(tmp_path_factory.mktemp("zero-shot"), request.param)


def test_logits_of_files_equal_transformers(saved):
    model = load_network(saved.folder, class_names=NAMES)
    torch.testing.assert_close(saved.logits(model), saved.output(TEXTS).logits_per_image)
    assert model.stated_task == {"Siglip": "multilabel", "CLIP": "multiclass"}[saved.family]
    assert (model.class_names, model.assumptions) == (tuple(NAMES), ())
    assert not any("text" in key for key in model.state_dict())
    assert load_network(saved.folder, class_names=NAMES, task="multiclass").task == "multiclass"


def test_a_map_is_the_gradient_of_transformers_logit(saved):
    model, images = load_network(saved.folder, class_names=NAMES), torch.rand(2, 3, 32, 32)
    inputs = model.normalize(images).requires_grad_()
    (gradient,) = torch.autograd.grad(
        saved.output(TEXTS, inputs).logits_per_image[:, 1].sum(), inputs
    )
    ours = Saliency()(model, images, 1).values[:, 0]
    torch.testing.assert_close(ours, gradient.abs().sum(1))


def test_several_prompts_are_averaged_as_unit_vectors(saved):
    prompts = ["a photo of a {}", "{} drawing"]
    model = load_network(saved.folder, class_names=["cat", "dog"], prompt=prompts)
    first, second = (saved.output([one.format("cat"), one.format("dog")]) for one in prompts)
    cosines = first.image_embeds @ F.normalize(first.text_embeds + second.text_embeds).T
    expected = saved.model.logit_scale.exp() * cosines + getattr(saved.model, "logit_bias", 0)
    torch.testing.assert_close(saved.logits(model), expected)


def test_a_module_is_left_as_it_was(saved):
    module = type(saved.model).from_pretrained(saved.folder).train()
    for layer in module.text_model.encoder.layers:
        layer.self_attn.dropout = 0.9
    before = copy.deepcopy(module.state_dict())
    model = load_network(module, class_names=NAMES)
    assert all(part.training for part in module.modules())
    torch.testing.assert_close(module.state_dict(), before)
    torch.testing.assert_close(saved.logits(model), saved.output(TEXTS).logits_per_image)


def test_the_settings_of_a_whole_processor_are_read(saved, tmp_path):
    folder = shutil.copytree(saved.folder, tmp_path / "model")
    separate = folder / "preprocessor_config.json"
    nested = json.loads(separate.read_text()) | {"image_mean": [0.1, 0.2, 0.3]}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": nested}))
    separate.unlink()
    model = load_network(folder, class_names=NAMES)
    assert model.mean.flatten().tolist() == pytest.approx([0.1, 0.2, 0.3])


def test_one_class_is_a_sigmoid_for_siglip_and_refused_for_clip(saved):
    if saved.family == "CLIP":
        with pytest.raises(InputError, match="at least two class names"):
            load_network(saved.folder, class_names=["cat"])
        return
    model = load_network(saved.folder, class_names=["cat"])
    expected = saved.output(TEXTS[:1]).logits_per_image.sigmoid()
    torch.testing.assert_close(model.predictions(saved.logits(model)), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_names": None}, "no classes of its own. Give class_names"),
        ({"class_names": ["cat", " "]}, "name is empty"),
        ({"prompt": "a photo"}, r"'a photo'. Give a text in which \{\}"),
        ({"prompt": ["a {}", "a {name}"]}, r"'a \{name\}'"),
        ({"prompt": []}, r"prompt is \[\]"),
        ({"prompt": "a " * 12 + "{}"}, "14 tokens, and the model reads 12"),
    ],
)
def test_bad_words_are_refused(saved, options, message):
    with pytest.raises(InputError, match=message):
        load_network(saved.folder, **{"class_names": NAMES} | options)


def test_a_loaded_classifier_is_not_relabelled(saved):
    model = load_network(saved.folder, class_names=NAMES)
    for other in {"class_names": NAMES[::-1]}, {"class_names": NAMES[:2]}, {"prompt": "a {}"}:
        with pytest.raises(InputError, match="no longer holds the text model"):
            load_network(model, **other)
    again = load_network(model, class_names=NAMES, prompt="a photo of a {}")
    torch.testing.assert_close(saved.logits(again), saved.logits(model))


def test_a_prompt_for_another_model_is_refused():
    with pytest.raises(InputError, match="only for zero-shot"):
        load_network(torch.nn.Flatten(), prompt="a {}")


def test_a_missing_tokenizer_is_not_replaced_by_an_empty_one(saved, tmp_path):
    folder = shutil.copytree(saved.folder, tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    for source in folder, saved.model:
        with pytest.raises(InputError, match="has no tokenizer"):
            load_network(source, class_names=NAMES)


def test_the_hash_covers_all_that_makes_the_head_but_not_its_rounding(saved):
    def loaded(change=None):
        module = type(saved.model).from_pretrained(saved.folder)
        if change:
            module.get_parameter(change).data += 0.1
        return load_network(module, class_names=NAMES)

    first, rounded, trained = weights_hash(loaded()), loaded(), loaded()
    for weight in rounded.network.head.linear.weight, rounded.network._first_head:
        weight.data += 1e-6
    trained.network.head.linear.weight.data += 0.1
    assert weights_hash(rounded) == first
    others = [trained, loaded("logit_scale"), loaded("text_model.final_layer_norm.bias")]
    assert first not in map(weights_hash, others)
