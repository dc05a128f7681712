"""Attention over paged bf16 keys and values.

A page covers 128 positions, fixed by absolute position. Each page gives a partial result with its own maximum, and
partials merge in position order, so it makes no difference which thread computes one, or beside which other rows.

Within a page, a head's keys are packed as a bf16 weight matrix with an output for each position, and its values as
one with an input for each position. Both products of attention then run on the matmul tiles, once for all the query
heads that share the KV head.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from iron_serve.kernels.activations import Activations, quantize_span
from iron_serve.kernels.isa import Isa
from iron_serve.kernels.launch import SCRATCH_BYTES, Call, Kernel, aligned
from iron_serve.kernels.matmul import panel_product
from iron_serve.kernels.numerics import exp, to_bf16
from iron_serve.kernels.panels import BF16, PANEL
from iron_serve.kernels.tiles import (
    Bfloats,
    Bytes,
    Floats,
    Function,
    Longs,
    fma,
    inlined,
    load,
    maximum,
    pointer,
    row_max,
    row_sum,
    store,
    zeros,
)

PAGE = 128
TAIL = 16  # a head's partial is its weighted values, then its peak score, its total weight, and padding
PEAK, WEIGHT = 0, 1
MOST_SPLIT_ROWS = 8  # up to this many rows, threads share out the pages of each
MOST_BLOCK_ROWS = 8  # rows that take turns on a page while it is in cache
QUERY_BLOCK = 32  # rows that `attend_all` multiplies by a page at once: with it, their scores fill L1


@dataclass(frozen=True)
class PagedKv:
    """Where the rows of a batch find one layer's keys and values."""

    positions: np.ndarray  # int64 [rows]
    tables: np.ndarray  # int64 [rows]: the address of the row's page table, an int64 array of page addresses
    layer: int  # this layer's place among those that share the pages
    heads: int
    head_size: int

    @property
    def arguments(self) -> tuple[np.ndarray, np.ndarray, int, int, int]:
        offset = page_elements(self.layer, self.heads, self.head_size)
        return self.positions, self.tables, offset, self.heads, self.head_size


def page_elements(layers: int, heads: int, head_size: int) -> int:
    return layers * heads * 2 * PAGE * head_size


def partials_for(rows: int, heads: int, head_size: int, context: int) -> np.ndarray:
    """Return working memory for `attend`."""
    return aligned((max(rows, MOST_SPLIT_ROWS * -(-context // PAGE)), heads, head_size + TAIL))


@inlined
def _keys(tables: Longs, row: int, page: int, offset: int, head: int, size: int) -> Bfloats:
    """Return one head's keys in one page. Its values follow them."""
    return pointer(pointer(tables[row], np.int64)[page], np.uint16) + offset + head * 2 * PAGE * size


def append(keys: np.ndarray, values: np.ndarray, kv: PagedKv) -> Call:
    """Write each row's keys and values at its position."""
    return _append.bind(len(keys) * kv.heads, keys, values, *kv.arguments)


@Kernel
def _append(
    first: int, last: int, scratch: Bytes,
    keys: Floats, values: Floats, positions: Longs, tables: Longs, offset: int, heads: int, size: int,
) -> None:  # fmt: skip
    rounded = pointer(scratch, np.uint16)
    for unit in range(first, last):
        row = unit // heads
        page, slot = _keys(tables, row, positions[row] // PAGE, offset, unit % heads, size), positions[row] % PAGE
        for i in range(0, size, PANEL):
            store(rounded + i, to_bf16(load(keys + unit * size + i, PANEL)))
            store(page + (size + i) * PAGE + slot * PANEL, to_bf16(load(values + unit * size + i, PANEL)))
        column = page + slot // PANEL * PANEL * size + slot % PANEL
        for i in range(size):
            column[i * PANEL] = rounded[i]


def attend(
    isa: Isa, queries: np.ndarray, kv: PagedKv, window: int, partials: np.ndarray, out: Activations, threads: int
) -> tuple[Call, Call]:
    """out = softmax(queries . keys) values, over the last `window` positions. The calls run one after the other."""
    rows, group = len(queries), queries.shape[1] // kv.head_size // kv.heads
    if 4 * group * (PAGE + kv.head_size + TAIL) > SCRATCH_BYTES:
        raise ValueError(f"{group} query heads of {kv.head_size} for each KV head are too many")
    parts, slots = (8 * threads, len(partials) // rows) if 0 < rows <= MOST_SPLIT_ROWS and threads > 1 else (1, 1)
    block = min(max(1, rows * kv.heads // (8 * threads)), MOST_BLOCK_ROWS) if parts == 1 else 1
    shared = (group, window, partials, parts, slots)
    return (
        attend_kernel(isa).bind(-(-rows // block) * kv.heads * parts, queries, rows, block, *kv.arguments, *shared),
        _finish.bind(rows * kv.heads * group, out.floats, out.records, kv.positions, kv.heads, kv.head_size, *shared),
    )


@cache
def _page_attention(isa: Isa) -> Function:
    product = panel_product(isa, BF16)

    @inlined
    def attend_page(
        queries: Floats, keys: Bfloats, start: int, stop: int, group: int, size: int, scores: Floats, partial: Floats
    ) -> None:
        for slot in range(start // PANEL * PANEL, stop, PANEL):
            panel, rows = pointer(keys + slot * size, np.uint8), pointer(queries, np.uint8)
            product(scores + slot, PAGE, rows, 4 * size, group, panel, 1, 1, 2 * PANEL * size, size)
        for head in range(group):
            _weigh(scores + head * PAGE, start, stop, partial + head * (size + TAIL) + size)
        weights = pointer(scores + start, np.uint8)
        for i in range(0, size, PANEL):
            panel = pointer(keys + (size + i) * PAGE + start * PANEL, np.uint8)
            product(partial + i, size + TAIL, weights, 4 * PAGE, group, panel, 1, 1, 2 * PANEL * PAGE, stop - start)

    return attend_page


@cache
def attend_kernel(isa: Isa) -> Kernel:
    attend_page = _page_attention(isa)

    def attend(
        first: int, last: int, scratch: Bytes, queries: Floats, rows: int, block: int,
        positions: Longs, tables: Longs, offset: int, heads: int, size: int,
        group: int, window: int, partials: Floats, parts: int, slots: int,
    ) -> None:  # fmt: skip
        """A unit is a part of the pages of one KV head for a block of rows. A sole part merges as it goes."""
        scores, stride = pointer(scratch, np.float32), size + TAIL
        spare = scores + group * PAGE
        for unit in range(first, last):
            part, head, top = unit % parts, unit // parts % heads, unit // parts // heads * block
            bottom, most = min(top + block, rows), 0
            for row in range(top, bottom):
                most = max(most, _page_count(positions[row], window))
            for turn in range(most * part // parts, most * (part + 1) // parts):
                for row in range(top, bottom):
                    oldest = max(0, positions[row] + 1 - window)
                    page, index = oldest // PAGE + turn, row * heads + head
                    start, stop = max(0, oldest - page * PAGE), min(PAGE, positions[row] + 1 - page * PAGE)
                    if stop <= 0:
                        continue
                    merges = parts == 1 and turn > 0
                    kept = partials + (index * slots + (0 if merges else turn)) * group * stride
                    keys, mine = _keys(tables, row, page, offset, head, size), queries + index * group * size
                    attend_page(mine, keys, start, stop, group, size, scores, spare if merges else kept)
                    for query in range(group if merges else 0):
                        _merge(kept + query * stride, spare + query * stride, size)

    return Kernel(attend, isa.name)


@Kernel
def _finish(
    first: int, last: int, _: Bytes, out: Floats, records: Bytes, positions: Longs, heads: int, size: int,
    group: int, window: int, partials: Floats, parts: int, slots: int,
) -> None:  # fmt: skip
    stride = size + TAIL
    for unit in range(first, last):
        partial = partials + (unit // group * slots * group + unit % group) * stride
        for turn in range(1, _page_count(positions[unit // group // heads], window) if parts > 1 else 1):
            _merge(partial, partial + turn * group * stride, size)
        _conclude(partial, size, out + unit * size)
        quantize_span(out, records, unit * size, (unit + 1) * size)


def attend_all(isa: Isa, queries: np.ndarray, kv: PagedKv, length: int, out: np.ndarray) -> Call:
    """out = softmax(queries . keys) values, unmasked: the rows are of one sequence, and see its `length` positions.

    Each query head has a KV head of its own, so here it is a block of rows that shares a page.
    """
    units = kv.heads * -(-len(queries) // QUERY_BLOCK)
    return _attend_all_kernel(isa).bind(units, queries, len(queries), *kv.arguments[1:], length, out)


@cache
def _attend_all_kernel(isa: Isa) -> Kernel:
    attend_page = _page_attention(isa)

    def attend_all(
        first: int, last: int, scratch: Bytes, queries: Floats, rows: int,
        tables: Longs, offset: int, heads: int, size: int, length: int, out: Floats,
    ) -> None:  # fmt: skip
        blocks, stride, scores = (rows + QUERY_BLOCK - 1) // QUERY_BLOCK, size + TAIL, pointer(scratch, np.float32)
        mine = scores + QUERY_BLOCK * PAGE
        kept = mine + QUERY_BLOCK * size
        spare = kept + QUERY_BLOCK * stride
        for unit in range(first, last):
            head, top = unit // blocks, unit % blocks * QUERY_BLOCK
            count, at = min(QUERY_BLOCK, rows - top), (top * heads + head) * size
            for row in range(count):
                for i in range(0, size, PANEL):
                    store(mine + row * size + i, load(queries + at + row * heads * size + i, PANEL))
            for page in range((length + PAGE - 1) // PAGE):
                keys, stop = _keys(tables, top, page, offset, head, size), min(PAGE, length - page * PAGE)
                attend_page(mine, keys, 0, stop, count, size, scores, spare if page else kept)
                for row in range(count if page else 0):
                    _merge(kept + row * stride, spare + row * stride, size)
            for row in range(count):
                _conclude(kept + row * stride, size, out + at + row * heads * size)

    return Kernel(attend_all, isa.name)


@inlined
def _conclude(partial: Floats, size: int, out: Floats) -> None:
    inverse = 1.0 / load(partial + size + WEIGHT, 1)
    for i in range(0, size, PANEL):
        store(out + i, load(partial + i, PANEL) * inverse)


@inlined
def _page_count(position: int, window: int) -> int:
    return position // PAGE - max(0, position + 1 - window) // PAGE + 1


@inlined
def _weigh(scores: Floats, start: int, stop: int, tail: Floats) -> None:
    """Turn scores into weights relative to the largest. Slots outside the range hold anything, and count as nothing."""
    for slot in range(start):
        scores[slot] = -np.inf
    for slot in range(stop, PAGE):
        scores[slot] = -np.inf
    peak, total = row_max(load(scores, PAGE)), zeros(1, PANEL)
    for slot in range(0, PAGE, PANEL):
        weights = exp(load(scores + slot, PANEL) - peak)
        store(scores + slot, weights)
        total = total + weights
    store(tail + PEAK, peak)
    store(tail + WEIGHT, row_sum(total))


@inlined
def _merge(earlier: Floats, later: Floats, size: int) -> None:
    old_peak, new_peak = load(earlier + size + PEAK, 1), load(later + size + PEAK, 1)
    peak = maximum(old_peak, new_peak)
    old, new = exp(old_peak - peak), exp(new_peak - peak)
    for i in range(0, size, PANEL):
        store(earlier + i, fma(load(later + i, PANEL), new, load(earlier + i, PANEL) * old))
    store(earlier + size + PEAK, peak)
    store(earlier + size + WEIGHT, fma(load(later + size + WEIGHT, 1), new, load(earlier + size + WEIGHT, 1) * old))
