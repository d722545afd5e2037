"""The LightningCLI subclass: from a command line to a data module, a model and a trainer."""

import re
import sys
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_xai.cli.checkpointing import run_checkpoints
from lightning_xai.cli.configs import SUFFIXES
from lightning_xai.cli.console import EpochLines, say
from lightning_xai.cli.folders import find_finished, fingerprint
from lightning_xai.cli.main import COMMANDS
from lightning_xai.cli.parser import FROM_DATA, Parser, option_values, with_default_config
from lightning_xai.cli.stages import Stage
from lightning_xai.cli.tracking import as_list, place_wandb
from lightning_xai.core import CheckpointError, InputError
from lightning_xai.data import ImageDataModule
from lightning_xai.evaluation import CurveLog, ImageRecords, ImportancePictures
from lightning_xai.methods import EA, IA, Method
from lightning_xai.methods.checkpoints import AtomicCheckpointIO, checkpoint_file
from lightning_xai.methods.class_paths import import_modules, import_subclass
from lightning_xai.methods.importance.base import ImportanceMethod
from lightning_xai.results import CSVLog, Run

_PREVIEW_IMAGES = 8


class Command(LightningCLI):
    """One call of ``fit``, ``validate``, ``test`` or ``predict``.

    Constructing it parses the options and builds the data. The model and the trainer are built on
    request, because they depend on an earlier stage and on the run's folder.

    Args:
        name: The command.
        args: Its options.
    """

    parser: Parser
    datamodule: ImageDataModule

    def __init__(self, name: str, args: list[str]) -> None:
        self.name = name
        self.args = args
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
                "description": COMMANDS[name],
                "allow_abbrev": False,
            },
            args=with_default_config(args),
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add the trainer, the data, and the model without what it takes from the data."""
        parser.add_subclass_arguments(Method, "model", required=True, skip=set(FROM_DATA))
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

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Parse, with configs found by name."""
        self.config = self.parser.parse(args)
        import_modules(as_list(self.config.imports))

    def _parse_ckpt_path(self) -> None:
        """Do nothing. Lightning lets a checkpoint overrule the command line and import classes."""

    def instantiate_classes(self) -> None:
        """Build the data, and find what is wrong with it before anything is written."""
        self.method = import_subclass(self.config.model.class_path, Method)
        self.datamodule = self.parser.build(self.config, "data")
        self.datamodule.prepare_data()
        self.datamodule.setup(self.name)
        self.data_facts = self.datamodule.describe()

    @property
    def settings(self) -> dict[str, Any]:
        """The resolved config."""
        return self.parser.resolved(self.config)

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

    def new_model(self) -> Method:
        """Build the untrained model, training its earlier stage first if need be."""
        self._resolve_stage(train=True)
        return self._build_model(self.config)

    def trained_model(self) -> Method:
        """Load the model from its checkpoint. Options on the command line replace its settings."""
        source = checkpoint_file(self.config.ckpt_path or self._trained_run().folder)
        self.config.ckpt_path = str(source.resolve())
        wanted = self.settings["model"].get("init_args", {})
        if self.method.earlier_stage:
            del wanted[self.method.earlier_stage]
        flags = re.findall(r"^--model\.(?:init_args\.)?(\w+)", "\n".join(self.args), re.MULTILINE)
        model = self.method.load_from_checkpoint(
            source, **{k: wanted[k] for k in flags if k in wanted}
        )
        for name, value in wanted.items():
            stored = model.hparams.get(name, value)
            stored = list(stored) if isinstance(stored, tuple) else stored
            if stored != value:
                self.config.model.init_args[name] = stored
                if name != "pretrained":
                    say(f"Using the checkpoint's {name}, {stored}, where the config has {value}.")
        self._require_same_data(model, source)
        return model

    def new_trainer(self, run: Run, model: Method, resumed_step: int = 0) -> Trainer:
        """Build a trainer that keeps everything in the run's folder."""
        config = self.config.trainer.clone()
        if config.enable_checkpointing is False and self.name == "fit":
            raise InputError("fit ends by testing its best checkpoint. Leave checkpointing on.")
        place_wandb(config, run)
        try:
            options = self.parser.instantiate(Namespace(trainer=config)).trainer.as_dict()
            callbacks = [*as_list(options["callbacks"]), *self._callbacks(run, model)]
            if options["enable_progress_bar"] is None and not sys.stdout.isatty():
                options["enable_progress_bar"] = False
                callbacks.append(EpochLines())
            options |= {
                "callbacks": callbacks,
                "default_root_dir": run.folder,
                "enable_model_summary": bool(options["enable_model_summary"]),
                "logger": [CSVLog(run.folder, resumed_step), *as_list(options["logger"])],
                "plugins": [*as_list(options["plugins"]), AtomicCheckpointIO()],
            }
            return Trainer(**options)
        except (MisconfigurationException, ValueError, TypeError) as error:
            raise InputError(f"The trainer's options cannot be used: {error}") from None

    def _callbacks(self, run: Run, model: Method) -> list[Callback]:
        callbacks: list[Callback] = [ImageRecords(run, self.datamodule.class_names)]
        if isinstance(model, ImportanceMethod):
            callbacks.append(ImportancePictures(run, self.datamodule.preview(_PREVIEW_IMAGES)))
        if isinstance(model, IA | EA):
            callbacks.append(CurveLog(run))
        if self.name == "fit":
            callbacks += run_checkpoints(run, model.monitor)
        return callbacks

    def _build_model(self, config: Namespace, **extra: Any) -> Method:
        from_data = {name: getattr(self.datamodule, name) for name in FROM_DATA}
        return self.parser.build(config, "model", **from_data, **extra)

    def _resolve_stage(self, train: bool) -> None:
        """Replace the earlier stage's name by the path of its checkpoint, if it has one."""
        argument = self.method.earlier_stage
        source = self.config.model.init_args[argument] if argument else None
        if argument and not isinstance(source, str):
            raise InputError(f"Give {argument} as a checkpoint, a run folder or a config.")
        if argument and source and source.lower().endswith(SUFFIXES):
            digest = self.data_facts["digest"]
            stage = Stage.resolve(self.parser, source, self.settings, digest, self.parents)
            needed = self.method.earlier_method
            if not issubclass(import_subclass(stage.config.model.class_path, Method), needed):
                raise InputError(
                    f"{argument} is {source}, which does not train {needed.__name__}. Name a "
                    "config that does."
                )
            run = stage.finished()
            if run is not None:
                say(f"Reusing {run.folder}, a finished run with the settings of {source}.")
            elif train:
                # A wrong option of this stage should not wait for the earlier one to end.
                self._build_model(self.config, **{argument: self._build_model(stage.config)})
                run = stage.train_once()
                self._set_seed()
            else:
                return
            source, self.config.earlier_stage = str(run.folder), {}
        if self.config.earlier_stage:
            raise InputError(
                "earlier_stage changes a stage that is named by a config, and this run has none. "
                "Leave it out."
            )
        if argument and source:
            self.config.model.init_args[argument] = str(checkpoint_file(source).resolve())

    def _trained_run(self) -> Run:
        """Return the run that the command line points at, or the one that has its settings."""
        configs = option_values(self.args, "--config", "-c")
        beside = [
            Path(name).expanduser().parent for name in configs if name.endswith("config.yaml")
        ]
        for folder in (self.run_dir, *beside):
            if folder is not None and Run(folder).best.is_file():
                return Run(folder)
        self._resolve_stage(train=False)
        run = find_finished(fingerprint(self.settings, self.data_facts["digest"]), self.parents)
        if run is None:
            raise InputError(
                f"{self.name} needs trained weights, and no finished run in {self.parents[0]} has "
                "these settings. Give a checkpoint or run folder with --ckpt_path, or run fit."
            )
        say(f"Using {run.folder}, a finished run with these settings.")
        return run

    def _require_same_data(self, model: Method, source: Path) -> None:
        size, names = self.datamodule.image_size, model.model.class_names or ()
        if model.model.image_size and model.model.image_size != (size, size):
            trained = model.model.image_size[0]
            raise CheckpointError(
                f"{source} was trained on images of {trained} pixels, and these have {size}. Set "
                f"--data.image_size {trained}."
            )
        unnamed = tuple(map(str, range(self.datamodule.num_classes)))
        if names not in (tuple(self.datamodule.class_names), unnamed):
            raise CheckpointError(
                f"{source} was trained on other classes: {len(names)}, from {names[0]!r}, where "
                f"the data has {len(unnamed)}, from {self.datamodule.class_names[0]!r}. Use the "
                "config.yaml of the run that wrote it."
            )
