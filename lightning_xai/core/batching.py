"""Filling passes through a model with the altered copies of several images, maps and metrics."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from lightning_xai.core.runner import ModelRunner


@dataclass
class _Job:
    count: int
    make: Callable[[slice], Tensor]
    read: Callable[[Tensor, slice], Tensor]
    done: int = 0
    results: list[Tensor] = field(default_factory=list)


class PassQueue:
    """Holds images back until they fill a pass. Each is made only when its pass runs.

    Args:
        runner: Bounds each pass, and lowers that bound if memory runs out.
        forward: Gives (N, C) logits for (N, 3, H, W) images.
        like: Images of the same size.
        limit: A tighter bound on each pass.
    """

    def __init__(
        self,
        runner: ModelRunner,
        forward: Callable[[Tensor], Tensor],
        like: Tensor,
        limit: int | None = None,
    ) -> None:
        self._runner, self._forward, self._like, self._limit = runner, forward, like, limit
        self._jobs: deque[_Job] = deque()

    def submit(
        self, count: int, make: Callable[[slice], Tensor], read: Callable[[Tensor, slice], Tensor]
    ) -> Callable[[], Tensor]:
        """Add some images, and run the passes that are now full.

        Args:
            count: How many images there are.
            make: Returns a range of them.
            read: Returns a row for each image in a range, from their logits.

        Returns:
            A function that runs what is left, and returns the rows of all the images.
        """
        job = _Job(count, make, read)
        self._jobs.append(job)
        while sum(one.count - one.done for one in self._jobs) >= self._batch_size():
            self._runner.retrying(self._run_pass, self._like, self._limit)
        return partial(self._result, job)

    def _batch_size(self) -> int:
        return self._runner.batch_size_for(self._like, self._limit)

    def _result(self, job: _Job) -> Tensor:
        while job.done < job.count:
            self._runner.retrying(self._run_pass, self._like, self._limit)
        if len(job.results) > 1:
            job.results = [torch.cat(job.results)]
        return job.results[0]

    def _run_pass(self, room: int) -> None:
        parts = []
        for job in self._jobs:
            if taken := min(job.count - job.done, room):
                parts.append((job, slice(job.done, job.done + taken)))
                room -= taken
        images = [job.make(rows) for job, rows in parts]
        logits = self._forward(images[0] if len(images) == 1 else torch.cat(images))
        pairs = zip(parts, logits.split([len(part) for part in images]), strict=True)
        # Nothing is marked as done until all has succeeded, so that the pass can be tried again.
        results = [job.read(own, rows) for (job, rows), own in pairs]
        for (job, rows), result in zip(parts, results, strict=True):
            job.results.append(result)
            job.done = rows.stop
        while self._jobs and self._jobs[0].done == self._jobs[0].count:
            self._jobs.popleft()
