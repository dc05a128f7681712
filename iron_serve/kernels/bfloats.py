"""Copy rows between float32 and bf16. Rows may be strided, and their widths are multiples of 32."""

import numpy as np

from iron_serve.kernels.launch import Call, Kernel, row_stride
from iron_serve.kernels.numerics import from_bf16, to_bf16
from iron_serve.kernels.tiles import Bfloats, Bytes, Floats, load, store, zeros

LANES = 32


def narrow(x: np.ndarray, out: np.ndarray) -> Call:
    """out = x, rounded to nearest. Where `out` is wider, it is filled up with zeros."""
    return _narrow.bind(len(x), x, row_stride(x), x.shape[1], out, row_stride(out), out.shape[1])


@Kernel
def _narrow(
    first: int, last: int, _: Bytes, x: Floats, x_stride: int, width: int, out: Bfloats, out_stride: int, padded: int
) -> None:
    for row in range(first, last):
        for i in range(0, width, LANES):
            store(out + row * out_stride + i, to_bf16(load(x + row * x_stride + i, LANES)))
        for i in range(width, padded, LANES):
            store(out + row * out_stride + i, to_bf16(zeros(1, LANES)))


def widen(x: np.ndarray, out: np.ndarray) -> Call:
    """out = x"""
    return _widen.bind(len(x), x, row_stride(x), x.shape[1], out, row_stride(out))


@Kernel
def _widen(first: int, last: int, _: Bytes, x: Bfloats, x_stride: int, width: int, out: Floats, stride: int) -> None:
    for row in range(first, last):
        for i in range(0, width, LANES):
            store(out + row * stride + i, from_bf16(load(x + row * x_stride + i, LANES)))
