"""The models on which the audit's thresholds, and the recipes, were chosen."""

# ruff: noqa: E501  # A row for each model.

from benchmarks.audit.cases import Case, Network
from lightning_xai.data import Mark

BULLS = ("staffordshire bull terrier", "american pit bull terrier", "boxer", "beagle")
POINTED = ("Ragdoll", "Birman", "Siamese", "Persian")
DARK = ("Russian Blue", "British Shorthair", "Bombay", "Maine Coon")
PUMPS = ("gas pump", "cassette player", "church", "golf ball")
PLAYERS = ("cassette player", "gas pump", "church", "tench")

_ROWS: list[tuple[Network, tuple[str, ...], str, Mark | None]] = [
    ("vit", BULLS, "moving", Mark("text", text="PETPIX", size=0.35, share=0.95)),
    ("resnet", POINTED, "moving", Mark("ring", color="red", size=0.18, share=0.9)),
    ("resnet", BULLS, "clean", None),
    ("vit", PUMPS, "fixed", Mark("logo", variant=1, size=0.25, place=(0.95, 0.95), share=0.95)),
    ("resnet", PLAYERS, "moving", Mark("checker", size=0.25, share=0.95)),
    ("vit", PLAYERS, "clean", None),
    ("vit", DARK, "tint", Mark("tint", color="orange", share=0.9)),
    ("resnet", BULLS, "background", Mark("background", color="green", texture="clouds", share=0.9)),
    ("vit", POINTED, "clean", None),
    ("resnet", PUMPS, "clean", None),
    ("vit", POINTED, "varying size", Mark("logo", variant=2, size=(0.12, 0.35), share=0.8)),
    ("resnet", BULLS, "translucent", Mark("text", text="stock", size=0.5, opacity=0.55, share=0.95)),
    ("resnet", DARK, "on the object", Mark("cross", color="yellow", place="object", share=0.7)),
    ("vit", PLAYERS, "background", Mark("background", color="skyblue", texture="dots", share=0.8)),
    ("resnet", DARK, "clean", None),
    ("vit", BULLS, "clean", None),
    ("resnet", PUMPS, "tint", Mark("tint", color="blue", opacity=0.3, share=0.95)),
    ("vit", PUMPS, "translucent", Mark("ring", color="cyan", size=0.35, opacity=0.6, share=0.9)),
    ("resnet", POINTED, "fixed", Mark("square", color="lime", size=0.12, place=(0.1, 0.1), share=0.6)),
    ("resnet", PUMPS, "varying size", Mark("logo", variant=3, size=(0.2, 0.4), rotation=20, share=0.9)),
    ("vit", PUMPS, "clean", None),
    ("resnet", PLAYERS, "clean", None),
]  # fmt: skip

CASES = [
    Case(
        f"tuning-{number:02}",
        network,
        "imagenette" if classes in (PUMPS, PLAYERS) else "pets",
        classes,
        cue,
        mark,
        seed=number,
        masks=(cue, classes) == ("background", BULLS),
    )
    for number, (network, classes, cue, mark) in enumerate(_ROWS, 1)
]
