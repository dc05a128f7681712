"""Kernels that mix neighbouring rows: two convolutions, and attention over the last few. Arrays are contiguous."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from iron_serve.kernels.isa import Isa
from iron_serve.kernels.launch import SCRATCH_BYTES, Call, Kernel
from iron_serve.kernels.matmul import panel_product
from iron_serve.kernels.numerics import exp
from iron_serve.kernels.panels import BF16, PANEL, Matrix
from iron_serve.kernels.rows import LANES, capped, inverse_rms
from iron_serve.kernels.tiles import Bytes, Floats, fma, inlined, load, maximum, pointer, row_max, row_sum, store, zeros

SIDE = 3  # of `downsample`'s filters
MOST_NEARBY = 16  # a row's scores fill one vector


def downsample(isa: Isa, x: np.ndarray, filters: Matrix, norm: np.ndarray, epsilon: float, out: np.ndarray) -> Call:
    """out = relu(LayerNorm(convolution of x) * norm), with 3 x 3 filters, a stride of 2 and a border of zeros.

    x and out are [rows, columns, channels]. The bf16 filters' inputs are ordered the same way, and may be padded.
    """
    if 4 * out.shape[1] * SIDE * SIDE * x.shape[2] > SCRATCH_BYTES:
        raise ValueError(f"rows of {x.shape[1]} by {x.shape[2]} are too large")
    weights = (filters.panels, filters.panels.shape[1], norm, epsilon)
    return _downsample_kernel(isa).bind(len(out), x, *x.shape, *weights, out, *out.shape[1:])


@cache
def _downsample_kernel(isa: Isa) -> Kernel:
    product = panel_product(isa, BF16)

    def downsample(
        first: int, last: int, scratch: Bytes, x: Floats, rows: int, columns: int, channels: int,
        filters: Bytes, panel_bytes: int, norm: Floats, epsilon: float, out: Floats, places: int, outputs: int,
    ) -> None:  # fmt: skip
        windows, inputs = pointer(scratch, np.float32), SIDE * SIDE * channels
        for unit in range(first, last):
            for tap in range(places * SIDE * SIDE):
                row, column = 2 * unit + tap // SIDE % SIDE - 1, 2 * (tap // (SIDE * SIDE)) + tap % SIDE - 1
                source, target = x + (row * columns + column) * channels, windows + tap * channels
                if 0 <= row < rows and 0 <= column < columns:
                    for channel in range(channels):
                        target[channel] = source[channel]
                else:
                    for channel in range(channels):
                        target[channel] = 0
            line = out + unit * places * outputs
            for panel in range(outputs // PANEL):
                weights = filters + panel * panel_bytes
                product(line + panel * PANEL, outputs, scratch, 4 * inputs, places, weights, 1, 1, panel_bytes, inputs)
            for place in range(places):
                _standardize(line + place * outputs, norm, outputs, epsilon)

    return Kernel(downsample, isa.name)


@inlined
def _standardize(x: Floats, norm: Floats, width: int, epsilon: float) -> None:
    total = zeros(1, LANES)
    for i in range(0, width, LANES):
        total = total + load(x + i, LANES)
    mean = row_sum(total) / width
    for i in range(0, width, LANES):
        store(x + i, load(x + i, LANES) - mean)
    inverse = inverse_rms(x, width, epsilon)
    for i in range(0, width, LANES):
        store(x + i, maximum(load(x + i, LANES) * inverse * load(norm + i, LANES), 0.0))


def convolve_gated(x: np.ndarray, taps: np.ndarray, out: np.ndarray) -> Call:
    """out = the causal depthwise convolution of a * sigmoid(b), the halves of x's rows. The last tap is a row's own."""
    return _convolve_gated.bind(len(x), x, taps, *taps.shape, out)


@Kernel
def _convolve_gated(
    first: int, last: int, _: Bytes, x: Floats, taps: Floats, count: int, width: int, out: Floats
) -> None:
    for row in range(first, last):
        for i in range(0, width, LANES):
            total = zeros(1, LANES)
            for tap in range(max(0, count - 1 - row), count):
                source = x + (row + 1 - count + tap) * 2 * width + i
                gated = load(source, LANES) / (1.0 + exp(0.0 - load(source + width, LANES)))
                total = fma(gated, load(taps + tap * width + i, LANES), total)
            store(out + row * width + i, total)


def attend_nearby(qkv: Sequence[np.ndarray], relative: np.ndarray, cap: float, out: np.ndarray) -> Call:
    """out = softmax(soft_cap(queries . (keys + relative[distance]))) values, over each row and those just before it.

    `relative` is [distances, heads, head size]. Its length is the window.
    """
    if len(relative) > MOST_NEARBY:
        raise ValueError(f"a window of {len(relative)} is too long")
    return _attend_nearby.bind(len(out) * relative.shape[1], *qkv, relative, *relative.shape, cap, 2 / cap, out)


@Kernel
def _attend_nearby(
    first: int, last: int, scratch: Bytes, queries: Floats, keys: Floats, values: Floats,
    relative: Floats, window: int, heads: int, size: int, cap: float, slope: float, out: Floats,
) -> None:  # fmt: skip
    scores, width = pointer(scratch, np.float32), heads * size
    for unit in range(first, last):
        at, seen = unit * size, min(window, unit // heads + 1)
        store(scores, zeros(1, MOST_NEARBY))
        for distance in range(seen):
            key, offset = keys + (at - distance * width), relative + distance * width + at % width
            total = zeros(1, LANES)
            for i in range(0, size, LANES):
                total = fma(load(queries + at + i, LANES), load(key + i, LANES) + load(offset + i, LANES), total)
            store(scores + distance, row_sum(total))
        store(scores, capped(load(scores, MOST_NEARBY), cap, slope))
        for distance in range(seen, MOST_NEARBY):
            scores[distance] = -np.inf
        weights = exp(load(scores, MOST_NEARBY) - row_max(load(scores, MOST_NEARBY)))
        store(scores, weights / row_sum(weights))
        for i in range(0, size, LANES):
            total = zeros(1, LANES)
            for distance in range(seen):
                total = fma(load(values + (at - distance * width + i), LANES), load(scores + distance, 1), total)
            store(out + at + i, total)
