"""Whether a zero-shot model's maps point at the animal that is asked for.

Each picture is a photo of a cat beside a photo of a dog, from Oxford-IIIT Pet, with the cat on the
left in half of them. Both words are explained. A map's score is the share of its positive
attribution that lies on the half with that animal, so chance is 0.5. An empty map scores 0.

    python -m benchmarks.zero_shot data/oxford-iiit-pet --sheet pairs.png
"""

import argparse
import random
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

import lightning_xai as lx

WORDS = ("cat", "dog")
_SIDE, _PER_ROW = 224, 4


def choose_pairs(folder: Path, split: str, count: int, draws: int = 1) -> list[tuple[Path, Path]]:
    """Return pairs of a cat's photo and a dog's, ``count`` in each draw. No photo is used twice."""
    lines = (folder / "annotations" / f"{split}.txt").read_text(encoding="utf-8").splitlines()
    rows, generator = [line.split() for line in lines], random.Random(0)
    cats: list[Path] = []
    dogs: list[Path] = []
    for _ in range(draws):
        for kind, drawn in (("1", cats), ("2", dogs)):
            photos = (folder / "images" / f"{row[0]}.jpg" for row in rows if row[2] == kind)
            drawn += generator.sample([photo for photo in photos if photo not in drawn], count)
    return list(zip(cats, dogs, strict=True))


def side_by_side(left: Path, right: Path) -> Image.Image:
    """Return two photos as the halves of one picture."""
    picture = Image.new("RGB", (2 * _SIDE, _SIDE))
    for index, path in enumerate((left, right)):
        with Image.open(path) as photo:
            picture.paste(photo.convert("RGB").resize((_SIDE, _SIDE)), (index * _SIDE, 0))
    return picture


def shares(maps: Tensor, cat_is_left: Tensor) -> Tensor:
    """Return (B, 2) scores for the (B, 2, h, w) maps of the cat and the dog.

    Example:
        >>> shares(torch.tensor([[[[3.0, 1.0]], [[-1.0, 2.0]]]]), torch.tensor([True]))
        tensor([[0.7500, 1.0000]])
    """
    # Doubling the columns shares a middle one between the halves.
    left, right = (half.sum((2, 3)) for half in maps.relu().repeat_interleave(2, 3).chunk(2, 3))
    asked = torch.where(torch.stack([cat_is_left, ~cat_is_left], 1), left, right)
    return (asked / (left + right)).nan_to_num()


def contact_sheet(pictures: Sequence[Image.Image], maps: Tensor, scores: Tensor) -> Figure:
    """Draw each picture twice, under its map for each word."""
    rows = -(-len(pictures) // _PER_ROW)
    figure = Figure((4.4 * _PER_ROW, 1.35 * rows), layout="constrained")
    panels = figure.subplots(rows, 2 * _PER_ROW, squeeze=False).flatten()
    for panel in panels:
        panel.set_axis_off()
    for index, (values, score) in enumerate(zip(maps.flatten(0, 1), scores.flatten(), strict=True)):
        positive = values.relu().numpy()
        opacity = 0.9 * (positive / (positive.max() or 1)) ** 0.5
        panels[index].imshow(pictures[index // 2].convert("L"), cmap="gray", extent=(0, 2, 0, 1))
        panels[index].imshow(positive, cmap="autumn", alpha=opacity, extent=(0, 2, 0, 1))
        panels[index].set_title(f"{WORDS[index % 2]} {score:.2f}", fontsize=9, pad=2)
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    """Print each method's mean score, with a 95% interval over the pairs."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pets", type=Path, help="the folder with images/ and annotations/")
    parser.add_argument("--model", default="google/siglip-base-patch16-224")
    parser.add_argument("--methods", nargs="+", help="by default, the default of lx.explain")
    parser.add_argument("--pairs", type=int, default=48)
    parser.add_argument("--draw", type=int, default=1, help="2, 3 and so on give other photos")
    parser.add_argument("--split", choices=["test", "trainval"], default="test")
    parser.add_argument("--sheet", type=Path, help="a picture of the first method's maps")
    options = parser.parse_args(arguments)

    pairs = choose_pairs(options.pets, options.split, options.pairs, options.draw)[-options.pairs :]
    cat_is_left = torch.arange(len(pairs)) % 2 == 0
    pictures = [
        side_by_side(cat, dog) if left else side_by_side(dog, cat)
        for (cat, dog), left in zip(pairs, cat_is_left, strict=True)
    ]
    model = lx.load_classifier(options.model, class_names=list(WORDS))
    explanations = lx.explain(model, pictures, options.methods, list(WORDS), progress=False)
    for index, (name, attribution) in enumerate(explanations.items()):
        maps = attribution.values.cpu()
        scores = shares(maps, cat_is_left)
        margin, (cat, dog) = 1.96 * scores.mean(1).std() / len(pairs) ** 0.5, scores.mean(0)
        print(
            f"{name}: {scores.mean():.3f} ± {margin:.3f} (cat {cat:.3f}, dog {dog:.3f}); "
            f"{int((scores >= 0.8).sum())} of {scores.numel()} maps reach 0.8, and "
            f"{int((scores > 0.5).sum())} favour the right side"
        )
        if options.sheet and index == 0:
            contact_sheet(pictures, maps, scores).savefig(options.sheet)


if __name__ == "__main__":
    main()
