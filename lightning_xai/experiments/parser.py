"""The options of the commands that take a config, and short messages when they are wrong."""

import re
from inspect import isabstract, signature
from pathlib import Path
from typing import Any, NoReturn

import torch
import yaml
from jsonargparse import ArgumentError, Namespace
from lightning.pytorch.cli import LightningArgumentParser

from lightning_xai import data, methods
from lightning_xai.core import InputError, near_names
from lightning_xai.core.hardware import has_bfloat16
from lightning_xai.data import ImageDataModule
from lightning_xai.evaluation.options import denied_import
from lightning_xai.experiments.configs import with_configs_read, with_flat_stage_options
from lightning_xai.lazy import import_exports
from lightning_xai.methods import Method, PostHoc
from lightning_xai.methods.class_paths import constructor_arguments, descendants, import_subclass

#: The model's arguments that are attributes of the data module.
FROM_DATA = ("num_classes", "image_size", "class_names", "crop_fraction", "task", "channels")
#: Options that say where this one call works; a stored config leaves them out.
_PER_CALL = ("run_dir", "resume", "trust_code")

_MAX_LINES = 6
# The lines of jsonargparse's messages that speak of its own types.
_TYPE_REPORT = re.compile(
    r"Does not validate against|Subtypes:|Errors:|Expected a <class 'NoneType'>|"
    r"Given value type|Given value: (Namespace|NestedArg|OrderedDict|\{)|Problem with given class"
)


class Parser(LightningArgumentParser):
    """Finds configs by name, and raises ``InputError`` where its parent prints a page of usage."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        import_exports(data, methods)  # A short class_path is looked up among the loaded classes.
        super().__init__(*args, **kwargs)

    def parse(self, args: list[str]) -> Namespace:
        """Parse a command line."""
        config = self.parse_data(args)
        if not 0 <= config.seed_everything < 2**32:
            raise InputError(f"seed_everything is {config.seed_everything}. Give 0 to 2³² − 1.")
        if config.speed == "fastest" and config.trainer.precision is None:
            config.trainer.precision = _fastest_precision(config.trainer.accelerator)
        return config

    def parse_data(self, args: list[str]) -> Namespace:
        """Parse a command line that gives the data, and perhaps nothing else."""
        try:
            config = self.parse_args(with_configs_read(with_flat_stage_options(args)))
        except ArgumentError as error:
            raise InputError(self._explained(str(error))) from None
        source = config.data.get("init_args") or Namespace()
        if isinstance(source.get("root"), str):
            source.root = str(Path(source.root).expanduser().resolve())
        return config

    def resolved(self, config: Namespace) -> dict[str, Any]:
        """Return every setting as plain values that parse to the same again."""
        settings = yaml.safe_load(self.dump(config, skip_unset=False))
        return {key: value for key, value in settings.items() if key not in _PER_CALL}

    def build(self, config: Namespace, key: str, **extra: Any) -> Any:
        """Instantiate ``data`` or ``model``, with further arguments that replace its own."""
        spec = config[key].clone()
        if key == "model":
            cls = import_subclass(spec.class_path, Method)
            idle = set(FROM_DATA) - constructor_arguments(cls).keys()
            # A post-hoc method's classes and crop are its classifier's, whatever the data's are.
            if not issubclass(cls, PostHoc):
                idle &= {"task", "channels"}
            extra = {name: value for name, value in extra.items() if name not in idle}
        for name in extra:
            spec.init_args.pop(name, None)
        spec.dict_kwargs = {**spec.get("dict_kwargs", {}), **extra}
        try:
            return self.instantiate(Namespace({key: spec}))[key]
        except ValueError as error:
            # jsonargparse buries a constructor's error in a report on the option's type.
            raise error.__cause__ or error from None

    def build_trainer_options(self, trainer: Namespace) -> dict[str, Any]:
        """Return the Trainer's arguments, with their callbacks and loggers instantiated."""
        try:
            return self.instantiate(Namespace(trainer=trainer)).trainer.as_dict()
        except ValueError as error:
            raise InputError(self._explained(str(error))) from None

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Raise, because a union of types tries its members in turn and catches this."""
        raise ArgumentError(None, message) from ex

    def _explained(self, message: str) -> str:
        if remedy := denied_import(message):
            return remedy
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
        group = re.match(r'Parser key "(model|data)"', message)
        if group and not hint and re.search(r"import path|not iterable|not accepted", message):
            names = ", ".join(_public_classes(group[1]))
            hint = f" Check {group[1]}.class_path, which is one of {names}, or a full import path."
        return (
            f"{shown}.{hint}\nList the options with '{self.prog} --help', and those of a class "
            "with '--model.help IA' or '--data.help Pets'."
        )

    def _option_names(self) -> set[str]:
        classes: list[type] = [*descendants(Method), ImageDataModule, *descendants(ImageDataModule)]
        names = {name for cls in classes for name in signature(cls).parameters}
        return names | {action.dest.rpartition(".")[2] for action in self._actions}


def _fastest_precision(accelerator: object) -> str | None:
    """Return mixed precision if the device that Lightning will choose has bfloat16."""
    device = accelerator
    if accelerator in ("auto", "gpu"):
        found = torch.accelerator.current_accelerator(check_available=True)
        device = found.type if found else "cpu"
    usable = device == "cpu" or (device == "cuda" and torch.cuda.is_available())
    return "bf16-mixed" if usable and has_bfloat16(str(device)) else None


def _public_classes(group: str) -> list[str]:
    package, base = (methods, Method) if group == "model" else (data, ImageDataModule)
    concrete = {cls.__name__ for cls in descendants(base) if not isabstract(cls)}
    return sorted(concrete & set(package.__all__))
