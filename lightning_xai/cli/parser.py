"""The options of fit, validate, test and predict, and short messages when they are wrong."""

import json
import re
from inspect import signature
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentError, Namespace
from lightning.pytorch.cli import LightningArgumentParser

from lightning_xai.cli.configs import find_config, read_config
from lightning_xai.core import InputError, near_names
from lightning_xai.data import ImageDataModule
from lightning_xai.methods import Method
from lightning_xai.methods.class_paths import descendants
from lightning_xai.results import Run

#: The model's arguments that are attributes of the data module.
FROM_DATA = ("num_classes", "image_size", "class_names", "crop_fraction")
#: Options that say where this one call works; a stored config leaves them out.
_PER_CALL = ("run_dir", "resume")

_MAX_LINES = 6
# The lines of jsonargparse's messages that speak of its own types.
_TYPE_REPORT = re.compile(
    r"Does not validate against|Subtypes:|Errors:|Expected a <class 'NoneType'>|"
    r"Given value type|Given value: (Namespace|NestedArg|OrderedDict|\{)|Problem with given class"
)


class Parser(LightningArgumentParser):
    """Finds configs by name, and raises ``InputError`` where its parent prints a page of usage."""

    def parse(self, args: list[str]) -> Namespace:
        """Parse a command line."""
        try:
            config = self.parse_args(_with_configs_read(args))
        except ArgumentError as error:
            raise InputError(self._explained(str(error))) from None
        data = config.data.get("init_args") or Namespace()
        if isinstance(data.get("root"), str):
            data.root = str(Path(data.root).expanduser().resolve())
        return config

    def resolved(self, config: Namespace) -> dict[str, Any]:
        """Return every setting as plain values that parse to the same again."""
        settings = yaml.safe_load(self.dump(config, skip_unset=False))
        return {key: value for key, value in settings.items() if key not in _PER_CALL}

    def build(self, config: Namespace, key: str, **extra: Any) -> Any:
        """Instantiate ``data`` or ``model``, with further arguments that replace its own."""
        spec = config[key].clone()
        for name in extra:
            spec.init_args.pop(name, None)
        spec.dict_kwargs = {**spec.get("dict_kwargs", {}), **extra}
        try:
            return self.instantiate(Namespace({key: spec}))[key]
        except ValueError as error:
            # jsonargparse buries a constructor's error in a report on the option's type.
            raise error.__cause__ or error from None

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Raise, because a union of types tries its members in turn and catches this."""
        raise ArgumentError(None, message) from ex

    def _explained(self, message: str) -> str:
        lines = [line.strip(" -") for line in message.splitlines()]
        lines = [line for line in lines if line and not _TYPE_REPORT.match(line)]
        shown = "\n  ".join(line[:300] for line in lines[:_MAX_LINES]).rstrip(".")
        if re.search(r"'(model|data)' is required|required: (model|data)", message):
            return f"{shown}. Name a config that sets it, such as --config ia.yaml."
        wrong = re.search(
            r"(?:Option|[Kk]ey) '([\w.]+)' is not|nrecognized arguments: --([\w.]+)", message
        )
        hint = ""
        if wrong:
            name = (wrong[1] or wrong[2]).rpartition(".")[2]
            hint = near_names(name, self._option_names() - {name})
            if name in FROM_DATA:
                hint = " The model takes it from the data: set it there."
        return (
            f"{shown}.{hint}\nList the options with '{self.prog} --help', and those of a class "
            "with '--model.help IA' or '--data.help Pets'."
        )

    def _option_names(self) -> set[str]:
        classes: list[type] = [*descendants(Method), ImageDataModule, *descendants(ImageDataModule)]
        names = {name for cls in classes for name in signature(cls).parameters}
        return names | {action.dest.rpartition(".")[2] for action in self._actions}


def option_values(args: list[str], *options: str) -> list[str]:
    """Return the values that a command line gives to these options, before it is parsed."""
    words = _separated(args, options)
    return [words[at + 1] for at, word in enumerate(words[:-1]) if word in options]


def with_default_config(args: list[str]) -> list[str]:
    """Start from a run's own config when the command line names the run and no config."""
    if option_values(args, "--config", "-c"):
        return args
    for value in option_values(args, "--ckpt_path", "--run_dir"):
        path = Path(value).expanduser()
        run = Run(path if path.is_dir() else path.parent.parent)
        if path.exists() and run.config.is_file():
            return ["--config", str(run.config), *args]
    return args


def _with_configs_read(args: list[str]) -> list[str]:
    """Replace each config's name by its settings as JSON, which is how a sweep passes its own."""
    words = _separated(args, ("--config", "-c"))
    for at, word in enumerate(words[:-1]):
        if word in ("--config", "-c") and not words[at + 1].lstrip().startswith("{"):
            settings = read_config(find_config(words[at + 1]))
            words[at + 1] = json.dumps(settings, default=str, ensure_ascii=False)
    return words


def _separated(args: list[str], options: tuple[str, ...]) -> list[str]:
    """Split ``--option=value`` in two, for these options."""
    return [
        word
        for arg in args
        for word in (arg.split("=", 1) if arg.split("=")[0] in options else [arg])
    ]
