"""What must not be trusted is said wherever its figures go."""

from pathlib import Path

import timm
import torch
import wandb

import lightning_xai as lx
from lightning_xai.data import Counting
from tests.cli.shorthand import summary
from tests.cli.wandb_files import offline_runs

SMALL = [
    "--data.train_size=8",
    "--data.val_size=2",
    "--data.test_size=2",
    "--data.batch_size=8",
    "--data.image_size=48",
    "--trainer.accelerator=cpu",
]
FAILED = "DiffMask did not converge"


def times_logged(caplog):
    """Count the warnings of it since the last count."""
    count = sum(FAILED in message for message in caplog.messages)
    caplog.clear()
    return count


def test_an_unconverged_diffmask_of_bare_weights_is_marked_in_every_output(run, caplog):
    torch.save(timm.create_model("test_vit", num_classes=10, img_size=48).state_dict(), "vit.pt")
    options = '{"architecture": "test_vit"}'
    model = ["--model=DiffMask", "--model.classifier=vit.pt", "--model.classifier_options", options]
    shared = ["--data=Counting", *SMALL, "--config=wandb.yaml"]
    printed = run("fit", *model, *shared, "--trainer.max_epochs=1", "--run_dir=mask")
    caveat, assumptions = (summary("mask")[name] for name in ("caveat", "assumptions"))
    assert caveat.startswith(FAILED)
    assert printed.count(caveat) + times_logged(caplog) == 1
    assert any("mean" in sentence for sentence in assumptions)

    plan = ["classifier=vit.pt", f"classifier_options={options}", "explainers=[mask]"]
    plan = [f"--evaluation.{option}" for option in (*plan, "metrics=[deletion]")]
    printed = run("evaluate", *shared, *plan, "--run_dir=scores")
    assert f"diffmask is unreliable. {caveat}" in printed
    assert times_logged(caplog) == 1

    wandb.teardown()
    fitted, scored = offline_runs(Path())
    assert (fitted.summary["caveat"], scored.summary["caveat/diffmask"]) == (caveat, caveat)
    run("report", "mask", "--out=report")
    page = Path("report/report.html").read_text(encoding="utf-8")
    assert caveat in page
    assert "Assumptions about the model" in page

    image, data = torch.rand(3, 48, 48), Counting(test_size=2)
    for model, methods in (("mask", None), (None, "mask"), ("mask", "mask")):
        assert caveat in lx.explain(model, image, methods, progress=False).caveats.values()
        assert times_logged(caplog) == 1
    assert caveat in lx.evaluate("mask", data, "mask", "sparsity", progress=False).caveats[0]
    assert times_logged(caplog) == 1
