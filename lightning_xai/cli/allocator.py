"""Having the C library keep the memory that torch frees."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_MIB = 2**20


def keep_freed_memory() -> None:
    """Stop glibc from handing feature maps back to the system, which zeroes them for every pass.

    It holds for the whole process, so only the commands call it. A user's own tuning comes first.
    """
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if tuned or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    for size in (32 * _MIB, 256 * _MIB):  # Older versions refuse the second.
        mallopt(_MMAP_THRESHOLD, size)
    mallopt(_TRIM_THRESHOLD, 1024 * _MIB)
