"""Finding and loading the weights for validate, test and predict."""

import itertools
import re
from pathlib import Path

from lightning_xai.cli.arguments import option_values
from lightning_xai.cli.command import Command
from lightning_xai.cli.console import say
from lightning_xai.cli.stages import NotTrainedError
from lightning_xai.core import CheckpointError, InputError
from lightning_xai.data import ImageDataModule
from lightning_xai.methods import Method, PostHoc
from lightning_xai.methods.checkpoints import checkpoint_file
from lightning_xai.methods.learned import adjustable_settings
from lightning_xai.results import Run


def trained_model(command: Command) -> Method:
    """Load the model from its checkpoint, and make the command's config say what was loaded."""
    method, config = command.method, command.config
    source = checkpoint_file(_source(command))
    config.ckpt_path = str(source.resolve())
    wanted = command.settings["model"].get("init_args", {})
    flags = re.findall(r"^--model\.(?:init_args\.)?(\w+)", "\n".join(command.args), re.MULTILINE)
    changes = {name: wanted[name] for name in flags if name in adjustable_settings(method)}
    model = method.load_from_checkpoint(source, **changes)
    if isinstance(model, PostHoc):
        config.model.init_args.classifier = model.source
    elif method.earlier_stage in flags:
        say(f"Using the {method.earlier_stage} that is inside the checkpoint.")
    for name, value in wanted.items():
        stored = model.hparams.get(name, value)
        stored = list(stored) if isinstance(stored, tuple) else stored
        if stored != value and name != "pretrained":
            config.model.init_args[name] = stored
            if name in flags or option_values(command.args, "--config", "-c"):
                say(f"Using the checkpoint's {name}, {stored}, and not {value}.")
    command.frame_for(model.model)
    _require_same_data(model, command.datamodule, source)
    return model


def _source(command: Command) -> str | Path:
    """Return what the command line points at, or else the run that has its settings."""
    if option_values(command.args, "--ckpt_path") and command.config.ckpt_path:
        return command.config.ckpt_path
    # A run's own weights come before the ckpt_path in its config, from which it only started.
    configs = map(Path, option_values(command.args, "--config", "-c"))
    beside = [path.expanduser().parent for path in configs if path.name == "config.yaml"]
    for folder in (command.run_dir, *beside):
        if folder is not None and Run(folder).best.is_file():
            return folder
    if command.config.ckpt_path:
        return command.config.ckpt_path
    try:
        command.resolve_stage(train=False)
        wanted = command.wanted()
        run = wanted.finished(command.parents)
        why = "" if run else wanted.near_miss(command.parents)
    except NotTrainedError:
        run, why = None, ""
    if run is None:
        raise InputError(
            f"{command.name} needs trained weights, and no finished run in {command.parents[0]} "
            f"has these settings and images.{why} Give a checkpoint or run folder with "
            "--ckpt_path, or run fit."
        )
    say(f"Using {run.folder}, a finished run with these settings.")
    return run.folder


def _require_same_data(model: Method, data: ImageDataModule, source: Path) -> None:
    size, names = model.model.image_size, model.model.class_names or ()
    if size and size != (data.image_size, data.image_size):
        raise CheckpointError(
            f"{source} was trained on images of {size[0]} pixels, and these have "
            f"{data.image_size}. Set --data.image_size {size[0]}."
        )
    if isinstance(model, PostHoc):  # It explains predictions, on images of any classes.
        return
    if names not in (tuple(data.class_names), tuple(map(str, range(data.num_classes)))):
        pairs = itertools.zip_longest(map(repr, names), map(repr, data.class_names))
        own, found = next(pair for pair in pairs if pair[0] != pair[1])
        raise CheckpointError(
            f"{source} was trained on other classes: it has {own or 'none'} where the data has "
            f"{found or 'none'}. Give the data the run's {len(names)} classes, under their names."
        )
