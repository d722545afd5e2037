"""SigLIP and CLIP as ordinary classifiers, whose classes are given in words."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_xai.core import InputError, Task
from lightning_xai.core.freezing import copied
from lightning_xai.core.seeding import hash_tensors

Prompt: TypeAlias = str | Sequence[str]

#: The classes of transformers that compare an image with texts.
ZERO_SHOT_MODELS = {"siglip": "SiglipModel", "clip": "CLIPModel"}
DEFAULT_PROMPT = "a photo of a {}"
_TEXTS_PER_PASS = 64


class CosineHead(nn.Module):
    """Scores (B, D) embeddings by their direction alone.

    Args:
        weight: (C, D), a text's unit vector for each class, times the model's scale.
        bias: (C,).
    """

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.linear = nn.Linear(weight.shape[1], len(weight), device="meta")
        self.linear.weight, self.linear.bias = nn.Parameter(weight), nn.Parameter(bias)

    def forward(self, embeddings: Tensor) -> Tensor:
        """Return (B, C) logits."""
        return self.linear(embeddings / embeddings.norm(dim=-1, keepdim=True))


class ZeroShot(nn.Module):
    """The image half of SigLIP or CLIP, with a head made from texts.

    A logit is scale · cos(image, text), plus SigLIP's bias.

    Args:
        model: A ``SiglipModel`` or ``CLIPModel``. Its image tower is held, not copied.
        texts: (C, D), a unit vector for each class.
        class_names: The words from which those vectors were made.
        prompts: The sentences in which the words were put.
    """

    def __init__(
        self, model: Any, texts: Tensor, class_names: Sequence[str], prompts: Sequence[str]
    ) -> None:
        super().__init__()
        self.class_names, self.prompts = tuple(class_names), tuple(prompts)
        bias = getattr(model, "logit_bias", None)
        #: SigLIP was trained with a sigmoid for each text, and CLIP with a softmax over them.
        self.task: Task = "multiclass" if bias is None else "multilabel"
        self.vision_model = model.vision_model
        self.projection = getattr(model, "visual_projection", nn.Identity())
        with torch.no_grad():
            weight = (model.logit_scale.float().exp() * texts).to(model.logit_scale)
            offsets = weight.new_zeros(len(weight)) + (0 if bias is None else bias)
        self.head = CosineHead(weight, offsets).train(model.training)
        # Each machine rounds the head in its own way, so a hash reads what it was made from.
        makers = [model.text_model, getattr(model, "text_projection", nn.Identity())]
        weights = [model.logit_scale, *(one for maker in makers for one in maker.parameters())]
        digest = torch.tensor(list(hash_tensors(*weights)), dtype=torch.uint8)
        self.register_buffer("_digest", digest.to(weight.device))
        self.register_buffer("_first_head", weight.clone(), persistent=False)
        self.training = model.training
        if isinstance(self.projection, nn.Identity):
            self.projection.train(model.training)

    def has_own_head(self) -> bool:
        """Return whether the head is still the one that the texts gave, and was not trained."""
        weight = self.state_dict().get("head.linear.weight")
        return weight is not None and torch.equal(weight, self.get_buffer("_first_head"))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return (B, C) logits for normalised images."""
        features = self.vision_model(pixel_values=inputs, return_dict=True).pooler_output
        return self.head(self.projection(features))


def zero_shot(model: Any, tokenizer: Any, class_names: Sequence[str], prompts: Prompt) -> ZeroShot:
    """Return the classifier whose text for each class is the mean over its prompts."""
    prompts = read_prompts(prompts)
    texts = [one.replace("{}", name.replace("_", " ")) for name in class_names for one in prompts]
    length = model.config.text_config.max_position_embeddings
    for text, tokens in zip(texts, tokenizer(texts, verbose=False)["input_ids"], strict=True):
        if len(tokens) > length:
            raise InputError(
                f"The text {text!r} has {len(tokens)} tokens, and the model reads {length}. "
                "Shorten the prompt or the class name."
            )
    # SigLIP reads the last position, so it needs the full padding with which it was trained.
    padding = "max_length" if model.config.model_type == "siglip" else "longest"
    tower = copied(model.text_model).eval() if model.text_model.training else model.text_model
    projection = getattr(model, "text_projection", nn.Identity())
    parts = []
    with torch.no_grad():
        for start in range(0, len(texts), _TEXTS_PER_PASS):
            tokens = tokenizer(
                texts[start : start + _TEXTS_PER_PASS],
                padding=padding,
                max_length=length,
                truncation=True,
                return_tensors="pt",
            ).to(model.device)
            mask = tokens.get("attention_mask")
            output = tower(input_ids=tokens["input_ids"], attention_mask=mask, return_dict=True)
            parts.append(projection(output.pooler_output).float())
    vectors = F.normalize(torch.cat(parts)).unflatten(0, (len(class_names), len(prompts)))
    return ZeroShot(model, F.normalize(vectors.mean(1)), class_names, prompts)


def read_prompts(prompt: Prompt | None) -> tuple[str, ...]:
    """Return one or several prompts, each with a place for a class's name.

    Example:
        >>> read_prompts(None), read_prompts(["a {}", "a drawing of a {}"])
        (('a photo of a {}',), ('a {}', 'a drawing of a {}'))
    """
    if prompt is None:
        return (DEFAULT_PROMPT,)
    prompts = tuple(prompt) if isinstance(prompt, list | tuple) and prompt else (prompt,)
    for one in prompts:
        if not isinstance(one, str) or "{}" not in one:
            raise InputError(
                f"The prompt is {one!r}. Give a text in which {{}} stands for each class's name, "
                f"such as {DEFAULT_PROMPT!r}."
            )
    return tuple(map(str, prompts))


def require_classes(name: str, kind: str, class_names: Sequence[str] | None) -> Sequence[str]:
    """Return the class names of a zero-shot model of this type, if it can work with them."""
    if class_names is None:
        raise InputError(
            f"{name} is a zero-shot model, which has no classes of its own. Give class_names, "
            "such as ['cat', 'dog']."
        )
    if kind == "clip" and len(class_names) < 2:
        raise InputError(
            f"{name} is a CLIP model, whose probabilities compare the classes, and "
            f"{class_names[0]!r} is the only one. Give at least two class names."
        )
    if not all(one.strip(" _") for one in class_names):
        raise InputError(f"A class name is empty in {list(class_names)}. Give words for each.")
    return class_names


def check_zero_shot(
    network: nn.Module, class_names: Sequence[str] | None, prompt: Prompt | None
) -> None:
    """Refuse a prompt or class names that the network was not made from."""
    if not isinstance(network, ZeroShot):
        if prompt is not None:
            raise InputError(
                f"The prompt {prompt!r} is only for zero-shot SigLIP and CLIP models, and a "
                f"{type(network).__name__} has its own classes. Leave the prompt out."
            )
        return
    renamed = class_names is not None and tuple(class_names) != network.class_names
    if renamed or (prompt is not None and read_prompts(prompt) != network.prompts):
        raise InputError(
            f"This zero-shot classifier was made from the classes {list(network.class_names)} and "
            f"the prompts {list(network.prompts)}, and no longer holds the text model. For other "
            "words, give load_classifier the model's id, folder or module again."
        )
