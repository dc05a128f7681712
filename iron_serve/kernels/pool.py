"""Threads that run a whole list of kernel calls without Python or the GIL."""

import ctypes
import platform
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from iron_serve.kernels import emit
from iron_serve.kernels.launch import SCRATCH_BYTES, Call, Kernel, aligned
from iron_serve.kernels.tiles import Bytes, Longs, lowered, primitive

# A program's table has a row for each call. Units are numbered through the whole program.
FIELDS = 6
ADDRESS, RECORD, START, END, AFTER, GRAIN = range(FIELDS)
CLAIMED, DONE = 0, 16  # the two counters of a run, on separate cache lines
SPINS_PER_YIELD = 256  # the thread being waited for may need this very core

if sys.platform == "win32":
    _yield_core = ctypes.windll.kernel32.SwitchToThread
else:
    _yield_core = ctypes.CDLL(None).sched_yield
_YIELD = ctypes.cast(_yield_core, ctypes.c_void_p).value


class Program:
    """Stages that run one after another. The calls within a stage are independent."""

    def __init__(self, stages: Sequence[Sequence[Call]]) -> None:
        self._stages = stages  # owns what the table points to
        rows, self.units = [], 0
        for stage in stages:
            after = self.units
            for call in stage:
                start, self.units = self.units, self.units + call.units
                rows.append((call.entry, call.record.ctypes.data, start, self.units, after, call.grain))
        self.table = np.array(rows, np.int64)


class Pool:
    """The caller and `threads - 1` helpers, which sleep between programs."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._helpers = ThreadPoolExecutor(threads, "kernels")
        self._scratch = aligned((threads, SCRATCH_BYTES), np.uint8)
        self._busy = threading.Lock()

    def run(self, program: Program) -> None:
        counters = np.zeros(2 * DONE, np.int64)
        call = _WORK.bind(program.units, program.table, counters, self.threads, _YIELD)
        # A helper that wakes late finds its run finished and touches no scratch, so nobody waits for it.
        with self._busy:
            for scratch in self._scratch[1:]:
                self._helpers.submit(call.run, scratch)
            call.run(self._scratch[0])


def _work(_: int, units: int, scratch: Bytes, call: Longs, counters: Longs, threads: int, os_yield: int) -> None:
    """Claim units in order, in shrinking shares, so that fast and slow cores finish a stage together."""
    spins = 0
    while True:
        first, done = _read(counters + CLAIMED), _read(counters + DONE)
        if done == units:
            return
        while first < units and first >= call[END]:
            call = call + FIELDS
        if first == units or done < call[AFTER]:
            spins += 1
            _pause()
            if spins % SPINS_PER_YIELD == 0:
                _call_plain(os_yield)
            continue
        spins = 0
        grain = max(1, min(call[GRAIN], (call[END] - call[START]) // threads))
        last = min(call[END], first + grain * max(1, 2 * (call[END] - first) // (3 * threads * grain)))
        if _swap(counters + CLAIMED, first, last):
            _call_kernel(call[ADDRESS], call[RECORD], first - call[START], last - call[START], scratch)
            _add(counters + DONE, last - first)


_WORK = Kernel(_work)


def _emit_call(b: ir.IRBuilder, address: ir.Value, *arguments: ir.Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    b.call(b.inttoptr(address, signature.as_pointer()), arguments)


def _emit_pause(b: ir.IRBuilder) -> None:
    if platform.machine().lower() in ("x86_64", "amd64"):
        emit.call(b, "llvm.x86.sse2.pause", ir.VoidType())


def _emit_swap(b: ir.IRBuilder, counter: ir.Value, old: ir.Value, new: ir.Value) -> Any:
    return b.extract_value(b.cmpxchg(counter, old, new, "seq_cst"), 1)


_call_plain = primitive(lambda _, address: lowered(types.void, _emit_call, address))
_call_kernel = primitive(lambda _, address, w, x, y, z: lowered(types.void, _emit_call, address, w, x, y, z))
_pause = primitive(lambda _: lowered(types.void, _emit_pause))
_read = primitive(lambda _, p: lowered(types.int64, lambda b, p: b.load_atomic(p, "acquire", 8, typ=emit.I64), p))
_add = primitive(lambda _, p, n: lowered(types.int64, lambda b, p, n: b.atomic_rmw("add", p, n, "seq_cst"), p, n))
_swap = primitive(lambda _, p, old, new: lowered(types.boolean, _emit_swap, p, old, new))
