import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.demos.boring_classes import BoringModel
from PIL import Image

from lightning_xai.core import InputError
from lightning_xai.evaluation import ClassPictures
from lightning_xai.results import Run
from tests.methods.aha.known import squares
from tests.methods.aha.small import aha, for_rings, rings, trainer
from tests.methods.tiny import changed, state


def test_a_resumed_run_ends_with_the_whole_runs_weights(tmp_path, monkeypatch):
    class SaveFirst(Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 0:
                trainer.save_checkpoint(tmp_path / "first.ckpt")

    monkeypatch.setenv("PL_GLOBAL_SEED", "3")
    whole, resumed = for_rings(), for_rings()
    trainer(max_epochs=2, callbacks=SaveFirst()).fit(whole, rings())
    assert changed(state(whole), resumed)
    trainer(max_epochs=2).fit(resumed, rings(), ckpt_path=tmp_path / "first.ckpt")
    assert not changed(state(whole), resumed)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_two_ranks_draw_differently_and_keep_equal_weights(tmp_path):
    command = [sys.executable, "-m", "tests.methods.aha.two_ranks", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True, timeout=300)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert first["draw"] != second["draw"]
    assert first["logged"] == second["logged"]
    module = for_rings()
    assert changed(first["weights"], module)
    module.load_state_dict(first["weights"])
    assert not changed(second["weights"], module)
    for name, value in trainer().validate(module, rings(), verbose=False)[0].items():
        assert first["logged"][name] == pytest.approx(value, abs=1e-5)


def test_the_pictures_show_each_class_on_its_own_square(tmp_path):
    run, batch = Run(tmp_path), squares(1)
    trainer(callbacks=ClassPictures(run, batch)).test(aha(), rings(), verbose=False)
    with Image.open(run.figures / "maps.png") as sheet:
        red, _, blue = (torch.tensor(list(band.tobytes())) for band in sheet.split())
        redness = (red - blue).view(sheet.height, sheet.width)[4:, -164:].view(3, 164, 164)
    tiles = redness[1:, :160:10, :160:10]
    targets = aha()(batch.images).topk(2).indices[0]
    for tile, target in zip(tiles, targets, strict=True):
        assert tile[batch.masks[0, target]].float().mean() > 50
        assert tile[batch.masks[0, 1 - target]].float().mean() < 0


def test_pictures_of_a_module_that_they_cannot_draw_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"ClassPictures draws the maps of AHA.*BoringModel"):
        trainer(callbacks=ClassPictures(Run(tmp_path), squares(1))).fit(BoringModel())
