"""Run a ``lightning_xai`` command, then print its seconds and peak bytes as a line of JSON."""

import json
import resource
import sys
import time
from importlib import import_module
from pathlib import Path

from lightning_xai.cli.main import main


def peak_memory() -> int:
    """Return the most bytes that this process has held."""
    # On Linux, getrusage would start from the peak of the parent process.
    if (status := Path("/proc/self/status")).is_file():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    import_module(f"lightning_xai.cli.{'explain' if sys.argv[1] == 'explain' else 'runs'}")
    started = time.perf_counter()
    exit_status = main(sys.argv[1:])
    print(json.dumps({"seconds": time.perf_counter() - started, "peak": peak_memory()}))
    sys.exit(exit_status)
