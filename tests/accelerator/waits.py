"""The rule for how often the host may wait for an accelerator within a batch."""

from functools import cache

from benchmarks.device_checks import DeviceChecks
from tests.accelerator.pretend import trainer_options

FEW = 6


@cache
def small_and_large(device):
    """Return checks with a number of images. The second has more of them, and more layers."""
    return [
        (DeviceChecks(device, trainer_options, tiny=True, depth=depth), images)
        for depth, images in ((1, 2), (2, 5))
    ]


def assert_fixed_and_few(small, large, most=FEW):
    """A blocking copy to the device also waits for its queue, so both kinds count."""
    first, second = (counts.syncs.total() + counts.uploads.total() for counts in (small, large))
    assert second <= first, f"The waits grow from\n{small}\nto\n{large}"
    assert first <= most, str(small)
