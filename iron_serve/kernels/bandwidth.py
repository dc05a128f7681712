"""How fast the pool's threads can read memory: the ceiling for decode."""

import time

import numpy as np

from iron_serve.kernels.launch import Call, Kernel
from iron_serve.kernels.pool import Pool, Program
from iron_serve.kernels.tiles import Bytes, Floats, load, maximum, row_max, store

STREAMS = 4  # read side by side, since one alone draws less from memory than a matmul does
RUN = 2**18  # floats in each stream of a unit
LANES = 16  # a cache line


def read_bandwidth(pool: Pool, size: int = 2**29) -> float:
    """Return the best bytes a second of several passes."""
    memory = np.ones(size // 4, np.float32)
    return max(read_rate(pool, memory) for _ in range(7))


def read_rate(pool: Pool, memory: np.ndarray) -> float:
    """Return the bytes a second of one pass over the memory's whole units."""
    peaks = np.empty(memory.nbytes // (4 * STREAMS * RUN), np.float32)
    program = Program([[find_peaks(memory, peaks)]])
    started = time.perf_counter()
    pool.run(program)
    return len(peaks) * 4 * STREAMS * RUN / (time.perf_counter() - started)


def find_peaks(memory: np.ndarray, out: np.ndarray) -> Call:
    """out = the largest float of each unit, which takes reading them all"""
    return _find_peaks.bind(len(out), memory, out)


@Kernel
def _find_peaks(first: int, last: int, _: Bytes, memory: Floats, out: Floats) -> None:
    for unit in range(first, last):
        runs = memory + unit * STREAMS * RUN
        peak = load(runs, LANES)
        for i in range(0, RUN, LANES):
            for stream in range(STREAMS):
                peak = maximum(peak, load(runs + stream * RUN + i, LANES))
        store(out + unit, row_max(peak))
