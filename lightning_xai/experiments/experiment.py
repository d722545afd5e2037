"""The LightningCLI subclass: from a command line to settings, data and a model."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins.environments import ClusterEnvironment

from lightning_xai.core import Classifier, InputError
from lightning_xai.core.files import is_config
from lightning_xai.core.speed import Speed
from lightning_xai.data import Grid, ImageDataModule
from lightning_xai.experiments.configs import as_list, option_values
from lightning_xai.experiments.console import rank_zero_print
from lightning_xai.experiments.parser import FROM_DATA, Parser
from lightning_xai.experiments.planning import Wanted, at_default, user_sources
from lightning_xai.experiments.stages import (
    NotTrainedError,
    Stage,
    launched_outside,
    stage_arguments,
    with_environment,
)
from lightning_xai.experiments.stored_configs import confine, with_stored_config
from lightning_xai.methods import Method, PostHoc
from lightning_xai.methods.class_paths import import_modules, import_subclass
from lightning_xai.methods.loading import explained_classifier
from lightning_xai.results import Run
from lightning_xai.results.spec import RunSpec, settings_by_content

_HARDWARE = ("accelerator", "devices", "num_nodes")


class Experiment(LightningCLI):
    """One call of ``fit``, ``validate``, ``test`` or ``predict``, and the base of ``evaluate``.

    Constructing it parses the options and builds the data. The model and the trainer come later,
    because they depend on an earlier stage and on the run's folder.

    Args:
        name: The command.
        args: Its options.
        is_stage: Whether it only describes a run that another command needs.
    """

    needs_model = True

    parser: Parser
    datamodule: ImageDataModule
    _assumptions: tuple[str, ...] = ()

    def __init__(self, name: str, args: list[str], is_stage: bool = False) -> None:
        self.name = name
        self.is_stage = is_stage
        self.args = args
        self.started = time.monotonic()
        import_modules(option_values(args, "--imports"))
        super().__init__(
            Method,
            ImageDataModule,
            save_config_callback=None,
            # Gradient methods cannot leave inference mode once Lightning has entered it.
            trainer_defaults={"inference_mode": False, "default_root_dir": "runs"},
            seed_everything_default=0,
            parser_class=Parser,
            parser_kwargs={
                "prog": f"lightning_xai {name}",
                "allow_abbrev": False,
            },
            args=with_stored_config(name, args),
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add the trainer, the data, and the model without what it takes from the data."""
        parser.add_subclass_arguments(
            Method, "model", required=self.needs_model, skip=set(FROM_DATA)
        )
        parser.add_subclass_arguments(ImageDataModule, "data", required=True)
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{k}": v for k, v in self.trainer_defaults.items()})

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add the options of runs and stages."""
        parser.add_argument(
            "--run_dir",
            type=str | None,
            help="The run's folder. By default, a new one in trainer.default_root_dir.",
        )
        parser.add_argument(
            "--resume", action="store_true", help="Continue the run from its last checkpoint."
        )
        parser.add_argument(
            "--save_minutes",
            type=float,
            default=10.0,
            help="Within an epoch, fit saves its last checkpoint this often.",
        )
        parser.add_argument(
            "--speed",
            type=Speed,
            default="exact",
            help="exact explains and scores through a rearranged copy of the classifier, with the "
            "same results up to rounding. fastest also trains, and scores perturbed images, in "
            "bfloat16 if the hardware has it. plain does neither.",
        )
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="A checkpoint or run folder: the weights to use, or for fit, to continue from.",
        )
        parser.add_argument(
            "--earlier_stage",
            type=dict[str, Any],
            default={},
            help="Options for an earlier stage that is named by a config, as in "
            "--earlier_stage.trainer.max_epochs 1.",
        )
        parser.add_argument(
            "--imports",
            type=str | list[str] | None,
            help="Modules of your own whose classes a checkpoint names.",
        )
        self.add_evaluation_arguments(parser)

    def add_evaluation_arguments(self, parser: LightningArgumentParser) -> None:
        """Accept the key that only ``evaluate`` reads, so that one config serves both."""
        parser.add_argument("--evaluation", type=dict[str, Any], help="Only evaluate reads it.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Parse, with configs found by name."""
        self.config = self.parser.parse(args)
        confine(self.config, self.name, self.args)
        import_modules(as_list(self.config.imports))
        if launched_outside() and self.run_dir is None and not self.is_stage:
            raise InputError("Under torchrun or SLURM, give all ranks one --run_dir.")

    def _parse_ckpt_path(self) -> None:
        """Do nothing. Lightning lets a checkpoint overrule the command line and import classes."""

    def instantiate_classes(self) -> None:
        """Build the data, and find what is wrong with it before anything is written."""
        self.method = import_subclass(self.config.model.class_path, Method)
        self.datamodule = self.parser.build(self.config, "data")
        self.datamodule.prepare_data()
        self.datamodule.setup(self.name)
        self.data_facts = self.datamodule.describe()
        self.record_view()

    def frame_for(self, model: Classifier) -> None:
        """Show the images as a trained model expects them, where the config leaves that open."""
        self.datamodule, self._assumptions = self.datamodule.framed_for(model), model.assumptions
        self.record_view()

    def record_view(self) -> None:
        """Make the config say at which size, and with which crop, the images are seen."""
        data, spec = self.datamodule, self.config.data
        if isinstance(data, Grid):
            data, spec = data.source, spec.get("init_args.source", spec)
        for name, value in data.resolved_options.items():
            if f"init_args.{name}" in spec:
                spec.init_args[name] = value

    @property
    def settings(self) -> dict[str, Any]:
        """The resolved config."""
        return {k: v for k, v in self.parser.resolved(self.config).items() if k != "evaluation"}

    @property
    def run_dir(self) -> Path | None:
        """The folder that the user asked for."""
        return Path(self.config.run_dir).expanduser() if self.config.run_dir else None

    @property
    def parents(self) -> list[Path]:
        """Where other runs are looked for; new ones go in the first."""
        root = Path(self.config.trainer.default_root_dir or "runs").expanduser()
        return [root] if self.run_dir is None else [root, self.run_dir.parent]

    @property
    def run_name(self) -> str:
        """A name for a new run's folder."""
        parts = [self.name] * (self.name != "fit")
        parts += [self.method.__name__, type(self.datamodule).__name__]
        seeded = self.config.seed_everything is not False
        return "-".join([*parts, *[f"seed{self.config.seed_everything}"] * seeded]).lower()

    @property
    def devices(self) -> int:
        """How many processes the trainer will have, which ``auto`` leaves to the machine."""
        trainer = self._bare_trainer()
        return trainer.num_devices * trainer.num_nodes

    @property
    def device(self) -> torch.device:
        """Where this process will work."""
        return self._bare_trainer().strategy.root_device

    def _bare_trainer(self) -> Trainer:
        options = {name: self.config.trainer[name] for name in (*_HARDWARE, "plugins")}
        options = self.parser.build_trainer_options(Namespace(options))
        plugins = with_environment(options)
        options["plugins"] = [one for one in plugins if isinstance(one, ClusterEnvironment)]
        return Trainer(**options, logger=False, enable_checkpointing=False)

    def wanted(self) -> Wanted:
        """Return the run that this command makes. Call it once the earlier stage is resolved."""
        config = self.settings
        settings = settings_by_content(config)
        classes = [config["model"], config["data"], config["trainer"] | {"logger": None}]
        contents, defaults = self.data_facts["contents"], at_default(config, settings)
        spec = RunSpec(settings, contents, self.devices, user_sources(classes), defaults)
        weights = {}
        for name in filter(None, (self.method.earlier_stage, *self.method.weight_arguments)):
            source = Path(self.config.model.init_args[name] or "").expanduser()
            file = Run(source).best if source.name and source.is_dir() else source
            if file.is_file():
                weights[f"model.{name}"] = file
        return Wanted(spec, self.datamodule, weights)

    def new_model(self, config: Namespace | None = None, **extra: Any) -> Method:
        """Build the untrained model of this config, or of another, for this data."""
        from_data = {name: getattr(self.datamodule, name) for name in FROM_DATA}
        method = self.parser.build(config or self.config, "model", **from_data, **extra)
        if isinstance(method, PostHoc) and self._assumptions:
            # A size that was only assumed is not known any better for coming through the data.
            method.model.assumptions = self._assumptions
        return method

    def resolve_stage(self, train: bool) -> None:
        """Replace the earlier stage's name by the path of its checkpoint.

        Args:
            train: Whether to train a stage that has no finished run, or raise ``NotTrainedError``.
        """
        argument = self.method.earlier_stage
        source = self.config.model.init_args[argument] if argument else ""
        if not isinstance(source, str):
            raise InputError(f"Give {argument} as a checkpoint, a run folder or a config.")
        if argument and is_config(source):
            source = self._stage_run(argument, source, train)
        elif self.config.earlier_stage:
            if any(arg.startswith("--earlier_stage") for arg in self.args):
                raise InputError(
                    "earlier_stage changes a stage that is named by a config, and this run has "
                    "none. Leave it out."
                )
            rank_zero_print(
                "No stage is named by a config, so the config's earlier_stage does not apply."
            )
        if argument and source:
            arguments = self.config.model.init_args
            arguments[argument] = self.method.stage_source(source)
            given = self.datamodule.given_view
            if issubclass(self.method, PostHoc) and not given.keys() >= {"image_size", "resize"}:
                size = given.get("image_size")
                options = arguments.get("classifier_options")
                self.frame_for(explained_classifier(arguments[argument], size, options))
        self.config.earlier_stage = {}

    def earlier(self, name: str) -> "Experiment":
        """Return the command that trains this config as an earlier stage of this run."""
        return Experiment("fit", stage_arguments(name, self.settings), is_stage=True)

    def stage_run(
        self, name: str, stage: "Experiment", train: bool, rehearse: Callable[[], object]
    ) -> Run:
        """Return the finished run of an earlier stage.

        Args:
            name: Its config, as the user named it.
            stage: The command that would train it.
            train: Whether to train it if it has no finished run.
            rehearse: Called before that, so that a wrong option does not wait for it to end.

        Raises:
            NotTrainedError: It has no finished run, and is not to be trained.
        """
        stage.resolve_stage(train)
        found = Stage(name, stage.settings, stage.wanted(), self.parents)
        if (run := found.finished()) is not None:
            rank_zero_print(f"Reusing {run.folder}, a finished run with the settings of {name}.")
        elif train:
            rehearse()
            run = found.train_once()
        else:
            raise NotTrainedError(f"No finished run in {self.parents[0]} is that of {name}.")
        self._set_seed()
        return run

    def _stage_run(self, argument: str, name: str, train: bool) -> Path:
        stage, needed = self.earlier(name), self.method.earlier_method
        if not issubclass(stage.method, needed):
            raise InputError(
                f"{argument} is {name}, which does not train {needed.__name__}. Name a config "
                "that does."
            )
        run = self.stage_run(
            name, stage, train, lambda: self.new_model(None, **{argument: stage.new_model()})
        )
        return run.folder
