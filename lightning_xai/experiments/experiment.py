"""The LightningCLI subclass: from options to data, a model, a run's folder and a Trainer."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_xai.core import Classifier, InputError, Task
from lightning_xai.core.files import is_config
from lightning_xai.core.hardware import Speed
from lightning_xai.data import Grid, ImageDataModule
from lightning_xai.data.datasets.planted.base import PaintedDataModule
from lightning_xai.experiments.configs import as_list, option_values
from lightning_xai.experiments.console import is_first_rank, rank_zero_print
from lightning_xai.experiments.parser import FROM_DATA, Parser
from lightning_xai.experiments.runs import (
    NETWORK,
    PlannedRun,
    describe_hardware,
    new_run,
    open_run,
    require_unused,
    run_to_resume,
    spec_of_config,
)
from lightning_xai.experiments.stages import NotTrainedError, stage_arguments, train_stage
from lightning_xai.experiments.stored_configs import confine, with_stored_config
from lightning_xai.experiments.tracking import place_wandb, tracked
from lightning_xai.experiments.trainer import (
    StopSignals,
    bare_trainer,
    launched_outside,
    require_all_processes,
    trainer_in_run,
)
from lightning_xai.methods import Method, PostHoc
from lightning_xai.methods.class_paths import import_modules, import_subclass, trusting
from lightning_xai.methods.loading import explained_classifier, hides_contents, network_hash
from lightning_xai.models.loading.model_files import file_kind
from lightning_xai.results import Run

# DDP runs the whole command again for each further rank, which must find the same folder.
_RUN_VARIABLE = "LIGHTNING_XAI_RUN_DIR"


class Experiment(LightningCLI):
    """One call of ``fit``, ``validate``, ``test`` or ``predict``, and the base of ``evaluate``.

    Constructing it parses the options and builds the data. The model and the trainer come later,
    because they depend on an earlier stage and on the run's folder.

    Args:
        name: The command.
        args: Its options.
        is_stage: Whether it only describes a run that another command needs.
        description: The first sentence of its help.
    """

    needs_model = True

    parser: Parser
    datamodule: ImageDataModule
    _assumptions: tuple[str, ...] = ()

    def __init__(
        self, name: str, args: list[str], is_stage: bool = False, description: str = ""
    ) -> None:
        self.name = name
        self.is_stage = is_stage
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
                "description": description,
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
            help="Modules of your own whose classes or functions a stored run names.",
        )
        parser.add_argument(
            "--trust_code",
            action="store_true",
            help="Let the classifier that you name be a file that can run code: torch.export, "
            "TorchScript or a pickle.",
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
        for holder in self._classifier_holders() if self.config.trust_code else ():
            if file_kind(holder.get("classifier")) not in (None, "onnx"):
                options = holder.get("classifier_options") or {}
                holder.classifier_options = {**options, "trust_code": True}

    def _classifier_holders(self) -> list[Namespace]:
        """Return the parts of the config that may have a ``classifier`` and its options."""
        parts = (self.config.get(key) for key in ("evaluation", "model.init_args"))
        return [part for part in parts if isinstance(part, Namespace)]

    def trusting_config(self) -> AbstractContextManager[None]:
        """Return a context in which checkpoints may use the code that the user's config names."""
        sources = []
        for holder in self._classifier_holders():
            is_trusted = (holder.get("classifier_options") or {}).get("trust_code") is True
            if is_trusted or not file_kind(holder.get("classifier")):
                sources.append(holder.get("classifier"))
        return trusting(sources, True, as_list(self.config.imports))

    def _parse_ckpt_path(self) -> None:
        """Do nothing. Lightning lets a checkpoint overrule the command line and import classes."""

    def instantiate_classes(self) -> None:
        """Build the data, and find what is wrong with it before anything is written."""
        self.method = import_subclass(self.config.model.class_path, Method)
        self._set_up(self.parser.build(self.config, "data"))

    def read_labels_for(self, task: Task) -> None:
        """Read the labels as a trained model did, where a table allows several readings."""
        if (data := self.datamodule.for_task(task)) is not self.datamodule:
            self._set_up(data)

    def _set_up(self, data: ImageDataModule) -> None:
        self.datamodule = data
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
        while isinstance(data, Grid | PaintedDataModule):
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

    def bare_trainer(self) -> Trainer:
        """Return a Trainer that tells which devices there are, which ``auto`` leaves open."""
        names = ("accelerator", "devices", "num_nodes", "plugins")
        options = Namespace({name: self.config.trainer[name] for name in names})
        return bare_trainer(self.parser.build_trainer_options(options))

    def planned(self) -> PlannedRun:
        """Return the run that this makes. Call it once the earlier stage is resolved."""
        settings, trainer = self.settings, self.bare_trainer()
        devices = trainer.num_devices * trainer.num_nodes
        arguments, sources = self.config.model.get("init_args", {}), {}
        if issubclass(self.method, PostHoc) and hides_contents(arguments["classifier"]):
            options = arguments.get("classifier_options")
            model = explained_classifier(arguments["classifier"], None, options)
            sources[NETWORK] = network_hash(model)
        spec = spec_of_config(settings, self.data_facts["contents"], devices, **sources)
        weights = {}
        for name in filter(None, (self.method.earlier_stage, *self.method.weight_arguments)):
            source = Path(self.config.model.init_args[name] or "").expanduser()
            file = Run(source).best if source.name and source.is_dir() else source
            if file.is_file():
                weights[f"model.{name}"] = file
        parts = [self.method.__name__, type(self.datamodule).__name__]
        if self.name != "fit":
            parts.insert(0, self.name)
        if self.config.seed_everything is not False:
            parts.append(f"seed{self.config.seed_everything}")
        name = "-".join(parts).lower()
        return PlannedRun(self.name, name, settings, spec, self.datamodule, weights)

    def resumes_run_dir(self) -> bool:
        """Return whether ``--run_dir`` holds a run to resume. Other content there is refused."""
        if self.run_dir is None:
            return False
        resumed = self.config.resume and Run(self.run_dir).config.is_file()
        if not resumed and is_first_rank():
            remedy = "Give another --run_dir, or add --resume to continue the run that is there."
            require_unused(self.run_dir, remedy)
        return resumed

    @contextmanager
    def in_run(
        self,
        planned: PlannedRun,
        fits: Callable[[Run], bool] | None = None,
        parent: Path | None = None,
    ) -> Iterator[tuple[Run, bool]]:
        """Open the run's folder, and yield it with whether it holds a run that is resumed.

        Args:
            planned: Names a new folder.
            fits: Tells which runs could be resumed, if no ``--run_dir`` names one.
            parent: A folder in which to make a new one, whatever ``--run_dir`` says.
        """
        folder, resumed = (None, False) if parent else (self.run_dir, self.resumes_run_dir())
        if not is_first_rank():
            if inherited := os.environ.get(_RUN_VARIABLE):
                resumed = self.config.resume = Run(Path(inherited)).config.is_file()
            yield Run(Path(inherited or str(self.run_dir))), resumed
            return
        parent = parent or self.parents[0]
        if folder is None and fits and (found := run_to_resume(parent, self.config.resume, fits)):
            folder, resumed, self.config.resume = found.folder, True, True
        run = Run(folder) if folder else new_run(parent, planned.name)
        with open_run(run, resumed):
            os.environ[_RUN_VARIABLE] = str(run.folder)
            try:
                yield run, resumed
            finally:
                del os.environ[_RUN_VARIABLE]

    def trainer_options(self, planned: PlannedRun, run: Run) -> dict[str, Any]:
        """Return the user's arguments of the Trainer, with their loggers set up for this run."""
        config = self.config.trainer.clone()
        place_wandb(config, run, planned)
        return self.parser.build_trainer_options(config)

    @contextmanager
    def running(
        self,
        planned: PlannedRun,
        run: Run,
        options: dict[str, Any],
        callbacks: list[Callback],
        resumed_step: int = 0,
    ) -> Iterator[tuple[Trainer, dict[str, float]]]:
        """Yield a Trainer whose loggers are open, and a dict for the run's final metrics."""
        trainer = trainer_in_run(options, run, [*callbacks, StopSignals()], resumed_step)
        require_all_processes(trainer)
        with tracked(trainer, planned.settings) as metrics:
            rank_zero_print(f"Running in {run.folder}, on {describe_hardware(trainer)}.")
            yield trainer, metrics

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
            if issubclass(self.method, PostHoc):
                size = self.datamodule.given_view.get("image_size")
                options = arguments.get("classifier_options")
                self.frame_for(explained_classifier(arguments[argument], size, options))
        self.config.earlier_stage = {}

    def earlier(self, name: str) -> "Experiment":
        """Return the command that trains this config as an earlier stage of this run."""
        return Experiment("fit", stage_arguments(name, self.settings), is_stage=True)

    def stage_run(
        self, name: str, stage: "Experiment", train: bool, precheck: Callable[[], object]
    ) -> Run:
        """Return the finished run of an earlier stage.

        Args:
            name: Its config, as the user named it.
            stage: The command that would train it.
            train: Whether to train it if it has no finished run.
            precheck: Called before that, so that a wrong option does not wait for it to end.

        Raises:
            NotTrainedError: It has no finished run, and is not to be trained.
        """
        stage.resolve_stage(train)
        planned = stage.planned()
        if (run := planned.finished(self.parents)) is not None:
            rank_zero_print(f"Reusing {run.folder}, a finished run with the settings of {name}.")
        elif train:
            precheck()
            run = train_stage(name, planned, self.parents)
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
