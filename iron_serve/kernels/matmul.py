"""Activations times packed weights. One row or hundreds go through the same register tiles."""

from functools import cache

import numpy as np

from iron_serve.kernels import activations
from iron_serve.kernels.activations import GROUP, RECORD, SCALE, TOTAL, Activations
from iron_serve.kernels.dot import group_dot
from iron_serve.kernels.isa import Isa
from iron_serve.kernels.launch import Call, Kernel, row_stride
from iron_serve.kernels.numerics import from_half
from iron_serve.kernels.panels import BF16, PANEL, Q4_0, Q8_0, Layout, Matrix
from iron_serve.kernels.tiles import (
    LINE,
    Bytes,
    Floats,
    Function,
    extend_half,
    fma,
    from_bits,
    inlined,
    interleave,
    load,
    load_column,
    load_rows,
    local_floats,
    pointer,
    prefetch,
    store_rows,
    to_float,
    zeros,
)

BAND_BYTES = 400_000  # a band of rows stays in L2 while the panels pass over it
BAND_MULTIPLE = 24  # of every tile's height
FEW_ROWS = 2  # so few wait on memory, and read several panels side by side; more wait on arithmetic
FEW_ROWS_GRAIN = 4  # the fewest panels that a thread then claims: shorter runs draw on memory too slowly
REACH = 4096  # bytes prefetched ahead, in all the streams together
OFFSETS = {Q4_0: activations.OFFSET_4_BIT, Q8_0: activations.OFFSET_8_BIT}  # Q6_K's is part of its dot product


def matmul(isa: Isa, x: Activations, matrix: Matrix, out: np.ndarray) -> Call:
    """out = x @ matrix.T, for whole panels of outputs."""
    rows = x.floats.view(np.uint8) if matrix.layout is BF16 else x.records
    band = max(1, BAND_BYTES // rows.shape[1] // BAND_MULTIPLE) * BAND_MULTIPLE
    panels, panel_bytes = matrix.panels.shape
    return matmul_kernel(isa, matrix.layout).bind(
        -(-len(rows) // band) * panels,
        *(out, row_stride(out), rows, row_stride(rows), len(rows), band),
        *(matrix.panels, panels, panel_bytes, matrix.inputs),
        grain=FEW_ROWS_GRAIN if len(rows) <= FEW_ROWS else 1,
    )


@cache
def matmul_kernel(isa: Isa, layout: Layout) -> Kernel:
    streams = isa.streams
    product = panel_product(isa, layout, streams)

    def multiply(
        first: int, last: int, _: Bytes,
        out: Floats, out_stride: int, x: Bytes, x_stride: int, rows: int, band: int,
        weights: Bytes, panels: int, panel_bytes: int, inputs: int,
    ) -> None:  # fmt: skip
        """A few rows divide their panels into runs, and read a panel of each side by side."""
        run = (last - first + streams - 1) // streams if rows <= FEW_ROWS else last - first
        for unit in range(first, first + run):
            row, panel = unit // panels * band, unit % panels
            product(
                out + row * out_stride + panel * PANEL, out_stride, x + row * x_stride, x_stride, min(band, rows - row),
                weights + panel * panel_bytes, (last - unit + run - 1) // run, run, panel_bytes, inputs,
            )  # fmt: skip

    return Kernel(multiply, isa.name, layout.name)


@cache
def panel_product(isa: Isa, layout: Layout, streams: int = 1) -> Function:
    """Return a function that multiplies any number of rows by a panel, and meanwhile prefetches what follows.

    One or two rows may take up to `streams` panels, which lie `apart` panels from each other.
    """
    heights = isa.float_rows if layout is BF16 else isa.integer_rows
    tall, medium, short, single = (*heights, 1, 1)[:4]
    make = _float_tile if layout is BF16 else _integer_tile
    tiles = {
        rows: make(isa, layout, rows, PANEL if rows == 1 else isa.lanes, streams if rows <= FEW_ROWS else 1)
        for rows in heights
    }
    one_pass = 1 if layout is BF16 and isa.lanes < PANEL else tall  # the most rows that read their panel only once
    tall_tile, medium_tile, short_tile, single_tile = (tiles[rows] for rows in (tall, medium, short, single))

    @inlined
    def product(
        out: Floats, out_stride: int, x: Bytes, x_stride: int, rows: int,
        weights: Bytes, panels: int, apart: int, panel_bytes: int, inputs: int,
    ) -> None:  # fmt: skip
        passes = (rows + tall - 1) // tall
        # Several passes each fetch their share of the next panel.
        ahead, pace = weights + (REACH // panels if rows <= one_pass else panel_bytes), (LINE + passes - 1) // passes
        while rows > 0:
            operands = out, out_stride, x, x_stride, weights, panels, apart, panel_bytes, inputs, ahead, pace
            if rows >= tall and rows != 2 * medium:
                done = tall_tile(*operands)
            elif rows >= medium:
                done = medium_tile(*operands)
            elif rows >= short:
                done = short_tile(*operands)
            else:
                done = single_tile(*operands)
            out, x, rows = out + done * out_stride, x + done * x_stride, rows - done
            ahead = ahead + panel_bytes * pace // LINE

    return product


def _float_tile(_: Isa, layout: Layout, rows: int, lanes: int, streams: int) -> Function:
    """The tile's strips of outputs each make their own pass, and share out the prefetches."""
    pairs = lanes // 2  # a 32-bit word holds two weights, and one instruction widens either
    room, half, in_registers = streams * rows * lanes, rows * pairs, streams == 1

    @inlined
    def tile(
        out: Floats, out_stride: int, x: Bytes, x_stride: int,
        weights: Bytes, panels: int, apart: int, panel_bytes: int, inputs: int, ahead: Bytes, pace: int,
    ) -> int:  # fmt: skip
        totals, panels = local_floats(room, in_registers), panels if streams > 1 else 1
        spacing, pace = apart * panel_bytes, pace * lanes // PANEL
        for lane in range(0, PANEL, lanes):
            for part in range(2 * panels):
                store_rows(totals + part * half, zeros(rows, pairs), pairs)
            for k in range(inputs):
                column = load_column(pointer(x, np.float32) + k, x_stride >> 2, rows)
                for panel in range(panels):
                    prefetch(ahead + panel * spacing)
                    both = load(pointer(weights + panel * spacing + 2 * (k * PANEL + lane), np.int32), pairs)
                    even, odd = totals + 2 * panel * half, totals + (2 * panel + 1) * half
                    store_rows(even, fma(column, from_bits(both << 16), load_rows(even, pairs, rows, pairs)), pairs)
                    store_rows(odd, fma(column, from_bits(both & -65536), load_rows(odd, pairs, rows, pairs)), pairs)
                ahead = ahead + pace
            for panel in range(panels):
                even, odd = totals + 2 * panel * half, totals + (2 * panel + 1) * half
                sums = interleave(load_rows(even, pairs, rows, pairs), load_rows(odd, pairs, rows, pairs))
                store_rows(out + panel * apart * PANEL + lane, sums, out_stride)
        return rows

    return tile


def _integer_tile(isa: Isa, layout: Layout, rows: int, lanes: int, streams: int) -> Function:
    """All the tile's strips of outputs take their turn at each group, so that each panel is read front to back."""
    dot, widen = group_dot(isa, layout, rows, lanes), extend_half if isa.features else from_half
    parts, block_bytes, header_bytes = layout.block // GROUP, layout.block_bytes, layout.header_bytes
    has_minimums, offset, subscales = layout.has_minimums, OFFSETS.get(layout, 0), PANEL * GROUP // layout.group
    group_bytes, lines = PANEL * GROUP * layout.bits // 8, -(-block_bytes // parts * lanes // PANEL // LINE)
    block, room, in_registers = layout.block, rows * streams * PANEL, lanes == PANEL and not layout.has_subscales

    @inlined
    def add_group(totals: Floats, x: Bytes, x_stride: int, header: Bytes, lane: int, part: int) -> None:
        record, halves, words = x + part * RECORD, pointer(header, np.uint16) + lane, x_stride >> 2
        codes = header + header_bytes + part * group_bytes + 4 * lane
        sums = to_float(dot(codes, header + 2 * PANEL + part * subscales + lane, record, x_stride))
        scales_of_rows = load_column(pointer(record + SCALE, np.float32), words, rows)
        if offset:
            sums = fma(sums, scales_of_rows, load_column(pointer(record + offset, np.float32), words, rows))
        else:
            sums = sums * scales_of_rows
        total = fma(sums, widen(load(halves, lanes)), load_rows(totals, lanes, rows, lanes))
        if has_minimums:
            totals_of_rows = load_column(pointer(record + TOTAL, np.float32), words, rows)
            total = fma(widen(load(halves + PANEL, lanes)), totals_of_rows, total)
        store_rows(totals, total, lanes)

    @inlined
    def add_strips(
        totals: Floats, x: Bytes, x_stride: int, header: Bytes, panels: int, spacing: int, part: int, ahead: Bytes
    ) -> None:
        """Prefetches go line by line across the streams, spread between the sums. Bursts are up to a sixth slower."""
        place = 0
        for lane in range(0, PANEL, lanes):
            for panel in range(panels):
                for _ in range(lines):
                    prefetch(ahead + place)
                    place += spacing
                    if streams == 1 or place >= panels * spacing:
                        place += LINE - panels * spacing
                add_group(totals + (panel * PANEL + lane) * rows, x, x_stride, header + panel * spacing, lane, part)

    @inlined
    def tile(
        out: Floats, out_stride: int, x: Bytes, x_stride: int,
        weights: Bytes, panels: int, apart: int, panel_bytes: int, inputs: int, ahead: Bytes, pace: int,
    ) -> int:  # fmt: skip
        totals, panels, spacing = local_floats(room, in_registers), panels if streams > 1 else 1, apart * panel_bytes
        for lane in range(0, panels * PANEL, lanes):
            store_rows(totals + lane * rows, zeros(rows, lanes), lanes)
        for row in range(rows):  # stores leave in order, so one that missed would hold up the next tile's totals
            prefetch(out + row * out_stride)
            prefetch(out + row * out_stride + PANEL // 2)
        for _ in range(inputs // block):
            for part in range(parts):
                add_strips(totals, x, x_stride, weights, panels, spacing, part, ahead)
                ahead = ahead + block_bytes // parts * pace // LINE
            weights, x = weights + block_bytes, x + parts * RECORD
        for lane in range(0, panels * PANEL, lanes):
            place = lane // PANEL * apart * PANEL + lane % PANEL
            store_rows(out + place, load_rows(totals + lane * rows, lanes, rows, lanes), out_stride)
        return rows

    return tile
