"""Reading a config as people save it, within limits that make anyone's file safe to read."""

import re
from pathlib import Path
from typing import Any

import yaml

from lightning_xai.core.errors import InputError
from lightning_xai.core.files import read_text

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000

# In an indent, or after a key.
_ODD_SPACE = re.compile(r"^ *[\t\xa0][\t \xa0]*[^\s#]|^ *\w+:[\t\xa0] *\S", re.MULTILINE)

#: A pattern for what stands before the colon of a method that is built around another.
WRAPPER = r"(?:var|smooth|contrast|shared|greedy)(?:,[^:]*)?"
_ENTRY = re.compile(rf"((?:{WRAPPER}:)*)(.+?)(,\w+=.*)?", re.IGNORECASE | re.DOTALL)

_CONFIG_KEYS = "A config has keys such as 'model:', 'data:' and 'trainer:'"


class _Loader(yaml.SafeLoader):
    """Reads ``1e-3`` as a number and dates as text, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"{key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        """Read 010 as ten and 1:30 as text, where YAML 1.1 has eight and ninety."""
        if ":" in node.value:
            return node.value
        return int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_config(path: Path, expected: str = _CONFIG_KEYS) -> dict[str, Any]:
    """Return the settings in a YAML file: UTF-8 or UTF-16, with any line ending."""
    if not path.is_file():
        raise InputError(f"{path} is missing, or is not a file. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than a config may be (1 MiB). Is it the right file?")
    text = read_text(path)
    if odd := _ODD_SPACE.search(text):
        line = text.count("\n", 0, odd.start()) + 1
        raise InputError(
            f"{path}, line {line}, has a tab or a no-break space where YAML needs a plain space. "
            "Replace it."
        )
    try:
        too_large = expands_beyond(yaml.compose(text, _Loader), MAX_VALUES)
        config = None if too_large else yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError, LookupError, AttributeError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}," if mark else ""
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise InputError(f"{path}{place} is not valid YAML: {problem}. Correct it.") from None
    if too_large:
        raise InputError(f"{path} expands to more than {MAX_VALUES:,} values. Use fewer aliases.")
    if not isinstance(config, dict) or not all(isinstance(key, str) for key in config):
        raise InputError(f"{path} holds no settings. {expected}.")
    return config


def split_entry(text: str) -> tuple[str, str, str]:
    """Split an explainer's entry into its wrappers, the name or path, and the options.

    Example:
        >>> split_entry("var,classes=top:runs/aha,steps=3")
        ('var,classes=top:', 'runs/aha', ',steps=3')
        >>> split_entry("gradcam")
        ('', 'gradcam', '')
    """
    parts = _ENTRY.fullmatch(text)
    return (parts[1], parts[2], parts[3] or "") if parts else ("", text, "")


def expands_beyond(root: Any, limit: int) -> bool:
    """Return whether values or YAML nodes, with each alias written out, are more than the limit.

    Text counts as one value for every 100 characters, and one more.
    """
    pending, count = [root], 1
    while pending and count <= limit:
        value = pending.pop()
        value = value.value if isinstance(value, yaml.Node) else value
        if isinstance(value, str | bytes):
            count += len(value) // 100
        elif isinstance(value, dict | list | tuple | set):
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            pending += parts
            count += len(parts)
    return count > limit
