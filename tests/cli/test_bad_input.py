import subprocess
import sys
from pathlib import Path

import pytest

from lightning_xai.core import InputError
from lightning_xai.core.configs import read_config
from lightning_xai.experiments.configs import find_config
from lightning_xai.experiments.experiment import Experiment
from tests.cli.shorthand import BRIEF, IA, contents
from tests.data.layouts import write_my_images, write_pets


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--model.patch_sise=4"], "Did you mean 'patch_size'"),
        (["--data.batchsize=4"], "Did you mean 'batch_size'"),
        (["--trainer.max_epoch=4"], "Did you mean 'max_epochs'"),
        (["--model.num_classes=4"], "takes it from the data"),
        (["--model.lr=fast"], "lr"),
        (["--model=IB"], "one of AHA, BCos, Classification, DiffMask, EA, IA, PA,"),
        (["--data=pets"], "Imagenette, KnownAnswer, OffCentre, Pets"),
        (["--data.image_size=36"], "--data.image_size 32 or 40"),
        (["--data.limit=1"], "too few images"),
        (["--data.batch_size=1"], "batch_size is 1"),
        (["--trainer.accelerator=abacus"], "abacus"),
        (["--trainer.max_epochs=-1"], "cosine schedule"),
        (["--earlier_stage.trainer.max_epochs=1"], "has none"),
        (["--config=data/pet.yaml"], "Did you mean 'data/pets.yaml'"),
        (["--config=data/pets.yaml", "--data.download=false"], "--data.root"),
        (["--trainer.val_check_interval=1000"], "val_check_interval"),
        (["--trainer.accumulate_grad_batches=0"], "accumulate_grad_batches is 0"),
        (["--seed_everything=-1"], "seed_everything is -1"),
        (["--ckpt_path=none.ckpt"], "none.ckpt"),
        (["--imports=no_such_module"], "PYTHONPATH"),
    ],
)
def test_a_bad_option_is_named_and_leaves_nothing_behind(options, words, refused):
    assert words in refused(*IA, *options)
    assert not contents(".")


def test_a_missing_config_or_command_is_explained(refused):
    assert "--config ia.yaml" in refused("fit")
    assert "Did you mean 'fit'" in refused("fitt")


def test_a_misspelt_key_in_a_file_is_named(refused):
    Path("mine.yaml").write_text("model:\n  init_args:\n    embeding_size: 4\n")
    assert "Did you mean 'embedding_size'" in refused(*IA, "--config=mine.yaml")


def test_a_partial_dataset_is_counted(refused, tmp_path):
    write_pets(tmp_path)
    for image in sorted(tmp_path.glob("*/images/*.jpg"))[:2]:
        image.unlink()
    assert "2 of the" in refused(*IA, "--config=data/pets.yaml", "--data.root=.")


@pytest.mark.parametrize("workers", [0, 1])
def test_an_unreadable_image_is_named(workers, refused, tmp_path):
    write_my_images(tmp_path)
    image = next(Path("my-images").rglob("*.jpg"))
    image.write_bytes(image.read_bytes()[: image.stat().st_size // 2])
    options = [
        "--config=data/folder.yaml",
        "--data.root=my-images",
        "--data.limit=null",
        "--data.batch_size=64",
    ]
    assert image.name in refused(*IA, *options, f"--data.num_workers={workers}")


def test_a_bad_checkpoint_is_refused_and_nothing_is_harmed(run, refused):
    run(*IA, "--run_dir=ia")
    run("fit", "--config=classifier.yaml", *BRIEF, "--run_dir=plain")
    Path("cut.ckpt").write_bytes(Path("ia/checkpoints/best.ckpt").read_bytes()[:5000])
    before = contents(".")
    for source, cause in (("cut.ckpt", "cut.ckpt"), ("plain", "of Classification, and one of IA")):
        assert cause in refused("fit", "--config=ea.yaml", *BRIEF, "--model.importance", source)
        assert cause in refused("test", "--config=ia.yaml", *BRIEF, "--ckpt_path", source)
        assert cause in refused(*IA, "--ckpt_path", source)
    assert "--data.image_size 32" in refused("test", "--ckpt_path=ia", "--data.image_size=64")
    assert contents(".") == before


def test_a_folder_that_cannot_be_made_is_explained(refused):
    Path("file").touch()
    assert "writable" in refused(*IA, "--run_dir=file/run")


def test_help_does_not_import_torch():
    code = (
        "import sys, lightning_xai.cli.main as m; m.main(['--help']); print('torch' in sys.modules)"
    )
    printed = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "explain" in printed.stdout
    assert printed.stdout.endswith("False\n")


@pytest.mark.parametrize(
    ("option", "listed"), [("--help", "--run_dir"), ("--model.help=EA", "weight_decay")]
)
def test_each_level_of_help_lists_its_options(option, listed, run):
    assert listed in run("fit", option)


CLEAN = (
    "model:\n  init_args:\n    lr: 0.001\ndata:\n  init_args:\n    root: données\n    limit: 10\n"
)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("0.001", "1e-3").encode(),
        CLEAN.replace("0.001", "1.0E-3").encode(),
        CLEAN.replace("10", "010").encode(),
        ("---\n# My run\n\n" + CLEAN.replace("\n", "  \n\n")).encode(),
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(saved):
    Path("mine.yaml").write_bytes(saved)
    assert read_config(find_config("mine.yaml")) == {
        "model": {"init_args": {"lr": 0.001}},
        "data": {"init_args": {"root": "données", "limit": 10}},
    }


@pytest.mark.parametrize("saved", ["trainer:\n  # max_epochs: 3", "data:", "model:\n  init_args:"])
def test_a_heading_with_nothing_under_it_changes_nothing(saved):
    Path("mine.yaml").write_text(saved)
    alone, overlaid = (
        Experiment("fit", ["--config=ia.yaml", *more]).settings
        for more in ([], ["-c", "mine.yaml"])
    )
    assert overlaid == alone


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (CLEAN.encode("cp1252"), "is not UTF-8"),
        (CLEAN.replace("    lr", "\tlr").encode(), "line 3, has a tab"),
        (CLEAN.replace("lr: ", "lr:\xa0").encode(), "line 3, .* no-break space"),
        ((CLEAN + "model: {}").encode(), "line 8, .*'model' is given twice"),
        (b"model: [", "not valid YAML"),
        (b"model: !!python/name:os.getcwd", "not valid YAML"),
        (b"", "no settings"),
        (b"[" * 5000, "not valid YAML"),
        (LAUGHS.encode(), "expands"),
        (b"a: &a [*a]", "expands"),
        (b"a: &a " + b"x" * 10**5 + b"\nb: [" + b"*a," * 1000 + b"]", "expands"),
        (b"a: !!bool perhaps", "not valid YAML"),
        (b"#" * (2**20 + 1), "larger"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_cannot_be_read_says_why(saved, cause):
    Path("mine.yaml").write_bytes(saved)
    with pytest.raises(InputError, match=cause):
        read_config(Path("mine.yaml"))
