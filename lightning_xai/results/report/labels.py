"""Names that say how things differ."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Settings = Mapping[str, Any]

_SHOWN = 3


def canonical(value: Any) -> str:
    """Return a text that is equal for equal plain values."""
    return json.dumps(value, sort_keys=True, default=str, ensure_ascii=False)


def flattened(settings: Settings, prefix: str = "") -> dict[str, Any]:
    """Return nested settings under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping) and value:
            flat |= flattened(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def differing(all_settings: Sequence[Settings]) -> list[str]:
    """Return the names whose value is not the same everywhere."""
    names = dict.fromkeys(name for settings in all_settings for name in settings)
    return [name for name in names if _kinds(all_settings, [name]) > 1]


def format_settings(settings: Settings, names: Sequence[str] | None = None) -> str:
    """Return some or all of the settings as ``name=value``."""
    wanted = settings if names is None else names
    values = {name: settings[name] for name in wanted if name in settings}
    return ", ".join(
        f"{name}={value if isinstance(value, str) else canonical(value)}"
        for name, value in values.items()
    )


def distinct_names(names: Sequence[str], all_settings: Sequence[Settings]) -> list[str]:
    """Add to each name that is used twice the settings that differ, or else a number.

    Example:
        >>> distinct_names(["ig", "ig", "cam"], [{"steps": 8, "a": 1}, {"steps": 64, "a": 1}, {}])
        ['ig (steps=8)', 'ig (steps=64)', 'cam']
    """
    telling = {
        name: _telling([s for n, s in zip(names, all_settings, strict=True) if n == name])
        for name in set(names)
    }
    labels = []
    for name, settings in zip(names, all_settings, strict=True):
        shown, more = telling[name]
        detail = format_settings(settings, shown)
        labels.append(f"{name} ({detail}{', …' if more else ''})" if detail else name)
    uses = Counter(labels)
    return [label if uses[label] == 1 else f"{label} #{at + 1}" for at, label in enumerate(labels)]


def without_needless(
    all_settings: Sequence[Settings], spare: Callable[[str], bool]
) -> list[Settings]:
    """Leave out the settings with spare names, unless the others do not tell all apart."""
    plain = [{k: v for k, v in settings.items() if not spare(k)} for settings in all_settings]
    return [*(plain if len(set(map(canonical, plain))) == len(plain) else all_settings)]


def listed(words: Sequence[str]) -> str:
    """Return ``a, b and c``."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _telling(all_settings: Sequence[Settings]) -> tuple[list[str], bool]:
    """Return enough differing names to tell the settings apart, and whether others differ too."""
    names = differing(all_settings)
    if len(names) <= _SHOWN:
        return names, False
    needed: list[str] = []
    for name in names:
        if _kinds(all_settings, [*needed, name]) > _kinds(all_settings, needed):
            needed.append(name)
    return needed, len(needed) < len(names)


def _kinds(all_settings: Sequence[Settings], names: Sequence[str]) -> int:
    return len({canonical([settings.get(name) for name in names]) for settings in all_settings})


def first_few(names: Sequence[str], rest: str = "more") -> str:
    """List up to four names, or else three and how many ``rest`` there are.

    Example:
        >>> first_few("abcd"), first_few("abcde", "more letters")
        ('a, b, c and d', 'a, b, c and 2 more letters')
    """
    return listed([*names] if len(names) <= 4 else [*names[:3], f"{len(names) - 3} {rest}"])
