"""The part of `check` for the kernels that only the vision and audio towers use."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from ml_dtypes import bfloat16

from iron_serve.kernels import attention, conformer, rows, tower_twins, twins
from iron_serve.kernels.panels import BF16, Codes, pack

if TYPE_CHECKING:
    from iron_serve.kernels.check import Check, Comparisons


def compare(check: Check) -> Comparisons:
    for comparisons in _clips, _unmasked_attention, _nearby_attention, _convolutions:
        yield from comparisons(check)


def _clips(check: Check) -> Comparisons:
    x, bounds = check.normal(5, 576), (-1.5, 1.0)
    out, plain = check.activations(5, 576), check.normal(5, 576)
    check.run(rows.clip(x, bounds, out), rows.clip(x, rows.UNBOUNDED, plain))
    yield "clip", out.floats, x.clip(*bounds)
    yield "clip", plain, x
    yield from check.quantized("clip", out)


def _unmasked_attention(check: Check) -> Comparisons:
    heads, size = 2, 64
    for length, count in (9, 9), (256, 4), (300, 2 * attention.QUERY_BLOCK + 11):
        queries, out = check.normal(2, count, heads, size)
        keys, values = check.normal(2, length, heads, size)
        pages = np.full((3, attention.page_elements(1, heads, size)), np.nan, bfloat16)  # stale slots must not leak
        table = np.array([page.ctypes.data for page in pages])
        kv = attention.PagedKv(np.arange(length), np.full(length, table.ctypes.data), 0, heads, size)
        check.run(attention.append(keys, values, kv), attention.attend_all(check.isa, queries, kv, length, out))
        for head in range(heads):
            yield "attend_all", out[:, head], twins.attend(queries[:, head], keys[:, head], values[:, head], length)


def _nearby_attention(check: Check) -> Comparisons:
    (queries, keys, values, out), relative = check.normal(4, 15, 3, 64), check.normal(12, 3, 64)
    check.run(conformer.attend_nearby((queries, keys, values), relative, 10, out))
    for row, query in enumerate(queries):
        want = tower_twins.attend_nearby(query, keys[: row + 1], values[: row + 1], relative, 10)
        yield "attend_nearby", out[row], want


def _convolutions(check: Check) -> Comparisons:
    x, taps, out = check.normal(9, 192), check.normal(5, 96), check.normal(9, 96)
    check.run(conformer.convolve_gated(x, taps, out))
    yield "convolve_gated", out, tower_twins.convolve_gated(x, taps)
    for count, channels in (5, 1), (4, 32):
        x, norm, out = check.normal(count, 22, channels), check.normal(64), check.normal(-(-count // 2), 11, 64)
        filters = check.normal(64, 288).astype(bfloat16)
        check.run(conformer.downsample(check.isa, x, pack(Codes(BF16, filters)), norm, 1e-6, out))
        yield "downsample", out, tower_twins.downsample(x, filters[:, : 9 * channels].astype(np.float32), norm, 1e-6)
