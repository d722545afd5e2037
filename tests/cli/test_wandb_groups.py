from pathlib import Path

import pytest
import wandb

from tests.cli.shorthand import EA, IA, summary
from tests.cli.wandb_files import offline_runs

LOGGED = ["--config=wandb.yaml", "--trainer.limit_test_batches=0"]


@pytest.mark.usefixtures("stages_in_process")
def test_seeds_share_a_group_though_their_stages_differ(run):
    plan = ["--evaluation.images=1", "--evaluation.metrics=[pointing_game]"]
    for seed in (0, 1):
        args = [*EA[1:], *LOGGED, *plan, f"--seed_everything={seed}"]
        run("evaluate", *args, "--earlier_stage.trainer.limit_test_batches=0")
    wandb.teardown()
    runs = {found.run.display_name: found for found in offline_runs(Path("runs"))}
    for kind in ("ia", "ea", "evaluate"):
        first, second = (runs[f"{kind}-synthetic-seed{seed}"].run for seed in (0, 1))
        assert first.run_group == second.run_group
        assert first.run_group.startswith(f"{kind}-synthetic-")
        assert first.job_type == ("evaluate" if kind == "evaluate" else "fit")
    for name, found in runs.items():
        assert summary(f"runs/{name}")["metrics"].items() <= found.summary.items()


def test_a_resumed_run_is_the_same_wandb_run_and_the_users_group_stands(run):
    run(*IA, *LOGGED, "--run_dir=a")
    Path("a/summary.json").unlink()
    # Offline, W&B names a folder by the second and the id.
    (folder,) = Path("a/wandb").glob("offline-run-*")
    folder.rename(folder.with_name("offline-run-0"))
    run(*IA, *LOGGED, "--run_dir=a", "--resume", "--trainer.logger.group=mine")
    wandb.teardown()
    first, second = (found.run for found in offline_runs(Path("a")))
    assert (second.run_id, second.run_group) == (first.run_id, "mine")
