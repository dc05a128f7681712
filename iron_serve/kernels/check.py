"""Compile every kernel and compare it with its twin, bit for bit.

`python -m iron_serve.kernels.check ISA FOLDER` leaves the machine code in FOLDER. It is run as a subprocess, since a
miscompiled kernel may crash.
"""

import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from iron_serve.kernels import attention, bandwidth, rows, tower_check, twins
from iron_serve.kernels.activations import GROUP, RECORD, SCALE, Activations
from iron_serve.kernels.bfloats import narrow, widen
from iron_serve.kernels.isa import ISAS, Isa
from iron_serve.kernels.launch import Call
from iron_serve.kernels.matmul import FEW_ROWS, matmul
from iron_serve.kernels.panels import BF16, LAYOUTS, Codes, Layout, pack
from iron_serve.kernels.pool import Pool, Program
from iron_serve.kernels.startup import compile_for

Comparisons = Iterator[tuple[str, np.ndarray, np.ndarray]]  # a name, the kernel's result, the twin's


class Check:
    def __init__(self, isa: Isa, seed: int = 0, threads: int = 2) -> None:
        self.isa, self.rng, self.pool = isa, np.random.default_rng(seed), Pool(threads)

    def mismatches(self) -> list[str]:
        everything = (*self.products(), *self.row_kernels(), *self.attention(), *tower_check.compare(self))
        return sorted({name for name, got, want in everything if not np.array_equal(got, want)})

    def products(self) -> Comparisons:
        # The row counts reach every tile height. Extreme codes and activations would overflow a sum that is too narrow.
        for layout, extreme, count in product(LAYOUTS.values(), (False, True), (1, 2, 3, 4, 8, 23)):
            outputs = 96 if count > FEW_ROWS else 864  # 27 panels: claims that fill every stream, and one that cannot
            x, out = self.activations(count, 512), self.normal(count, outputs)
            matrix = self.matrix(layout, outputs, 512)
            if extreme:
                x.floats[:] = np.resize([3, -3], (count, 1))
                matrix.codes[0::2], matrix.codes[1::2] = 2**layout.bits - 1, 0
            self.run(rows.quantize(x), matmul(self.isa, x, pack(matrix), out))
            yield f"{layout.name} matmul", out, twins.matmul(x.floats, matrix)

    def row_kernels(self) -> Comparisons:
        weight, rotation, other = self.normal(576), self.normal(5, 96), self.normal(5, 576)
        x = self.activations(5, 576)
        x.floats[0], x.floats[1, 7], x.floats[2] = 0, 15000, x.floats[2] * 40
        original = x.floats.copy()

        def after(call: Call) -> np.ndarray:
            x.floats[:] = original
            self.run(call)
            return x.floats.copy()

        yield "normalize", after(rows.normalize(original, weight, 1e-6, x)), twins.normalize(original, weight, 1e-6)
        yield from self.quantized("normalize", x)
        clipped = (-1.5, 1.0), (-0.5, 2.0), (-0.125, 0.75)
        for function, values, bounds in product(rows.GATES, (other, None), (rows.UNCLIPPED, clipped)):
            want = twins.gate(original, values, function, bounds)
            yield function, after(rows.gate(x, values, function, bounds)), want
            yield from self.quantized(function, x)
        for norm in (weight, None):
            yield "add", after(rows.add(x.floats, other, norm, 1e-6, 0.3)), twins.add(original, other, norm, 1e-6, 0.3)
        for epsilon, turn in product((1e-6, None), (rotation, None)):
            want = twins.prepare_heads(original, weight[:96], epsilon, turn)
            yield "prepare_heads", after(rows.prepare_heads(x.floats, weight[:96], epsilon, turn)), want
        yield "soft_cap", after(rows.soft_cap(x.floats, 30)), twins.soft_cap(original, 30)
        logits, sums = original[2:].ravel(), self.normal(3)
        self.run(rows.sum_exponentials(logits, 50, sums))
        yield "sum_exponentials", sums, twins.sum_exponentials(logits, 50)
        memory, peaks = self.normal(3, bandwidth.STREAMS * bandwidth.RUN), self.normal(3)
        self.run(bandwidth.find_peaks(memory, peaks))
        yield "find_peaks", peaks, memory.max(axis=1)
        yield from self.conversions()

    def attention(self) -> Comparisons:
        length, heads, size = 300, 2, 64
        keys, values = self.normal(length, heads, size), self.normal(length, heads, size)
        pages = np.full((3, attention.page_elements(2, heads, size)), np.nan, bfloat16)  # stale slots must not leak
        table = np.array([page.ctypes.data for page in pages])

        def kv_at(positions: np.ndarray) -> attention.PagedKv:
            return attention.PagedKv(positions, np.full_like(positions, table.ctypes.data), 1, heads, size)

        self.run(attention.append(keys, values, kv_at(np.arange(length))))
        edges = np.array([0, 127, 128, 149, 150, 277, 299])
        for positions, group, window in (edges, 8, 150), (edges, 3, length), (np.arange(116, 140), 5, 20):
            queries, out = (
                self.normal(len(positions), heads, group, size),
                self.activations(len(positions), heads * group * size),
            )
            partials = attention.partials_for(len(positions), heads * group, size, length)
            flat = queries.reshape(out.floats.shape)
            self.run(*attention.attend(self.isa, flat, kv_at(positions), window, partials, out, self.pool.threads))
            for (row, position), head in product(enumerate(positions + 1), range(heads)):
                want = twins.attend(queries[row, head], keys[:position, head], values[:position, head], window)
                yield "attention", out.floats.reshape(queries.shape)[row, head], want
            yield from self.quantized("attention", out)

    def conversions(self) -> Comparisons:
        x, halves, back = self.normal(5, 96)[:, :64], np.ones((5, 128), bfloat16), self.normal(5, 160)
        self.run(narrow(x, halves), widen(halves, back))
        yield "bf16 conversion", back[:, :128], np.pad(x.astype(bfloat16).astype(np.float32), ((0, 0), (0, 64)))

    def quantized(self, name: str, x: Activations) -> Comparisons:
        records, (codes, scales) = x.records.reshape(len(x.records), -1, RECORD), twins.quantize(x.floats)
        yield name, records[..., :GROUP].view(np.int8).reshape(codes.shape).copy(), codes
        yield name, records.view(np.float32)[..., SCALE // 4].copy(), scales

    def matrix(self, layout: Layout, outputs: int, inputs: int) -> Codes:
        if layout is BF16:
            return Codes(layout, self.normal(outputs, inputs).astype(bfloat16))
        scales, minimums = (self.normal(2, outputs, inputs // layout.block) / 1000).astype(np.float16)  # some subnormal
        subscales = self.rng.integers(-128, 128, (outputs, inputs // layout.group), np.int8)
        codes = self.rng.integers(0, 2**layout.bits, (outputs, inputs), np.uint8)
        return Codes(
            layout,
            codes,
            scales,
            minimums if layout.has_minimums else None,
            subscales if layout.has_subscales else None,
        )

    def activations(self, count: int, width: int) -> Activations:
        x = Activations.empty(count, width)
        x.floats[:] = self.normal(count, width)
        return x

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32)

    def run(self, *calls: Call) -> None:
        self.pool.run(Program([[call] for call in calls]))


if __name__ == "__main__":
    chosen = ISAS[sys.argv[1]]
    compile_for(chosen, Path(sys.argv[2]))
    if wrong := Check(chosen).mismatches():
        sys.exit(f"wrong results from {', '.join(wrong)}")
