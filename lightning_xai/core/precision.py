"""Making float32 mean float32, where hardware would round it to TF32 or bfloat16."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def full_float32() -> Iterator[None]:
    """Keep every bit in convolutions and matrix products, and then restore the caller's settings.

    By default cuDNN keeps ten bits, which turns a deep network's gradient by many degrees. torch
    has an old and a new set of switches, and refuses to read the old while they disagree. Both
    are set here.

    Example:
        >>> with full_float32():
        ...     torch.backends.cudnn.allow_tf32
        False
    """
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    operations = cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.conv, mkldnn.rnn, mkldnn.matmul
    before = [operation.fp32_precision for operation in operations]

    def set_all() -> None:
        for operation in operations:
            operation.fp32_precision = "ieee"

    set_all()
    matmul = torch.get_float32_matmul_precision()
    try:
        allowed = cudnn.allow_tf32
    except RuntimeError:  # It disagrees with the new switches.
        allowed = True
    try:
        cudnn.allow_tf32 = False
        torch.set_float32_matmul_precision("highest")
        set_all()
        yield
    finally:
        cudnn.allow_tf32 = allowed
        torch.set_float32_matmul_precision(matmul)
        for operation, value in zip(operations, before, strict=True):
            # Where it can, an operation goes on following its backend's setting. But
            # cuDNN's old switch has set its operations, and must go on agreeing with them.
            if operation not in (cudnn.conv, cudnn.rnn) or operation.fp32_precision != value:
                operation.fp32_precision = "none"
            if operation.fp32_precision != value:
                operation.fp32_precision = value
