"""Refuse a model that would make this machine swap."""

from contextlib import suppress
from pathlib import Path

import psutil

from iron_serve.errors import StartupError

CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
SERVER_BYTES = 600 * 2**20  # beside the weights: Gemma's tokenizer, a step's buffers, and the program itself


def total_memory() -> int:
    with suppress(OSError, ValueError):  # no container, or one whose limit is "max"
        return min(psutil.virtual_memory().total, int(CGROUP_LIMIT.read_text(encoding="ascii")))
    return psutil.virtual_memory().total


def require_memory(weight_bytes: int) -> None:
    needed, free = weight_bytes + SERVER_BYTES, min(psutil.virtual_memory().available, total_memory())
    if needed > free:
        raise StartupError(
            f"the model needs {needed / 2**30:.1f} GiB of memory, but only {free / 2**30:.1f} GiB is free. "
            "Close other programs, or choose a smaller model or fewer --bits"
        )
