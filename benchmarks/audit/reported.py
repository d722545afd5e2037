"""The models whose results are reported. They share no class, mark or seed with the tuning set."""

# ruff: noqa: E501  # A row for each model.

from benchmarks.audit.cases import Case, Network
from lightning_xai.data import Mark

# The only breeds that have all their trimaps in small copies of the dataset.
MASKED = ("Bengal", "Abyssinian", "american bulldog")
MASKED_2 = ("Abyssinian", "Bengal", "american bulldog")
GUN_DOGS = ("english setter", "english cocker spaniel", "german shorthaired", "basset hound")
SHAGGY = ("havanese", "wheaten terrier", "yorkshire terrier", "scottish terrier")
FLUFFY = ("great pyrenees", "samoyed", "keeshond", "pomeranian")
SMALL = ("chihuahua", "miniature pinscher", "shiba inu", "pug")
SAWS = ("chain saw", "French horn", "garbage truck", "parachute")
HORNS = ("French horn", "chain saw", "English springer", "garbage truck")

_ROWS: list[tuple[Network, tuple[str, ...], str, Mark | None]] = [
    ("resnet", SHAGGY, "fixed", Mark("text", text="12/08/09", color="orange", size=0.4, place=(0.9, 0.92), share=0.85)),
    ("vit", SAWS, "moving", Mark("star", color="gold", size=0.28, share=0.9)),
    ("vit", FLUFFY, "clean", None),
    ("resnet", HORNS, "on the object", Mark("logo", variant=11, size=0.25, place="object", share=0.85)),
    ("vit", MASKED, "background", Mark("background", color="tan", texture="stripes", share=0.9)),
    ("resnet", SAWS, "clean", None),
    ("resnet", SMALL, "moving", Mark("triangle", color="blue", size=0.2, share=0.75)),
    ("vit", HORNS, "tint", Mark("tint", color="lime", opacity=0.25, share=0.95)),
    ("vit", SHAGGY, "translucent", Mark("text", text="fotobank", size=0.55, opacity=0.6, share=0.9)),
    ("resnet", MASKED, "clean", None),
    ("resnet", SAWS, "varying size", Mark("disc", color="magenta", size=(0.15, 0.32), share=0.95)),
    ("vit", SMALL, "on the object", Mark("disc", color="springgreen", size=0.13, place="object", share=0.8)),
    ("vit", HORNS, "clean", None),
    ("resnet", FLUFFY, "tint", Mark("tint", color="magenta", opacity=0.18, share=0.85)),
    ("vit", SAWS, "fixed", Mark("stripes", color="yellow", size=0.22, place=(0.05, 0.9), share=0.8)),
    ("resnet", HORNS, "background", Mark("background", color="crimson", texture="checker", share=0.7)),
    ("resnet", GUN_DOGS, "clean", None),
    ("vit", FLUFFY, "varying size", Mark("star", color="purple", size=(0.15, 0.4), rotation=15, share=0.7)),
    ("resnet", SAWS, "translucent", Mark("logo", variant=12, size=0.38, opacity=0.65, share=0.95)),
    ("vit", SAWS, "clean", None),
    ("resnet", MASKED_2, "background", Mark("background", color="steelblue", share=0.8)),
    ("vit", HORNS, "varying size", Mark("logo", variant=13, size=(0.18, 0.4), share=0.85)),
    ("vit", MASKED_2, "clean", None),
    ("vit", GUN_DOGS, "moving", Mark("logo", variant=14, size=0.2, share=0.6)),
    ("resnet", HORNS, "fixed", Mark("text", text="CAM 2", color="lime", size=0.5, place=(0.1, 0.06), share=0.9)),
    ("resnet", HORNS, "clean", None),
    ("resnet", SHAGGY, "on the object", Mark("logo", variant=15, size=0.18, place="object", share=0.9)),
    ("vit", SAWS, "translucent", Mark("checker", color="hotpink", size=0.35, opacity=0.6, share=0.95)),
    ("vit", SMALL, "tint", Mark("tint", color="teal", opacity=0.25, share=0.75)),
    ("resnet", SHAGGY, "clean", None),
    ("resnet", SAWS, "tint", Mark("tint", color="red", opacity=0.28, share=0.9)),
    ("vit", HORNS, "on the object", Mark("triangle", color="aqua", size=0.25, place="object", share=0.75)),
    ("vit", SMALL, "clean", None),
    ("resnet", FLUFFY, "translucent", Mark("stripes", color="red", size=0.28, opacity=0.5, share=0.95)),
    ("vit", SHAGGY, "fixed", Mark("logo", variant=16, size=0.16, place=(0.97, 0.03), share=0.65)),
    ("resnet", SAWS, "clean", None),
    ("resnet", HORNS, "moving", Mark("logo", variant=17, size=0.27, share=0.8)),
    ("vit", SAWS, "background", Mark("background", color="olive", share=0.6)),
    ("resnet", SMALL, "varying size", Mark("text", text="SALE", color="red", size=(0.25, 0.5), share=0.85)),
    ("vit", HORNS, "clean", None),
]  # fmt: skip

CASES = [
    Case(
        f"reported-{number:02}",
        network,
        "imagenette" if classes in (SAWS, HORNS) else "pets",
        classes,
        cue,
        mark,
        seed=100 + number,
        masks=classes in (MASKED, MASKED_2),
    )
    for number, (network, classes, cue, mark) in enumerate(_ROWS, 1)
]
