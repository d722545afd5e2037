"""Making every example tiny, whatever it asks for."""

import copy

import pytest
from matplotlib.figure import Figure
from PIL import Image

from lightning_xai.evaluation.pictures import Pictures
from lightning_xai.experiments.experiment import Experiment
from lightning_xai.experiments.parser import Parser
from lightning_xai.models.tracing.features import survey
from tests.cli.conftest import _own_folder_and_environment, stages_in_process  # noqa: F401
from tests.cli.test_shipped_configs import NO_REPORT, _tiny_published_models  # noqa: F401
from tests.docs.belongings import write_files

TINY = {
    "trainer.accelerator": "cpu",
    "trainer.check_val_every_n_epoch": 1,
    "trainer.max_epochs": 1,
    "trainer.num_sanity_val_steps": 0,
    "data.init_args.download": False,
    "data.init_args.image_size": 32,
    "data.init_args.limit": 4,
    "data.init_args.num_workers": 0,
    "data.init_args.test_size": 8,
    "data.init_args.train_size": 8,
    "data.init_args.val_size": 8,
    "evaluation.images": 1,
}


@pytest.fixture(scope="session")
def _files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session")
def _known():
    return {}


@pytest.fixture
def _no_repeated_work(_known, monkeypatch):
    """Build a parser, dump a config and survey an architecture once. Each outlasts a tiny run."""
    setup_parser, resolved = Experiment.setup_parser, Parser.resolved

    def once(key, function, *args):
        if key not in _known:
            _known[key] = function(*args)
        return copy.deepcopy(_known[key])

    def reused(command, *args):
        if command.name not in _known:
            setup_parser(command, *args)
            _known[command.name] = command.parser
        command.parser = _known[command.name]

    def dumped(parser, config):
        return once((parser.prog, repr(config)), resolved, parser, config)

    def surveyed(model, image, name=None):
        return once((repr(model.network), image.shape, name), survey, model, image, name)

    monkeypatch.setattr(Experiment, "setup_parser", reused)
    monkeypatch.setattr(Parser, "resolved", dumped)
    for module in ("features", "stages"):
        monkeypatch.setattr(f"lightning_xai.models.{module}.survey", surveyed)


@pytest.fixture
def _no_figures(monkeypatch):
    """Leave out the drawing that ends a run. No example changes it, and it has its own tests."""

    def blank(_, stream, **__):
        Image.new("RGB", (1, 1)).save(stream, "PNG")

    monkeypatch.setattr(Figure, "savefig", blank)
    monkeypatch.setattr(Pictures, "_draw", lambda *_: None)
    monkeypatch.setattr("lightning_xai.experiments.evaluation.write_report", lambda *_: NO_REPORT)


@pytest.fixture
def home(_files, _no_figures, _no_repeated_work, stages_in_process, monkeypatch):  # noqa: F811
    """The reader's files. Commands are shrunk once parsed, and reuse the stages found there."""
    parse, parents = Parser.parse, Experiment.parents.fget

    def shrunk(parser, args):
        config = parse(parser, args)
        for name in TINY.keys() & config.keys():
            config[name] = TINY[name]
        if config.data.class_path.endswith("Counting"):
            config.data.init_args.image_size = 24
        return config

    monkeypatch.setattr(Parser, "parse", shrunk)
    monkeypatch.setattr(Experiment, "parents", property(lambda it: [*parents(it), _files / "runs"]))
    return _files
