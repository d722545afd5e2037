"""The rule for how often the host may wait for an accelerator within a batch."""

from contextlib import ExitStack
from functools import cache

from lightning.pytorch import Callback

from benchmarks.device_checks import DeviceChecks
from tests.accelerator.pretend import counting, trainer_options

FEW = 6


@cache
def small_and_large(device):
    """Return checks with a number of images. The second has more of them, and more layers."""
    return [
        (DeviceChecks(device, trainer_options, tiny=True, depth=depth), images)
        for depth, images in ((1, 2), (2, 5))
    ]


def difference(device, check, *args, **settings):
    """Return the result of one of the checks against the CPU."""
    return getattr(small_and_large(device)[0][0], check)(*args, **settings)


def second_call(work, *args, **kwargs):
    """Return the counts of a call, after one that has set the model up."""
    work(*args, **kwargs)
    with counting() as counts:
        work(*args, **kwargs)
    return counts


class CountLastBatches(Callback):
    """Counts within each batch, so that the last one's count is left: the first sets things up."""

    def __init__(self):
        self.counts, self.stack = {}, ExitStack()

    def start(self, trainer, *args):
        self.counts[trainer.state.stage.value] = self.stack.enter_context(counting())

    def end(self, *args):
        self.stack.close()

    on_train_batch_start = on_test_batch_start = on_predict_batch_start = start
    on_train_batch_end = on_test_batch_end = on_predict_batch_end = end


def assert_fixed_and_few(small, large, most=FEW):
    """A blocking copy to the device also waits for its queue, so both kinds count."""
    first, second = (counts.syncs.total() + counts.uploads.total() for counts in (small, large))
    print(f"{first} and {second} waits")
    assert second <= first, f"The waits grow from\n{small}\nto\n{large}"
    assert first <= most, str(small)
