"""From a W&B sweep file to the command line and the folder of each trial."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from lightning_xai.core import InputError, near_names
from lightning_xai.core.configs import read_config
from lightning_xai.experiments.configs import option_values, with_configs_read
from lightning_xai.experiments.sweeps.space import Space, TrialSettings
from lightning_xai.results.spec import config_hash

_COMMANDS = ("fit", "evaluate", "validate", "test")
_PLACE = ("project", "entity")
_READ = ("method", "parameters", "command", "program", "run_cap", *_PLACE)
# They steer W&B's server, and change no trial.
_UNREAD = ("name", "description", "metric", "early_terminate")
_NAME_LENGTH = 80
_CONFIG = "config"

_MACROS: dict[str, Callable[[TrialSettings], list[str]]] = {
    "${args}": lambda settings: [f"--{name}={value}" for name, value in settings.items()],
    "${args_no_equals}": lambda settings: [
        word for name, value in settings.items() for word in (f"--{name}", str(value))
    ],
    "${args_json}": lambda settings: [json.dumps(settings)],
}


@dataclass(frozen=True)
class Trial:
    """One run of a sweep.

    Attributes:
        name: Its folder: the values that vary, and a hash of all that it is given.
        args: What follows ``lightning_xai``.
        label: The start of its name, which says those values.
        base_run: An earlier evaluation that has some of its scores.
    """

    name: str
    args: list[str]
    label: str = ""
    base_run: Path | None = None

    def may_be_in(self, folder: str) -> bool:
        """Return whether a folder is named as that of a trial with these values."""
        return bool(re.fullmatch(rf"{re.escape(self.label)}[0-9a-f]{{8}}(-\d+)?", folder))


@dataclass(frozen=True)
class SweepFile:
    """What a sweep file asks for.

    Attributes:
        method: ``grid`` or ``random``.
        space: Its parameters.
        command: What follows ``lightning_xai``, with the macro for a trial's settings.
        run_cap: The most trials to run.
        stops_early: Whether it asks W&B to end poor trials.
        variables: What it tells W&B about where the trials belong.
    """

    method: str
    space: Space
    command: list[str]
    run_cap: int | None
    stops_early: bool
    variables: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> "SweepFile":
        """Read and check a file."""
        entries = read_config(path, "A sweep has the keys 'method:', 'command:' and 'parameters:'")
        try:
            _check_keys(entries)
            space, command = Space.read(entries.get("parameters")), _command(entries)
            for name in space.parameters if "${args_json}" in command else ():
                if name == _CONFIG or name.startswith("earlier_stage."):
                    raise InputError(
                        f"a config cannot hold {name} as one key. End command with ${{args}}, in "
                        "place of --config and ${args_json}."
                    )
        except InputError as error:
            raise InputError(f"In {path}: {error}") from None
        cap = entries.get("run_cap")
        place = {f"WANDB_{key.upper()}": str(entries[key]) for key in _PLACE if key in entries}
        return cls(entries["method"], space, command, cap, "early_terminate" in entries, place)

    def trials(self, options: list[str], count: int | None = None, seed: int = 0) -> list[Trial]:
        """Return the distinct trials.

        Args:
            options: For every trial. They come after the file's own and a swept config, and before
                the other swept values.
            count: The most trials, in place of ``run_cap``.
            seed: Of a random sweep's draws.
        """
        given = {word.partition("=")[0].replace(".init_args", "") for word in options}
        for name in self.space.parameters:
            if name != _CONFIG and f"--{name.replace('.init_args', '')}" in given:
                raise InputError(f"The sweep sets {name}. Leave out --{name}, or edit the file.")
        swept = [f"--{name}=" for name in self.space.parameters]
        if option_values([*self.command, *options, *swept], "--run_dir"):
            raise InputError("Each trial gets its own folder. Leave out run_dir, and give --out.")
        count = count or self.run_cap
        if self.method == "grid":
            rows = self.space.grid()[:count]
        elif count is None:
            raise InputError("A random sweep never ends. Give --count, or run_cap in the file.")
        else:
            rows = list(self.space.draws(count, seed))
        trials = (self._trial(settings, options) for settings in rows)
        return list({trial.name: trial for trial in trials}.values())

    def _trial(self, settings: TrialSettings, options: list[str]) -> Trial:
        at = next(at for at, word in enumerate(self.command) if word in _MACROS)
        start = at - (self.command[at] == "${args_json}")
        expand, own, rest = _MACROS[self.command[at]], self.command[:start], dict(settings)
        if _CONFIG in rest and not option_values(own, "--config", "-c"):
            # The swept config is the starting point, which the options are there to change.
            own = [*own, *expand({_CONFIG: rest.pop(_CONFIG)})]
        args = [*own, *options, *self.command[start:at], *expand(rest), *self.command[at + 1 :]]
        suffix = config_hash(with_configs_read(args))[:8]
        varying = (
            f"{name.rpartition('.')[2].removesuffix('_everything')}={_shown(value)}"
            for name, value in settings.items()
            if len(getattr(self.space.parameters[name], "values", "several")) > 1
        )
        label = re.sub(r"[^\w.=+-]+", "_", "-".join(varying), flags=re.ASCII)[:_NAME_LENGTH]
        label = f"{label}-".lstrip("-.")
        return Trial(label + suffix, args, label)


def _shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else re.sub(r"[][{}' ]", "", str(value))


def _check_keys(entries: dict[str, Any]) -> None:
    if entries.keys() & {"model", "data", "trainer", "evaluation"}:
        raise InputError("this is a config. Run it with 'lightning_xai fit' or 'evaluate'.")
    for key in entries:
        if key not in _READ + _UNREAD:
            hint = near_names(key, _READ + _UNREAD) or " Remove it, or use 'wandb agent'."
            raise InputError(f"{key!r} is not a key that this command knows.{hint}")
    if entries.get("method") not in ("grid", "random"):
        raise InputError(
            f"method is {entries.get('method')!r}. Give grid or random; bayes needs W&B's server, "
            "and 'wandb agent'."
        )
    cap = entries.get("run_cap")
    if cap is not None and (type(cap) is not int or cap < 1):
        raise InputError(f"run_cap is {cap!r}. Give a whole number above 0.")


def _command(entries: dict[str, Any]) -> list[str]:
    """Return the words that follow the program, with environment variables filled in."""
    given = entries.get("command")
    words = [str(word) for word in given] if isinstance(given, list) else []
    words = [str(entries.get("program")) if word == "${program}" else word for word in words]
    words = [re.sub(r"\$\{envvar:([A-Z0-9_]*)\}", _variable, word) for word in words]
    match [word for word in words if word != "${env}"]:
        case [_, "-m", "lightning_xai", *command]:
            pass
        case [program, *command] if PurePath(program).stem == "lightning_xai":
            pass
        case _:
            command = []
    macros = [at for at, word in enumerate(command) if re.fullmatch(r"\$\{.*\}", word)]
    if not command or command[0] not in _COMMANDS:
        raise InputError(
            f"command is {given!r}. Give a list that starts with lightning_xai and one of "
            f"{', '.join(_COMMANDS)}."
        )
    if len(macros) != 1 or command[macros[0]] not in _MACROS:
        raise InputError(
            f"command must pass on a trial's settings with exactly one of {', '.join(_MACROS)}. "
            "End it with the two items --config and ${args_json}."
        )
    if command[macros[0]] == "${args_json}" and command[macros[0] - 1] not in ("--config", "-c"):
        raise InputError("${args_json} is a config. Put the item --config before it.")
    return command


def _variable(found: re.Match[str]) -> str:
    if found[1] not in os.environ:
        raise InputError(f"command uses the environment variable {found[1]}. Set it.")
    return os.environ[found[1]]
