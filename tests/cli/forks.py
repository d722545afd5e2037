"""Commands in processes of their own, forked from one that has already imported everything."""

import multiprocessing
import os
import signal
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.distributed.distributed_c10d import _set_pg_timeout

from lightning_xai.cli.main import main
from lightning_xai.data import Synthetic
from lightning_xai.evaluation import Evaluation
from lightning_xai.explainers import Saliency
from lightning_xai.methods import Method
from lightning_xai.metrics import RegionAttribution

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and Linux's loopback")

_PRELOADED = [
    "lightning_xai.cli.runs",
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "pyarrow.parquet",
    "pytest",
]


def alone(*args, **options):
    """Run one command, and return its exit status."""
    return _finished([_started({}, commands, [args], **options)])[0]


def on_two_ranks(launcher, function, *args, **options):
    """Call a function in two processes as a launcher starts them, and return their statuses."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    return _finished(
        [_started(meeting | launcher(rank), function, *args, **options) for rank in range(2)]
    )


def torchrun(rank):
    """One machine with two devices."""
    return {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": 2, "RANK": rank, "LOCAL_RANK": rank}


def slurm(rank):
    """Two machines with one device each."""
    job = {"NTASKS": 2, "NNODES": 2, "NTASKS_PER_NODE": 1, "JOB_NAME": "test", "JOB_ID": 1}
    task = {"PROCID": rank, "NODEID": rank, "LOCALID": 0}
    return {f"SLURM_{name}": value for name, value in (job | task).items()}


def commands(lines, send=None, at_step=None, to_rank=0, whole_group=False, dies_saving=None):
    """Run each command, and keep each rank's last weights in ``ranks/``.

    The signal ``send`` arrives in the middle of the step that follows ``at_step`` finished ones.
    The process is killed half way through writing a checkpoint of the step ``dies_saving``.
    """

    def interrupt(module, _):
        if (module.global_step, module.global_rank) == (at_step, to_rank):
            for worker in multiprocessing.active_children() if whole_group else ():
                # A worker takes its parent's SIGTERM for an order to leave quietly.
                worker.kill()
            os.kill(os.getpid(), send)

    def keep(module):
        Path("ranks").mkdir(exist_ok=True)
        name = f"{Path(module.trainer.default_root_dir).name}-{module.global_rank}"
        torch.save(dict(module.named_parameters()), Path("ranks", name))

    def save(contents, stream, whole=torch.save, **options):
        whole(contents, stream, **options)
        if dies_saving and contents.get("global_step") == dies_saving:
            stream.truncate(stream.tell() // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = save
    Method.on_before_backward, Method.on_train_end = interrupt, keep
    for line in lines:
        if status := main([str(word) for word in line]):
            sys.exit(status)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()


class _Lagging(Callback):
    """Shortens DDP's timeout to a second, and holds the second rank up for longer."""

    def on_test_batch_start(self, trainer, module, batch, index):
        _set_pg_timeout(timedelta(seconds=1))
        if (trainer.global_rank, index) == (1, 1):
            time.sleep(3)


def uneven_evaluation():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 8))
    data, metrics = Synthetic(test_size=4, image_size=16), {"inside": RegionAttribution()}
    evaluation = Evaluation(model, data, {"saliency": Saliency()}, metrics, "scores")
    Trainer(accelerator="cpu", devices=2, logger=False, callbacks=[_Lagging()]).test(evaluation)


def _started(variables, function, *args, **options):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    variables = dict(os.environ) | {name: str(value) for name, value in variables.items()}
    process = context.Process(target=_enter, args=(variables, function, args, options))
    process.start()
    return process


def _enter(variables, function, args, options):
    os.environ.clear()
    os.environ.update(variables)
    # Lightning reads the rank when it is imported, which was before the fork.
    rank_zero_only.rank = int(variables.get("RANK") or variables.get("SLURM_PROCID") or 0)
    multiprocessing.set_start_method("fork", force=True)
    function(*args, **options)


def _finished(processes):
    try:
        for process in processes:
            process.join(600)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
