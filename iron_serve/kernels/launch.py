"""Turn a Python function into a kernel that native code can call, and bind arguments to it."""

import ctypes
import inspect
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir
from numba import cfunc, types
from numba.core import cgutils
from numba.extending import register_jitable

from iron_serve.kernels import emit
from iron_serve.kernels.tiles import LINE, Bytes, Function, primitive

SCRATCH_BYTES = 1 << 20
ENTRY = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)  # arguments' address, first unit, last unit, scratch's address
_SCALARS = {int: types.int64, float: types.float32}

_kernels: dict[str, "Kernel"] = {}


class Kernel:
    """A function `(first, last, scratch, *arguments)` that does units `first` to `last` of some work.

    Units are independent, so any thread may do any of them. `scratch` is the calling thread's own. The annotations
    give the arguments' types. A kernel is compiled, or read from Numba's cache, on first use.
    """

    def __init__(self, function: Function, *variant: str) -> None:
        self.name = "_".join((function.__name__.lstrip("_"), *variant))
        self.function = register_jitable(error_model="numpy", _nrt=False)(function)
        annotations = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
        self.types = [_SCALARS.get(annotation) or get_args(annotation)[1] for annotation in annotations[3:]]
        self._record = struct.Struct("".join("f4x" if kind == types.float32 else "q" for kind in self.types))
        _kernels[self.name] = self

    @cached_property
    def compiled(self) -> Any:
        name = self.name  # Numba keys its cache on what a closure holds, so this one holds only the name

        def entry(record: int, first: int, last: int, scratch: Bytes) -> None:
            _invoke(name, record, first, last, scratch)

        entry.__qualname__ = name
        # Tiles are unrolled as written. LLVM's further unrolling is no faster, and doubles the time to compile.
        llvm.set_option("", "--unroll-runtime=false")
        return cfunc("void(CPointer(int64), int64, int64, CPointer(uint8))", cache=True, error_model="numpy")(entry)

    def bind(self, units: int, *arguments: np.ndarray | float | None, grain: int = 1) -> "Call":
        values = (value.ctypes.data if isinstance(value, np.ndarray) else value or 0 for value in arguments)
        return Call(self.compiled.address, units, grain, np.frombuffer(self._record.pack(*values), np.int64), arguments)


@dataclass(frozen=True)
class Call:
    """A kernel bound to its arguments. It can run many times, on whatever its arrays then hold."""

    entry: int
    units: int
    grain: int  # how many units run faster together than apart
    record: np.ndarray
    arguments: tuple[object, ...]  # keeps alive the arrays that `record` points into

    def run(self, scratch: np.ndarray | None = None) -> None:
        """Do all the units on this thread, without the GIL."""
        ENTRY(self.entry)(self.record.ctypes.data, 0, self.units, 0 if scratch is None else scratch.ctypes.data)


@primitive
def _invoke(typing: Any, name: Any, record: Any, first: Any, last: Any, scratch: Any) -> Any:
    kernel = _kernels[name.literal_value]
    function = typing.resolve_value_type(kernel.function)
    target = function.get_call_type(typing, (first, last, scratch, *kernel.types), {})

    def lower(context: Any, b: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        _, fields, *leading = values
        arguments = [
            emit.read(b, cgutils.gep(b, fields, index), context.get_value_type(kind))
            for index, kind in enumerate(kernel.types)
        ]
        context.get_function(function, target)(b, [*leading, *arguments])

    return types.void(name, record, first, last, scratch), lower


def aligned(shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """Return an array that starts on a cache line. Its memory is untouched until it is written."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(size + LINE, np.uint8)
    start = -raw.ctypes.data % LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def row_stride(matrix: np.ndarray) -> int:
    return int(matrix.strides[0] // matrix.itemsize)
