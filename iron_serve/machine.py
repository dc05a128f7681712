"""What this machine gives the process: cores and memory."""

import math
from contextlib import suppress
from pathlib import Path

import psutil

from iron_serve.errors import StartupError

CPU_LIMIT, MEMORY_LIMIT = Path("/sys/fs/cgroup/cpu.max"), Path("/sys/fs/cgroup/memory.max")
SERVER_BYTES = 600 * 2**20  # beside the weights: Gemma's tokenizer, a step's buffers, and the program itself


def default_threads() -> int:
    """One thread for each physical core that this process may use. SMT siblings share the vector units."""
    limits = [psutil.cpu_count(logical=False) or psutil.cpu_count() or 1]
    with suppress(AttributeError):  # macOS has no affinity
        limits.append(len(psutil.Process().cpu_affinity()))
    with suppress(OSError, ValueError):  # no container, or one whose quota is "max"
        quota, period = CPU_LIMIT.read_text(encoding="ascii").split()
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def total_memory() -> int:
    with suppress(OSError, ValueError):  # no container, or one whose limit is "max"
        return min(psutil.virtual_memory().total, int(MEMORY_LIMIT.read_text(encoding="ascii")))
    return psutil.virtual_memory().total


def require_memory(weight_bytes: int) -> None:
    """Refuse a model that would make the machine swap."""
    needed, free = weight_bytes + SERVER_BYTES, min(psutil.virtual_memory().available, total_memory())
    if needed > free:
        raise StartupError(
            f"the model needs {needed / 2**30:.1f} GiB of memory, but only {free / 2**30:.1f} GiB is free. "
            "Close other programs, or choose a smaller model or fewer --bits"
        )
