"""Activations times packed weights. One row or hundreds go through the same register tiles."""

from functools import cache

import numpy as np

from iron_serve.kernels import activations
from iron_serve.kernels.activations import GROUP, RECORD, SCALE, TOTAL, Activations
from iron_serve.kernels.dot import group_dot
from iron_serve.kernels.isa import Isa
from iron_serve.kernels.launch import Call, Kernel, row_stride
from iron_serve.kernels.numerics import from_bf16, from_half
from iron_serve.kernels.panels import BF16, PANEL, Layout, Matrix
from iron_serve.kernels.tiles import (
    Bytes,
    Floats,
    Function,
    extend_half,
    fma,
    inlined,
    load,
    load_column,
    pointer,
    prefetch,
    store_rows,
    to_float,
    zeros,
)

LINE = 64
PREFETCH_DISTANCE = 4096  # bytes ahead of a lone tile, which streams its weights from memory
BAND_BYTES = 400_000  # a band of rows stays in L2 while the panels pass over it
BAND_MULTIPLE = 24  # of every tile's height
STARTS = {4: activations.START_4_BIT, 6: activations.START_6_BIT, 8: activations.START_8_BIT}


def matmul(isa: Isa, x: Activations, matrix: Matrix, out: np.ndarray) -> Call:
    """out = x @ matrix.T, for whole panels of outputs."""
    rows = x.floats.view(np.uint8) if matrix.layout is BF16 else x.records
    band = max(1, BAND_BYTES // rows.shape[1] // BAND_MULTIPLE) * BAND_MULTIPLE
    panels, panel_bytes = matrix.panels.shape
    return matmul_kernel(isa, matrix.layout).bind(
        -(-len(rows) // band) * panels,
        *(out, row_stride(out), rows, row_stride(rows), len(rows), band),
        *(matrix.panels, panels, panel_bytes, matrix.inputs),
    )


@cache
def matmul_kernel(isa: Isa, layout: Layout) -> Kernel:
    product = panel_product(isa, layout)

    def multiply(
        first: int, last: int, _: Bytes,
        out: Floats, out_stride: int, x: Bytes, x_stride: int, rows: int, band: int,
        weights: Bytes, panels: int, panel_bytes: int, inputs: int,
    ) -> None:  # fmt: skip
        for unit in range(first, last):
            row, panel = unit // panels * band, unit % panels
            product(
                out + row * out_stride + panel * PANEL, out_stride, x + row * x_stride, x_stride, min(band, rows - row),
                weights + panel * panel_bytes, inputs, panel_bytes,
            )  # fmt: skip

    return Kernel(multiply, isa.name, layout.name)


@cache
def panel_product(isa: Isa, layout: Layout) -> Function:
    """Return a function that multiplies any number of rows by one panel, and meanwhile prefetches what follows it."""
    heights = isa.float_rows if layout is BF16 else isa.integer_rows
    tall, medium, short, single = (*heights, 1, 1)[:4]
    make = _float_tile if layout is BF16 else _integer_tile
    tiles = {rows: make(isa, layout, rows, PANEL if rows == 1 else isa.lanes) for rows in heights}
    tall_tile, medium_tile, short_tile, single_tile = (tiles[rows] for rows in (tall, medium, short, single))

    @inlined
    def product(
        out: Floats, out_stride: int, x: Bytes, x_stride: int, rows: int, panel: Bytes, inputs: int, panel_bytes: int
    ) -> None:
        passes = (rows + tall - 1) // tall
        # Several passes each fetch their share of the next panel.
        ahead, pace = panel + (PREFETCH_DISTANCE if passes == 1 else panel_bytes), (LINE + passes - 1) // passes
        while rows > 0:
            if rows >= tall and rows != 2 * medium:
                done = tall_tile(out, out_stride, x, x_stride, panel, inputs, ahead, pace)
            elif rows >= medium:
                done = medium_tile(out, out_stride, x, x_stride, panel, inputs, ahead, pace)
            elif rows >= short:
                done = short_tile(out, out_stride, x, x_stride, panel, inputs, ahead, pace)
            else:
                done = single_tile(out, out_stride, x, x_stride, panel, inputs, ahead, pace)
            out, x, rows = out + done * out_stride, x + done * x_stride, rows - done
            ahead = ahead + panel_bytes * pace // LINE

    return product


def _float_tile(_: Isa, layout: Layout, rows: int, lanes: int) -> Function:
    @inlined
    def tile(
        out: Floats, out_stride: int, x: Bytes, x_stride: int, panel: Bytes, inputs: int, ahead: Bytes, pace: int
    ) -> int:
        for lane in range(0, PANEL, lanes):
            total, weights = zeros(rows, lanes), pointer(panel, np.uint16) + lane
            for k in range(inputs):
                prefetch(ahead + k * pace)
                column = load_column(pointer(x, np.float32) + k, x_stride >> 2, rows)
                total = fma(column, from_bf16(load(weights + k * PANEL, lanes)), total)
            store_rows(out + lane, total, out_stride)
        return rows

    return tile


def _integer_tile(isa: Isa, layout: Layout, rows: int, lanes: int) -> Function:
    dot, widen = group_dot(isa, layout, lanes), extend_half if isa.features else from_half
    block, block_bytes, header_bytes, group = layout.block, layout.block_bytes, layout.header_bytes, layout.group
    has_minimums, has_subscales, start = layout.has_minimums, block > group, STARTS[layout.bits]
    group_bytes, lines = PANEL * group * layout.bits // 8, -(-block_bytes * group // block // LINE)

    @inlined
    def tile(
        out: Floats, out_stride: int, x: Bytes, x_stride: int, panel: Bytes, inputs: int, ahead: Bytes, pace: int
    ) -> int:
        words = x_stride >> 2
        for lane in range(0, PANEL, lanes):
            total = zeros(rows, lanes)
            for index in range(inputs // block):
                header = panel + index * block_bytes
                halves = pointer(header, np.uint16) + lane
                for part in range(block // group):
                    for line in range(lines):
                        prefetch(ahead + (index * (block_bytes // LINE) + part * lines + line) * pace)
                    record = x + (index * (block // GROUP) + part * group // GROUP) * RECORD
                    half = part * group % GROUP // 16
                    starts = load_column(pointer(record + start, np.int32) + half, words, rows)
                    codes = header + header_bytes + part * group_bytes + 4 * lane
                    sums = dot(starts * 0 if has_minimums else starts, codes, record + 16 * half, x_stride)
                    scales = widen(load(halves, lanes))
                    if has_subscales:
                        scales = scales * to_float(load(pointer(header, np.int8) + (2 + part) * PANEL + lane, lanes))
                    scales_of_rows = load_column(pointer(record + SCALE, np.float32), words, rows)
                    total = fma(to_float(sums), scales * scales_of_rows, total)
                    if has_minimums:
                        totals_of_rows = load_column(pointer(record + TOTAL, np.float32), words, rows)
                        total = fma(widen(load(halves + PANEL, lanes)), totals_of_rows, total)
            store_rows(out + lane, total, out_stride)
        return rows

    return tile
