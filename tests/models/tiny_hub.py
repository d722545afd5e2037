"""Tiny Hugging Face models with random weights, saved as their authors would save them."""

import io

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

WORDS = ["<pad>", "<unk>", "a", "photo", "drawing", "of", "cat", "dog", "sea", "lion", "</s>"]
LABELS = ("ant", "bee", "cow")
LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER = LAYERS | {"intermediate_size": 24, "image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}


def shaken(model):
    """Return the model with weights large enough for every pixel to matter."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def save_classifier(folder, kind, config, processor=None, settings=None):
    """Save a ``kind`` such as "ResNetForImageClassification", and a processor such as "ViT"."""
    cls = getattr(transformers, kind)
    model = shaken(cls(cls.config_class(**{"id2label": dict(enumerate(LABELS))} | config)))
    model.save_pretrained(folder)
    if processor:
        getattr(transformers, f"{processor}ImageProcessor")(**settings).save_pretrained(folder)
    return model


def save_zero_shot(folder, family):
    """Save a "Siglip" or "CLIP" model that knows WORDS. Return it and its tokenizer."""
    end = len(WORDS) - 1
    text = LAYERS | {"intermediate_size": 24, "vocab_size": end + 1, "max_position_embeddings": 12}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": end}
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=TOWER)
    model = shaken(getattr(transformers, f"{family}Model")(config))
    model.logit_scale.data.fill_(2.0)
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        "$A </s>", None, [("</s>", end)]
    )
    inputs = ["input_ids"] if family == "Siglip" else ["input_ids", "attention_mask"]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", model_input_names=inputs
    )
    tokenizer.save_pretrained(folder)
    sizes = {"size": SQUARE} if family == "Siglip" else {"size": 32, "crop_size": SQUARE}
    getattr(transformers, f"{family}ImageProcessor")(**sizes).save_pretrained(folder)
    return model, tokenizer


def photos(folder, mode="RGB"):
    """Return files of noise, wide and tall, whose crops leave margins of every remainder by 4."""
    random, paths = np.random.default_rng(0), []
    for height, width in (60, 80), (60, 82), (83, 60), (85, 60), (60, 87):
        paths.append(folder / f"{height}x{width}.png")
        pixels = random.integers(0, 256, (height, width, 3), np.uint8)
        Image.fromarray(pixels).convert(mode).save(paths[-1])
    return paths


def processed(folder, paths):
    """Return what the folder's own processor makes of these files."""
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    images = [Image.open(io.BytesIO(path.read_bytes())) for path in paths]
    return processor(images, return_tensors="pt")["pixel_values"]
