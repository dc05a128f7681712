"""Time each CPU kernel against its ceiling, and the float GEMM beside numpy's BLAS and the textbook loops.

    env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python scripts/bench_kernels.py

Shapes are E2B's. A kernel's ceiling is the lower of two: the memory's read rate, and the rate at which this CPU issues
the multiplies in its inner loop, measured with every operand in L1. Both drift on a shared machine, so they take turns
with the kernel.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from ml_dtypes import bfloat16
from numba import njit, prange

from iron_serve.kernels import attention, rows
from iron_serve.kernels.activations import Activations
from iron_serve.kernels.bandwidth import read_rate
from iron_serve.kernels.launch import Call, aligned
from iron_serve.kernels.matmul import matmul
from iron_serve.kernels.panels import BF16, LAYOUTS, PANEL, Codes, Layout, Matrix, pack
from iron_serve.kernels.pool import Program
from iron_serve.kernels.startup import prepare_kernels
from iron_serve.machine import default_threads
from iron_serve.operators.cpu import Device

HIDDEN, MLP, CHUNK, BLOCK, ROUNDS = 1536, 6144, 240, 64, 15
RNG = np.random.default_rng(0)


def seconds(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


class Bench:
    def __init__(self) -> None:
        self.device = Device(prepare_kernels(), default_threads())
        self.memory = aligned((2**29,), np.uint8)  # far more than any cache
        self.memory.view(np.uint16)[:] = 0x3C23

    def runner(self, stages: list[list[Call]]) -> Callable[[], None]:
        return partial(self.device.pool.run, Program(stages))

    def activations(self, count: int, width: int) -> Activations:
        x = Activations.empty(count, width)
        x.floats[:] = RNG.standard_normal(x.floats.shape)
        self.device.pool.run(Program([[rows.quantize(x)]]))
        return x

    def matrix(self, layout: Layout, outputs: int, inputs: int, index: int = 0) -> Matrix:
        size = outputs // PANEL * layout.panel_bytes(inputs)
        return Matrix(
            layout, outputs, inputs, self.memory[index * size : (index + 1) * size].reshape(outputs // PANEL, -1)
        )

    def peak(self, layout: Layout) -> Callable[[], float]:
        """Return a probe of the multiplies a second when one small panel is used again and again."""
        matrix, x, panels = self.matrix(layout, PANEL, 512), self.activations(24, 512), 512
        same = np.lib.stride_tricks.as_strided(matrix.panels, (panels, 0), (0, 1))  # a panel's size is then 0
        call = matmul(self.device.isa, x, Matrix(layout, panels * PANEL, 512, same), aligned((24, panels * PANEL + 16)))
        run = self.runner([[call]] * 50)
        return lambda: 50 * 24 * 512 * panels * PANEL / seconds(run)

    def show(
        self, name: str, stages: list[list[Call]], size: int, multiplies: int = 0, peak: Callable[[], float] = lambda: 1
    ) -> None:
        run, times, shares = self.runner(stages), [], []
        for _ in range(ROUNDS):
            least = max(size / read_rate(self.device.pool, self.memory), multiplies / peak())
            run()  # the probe has emptied the caches, where a small kernel's rows belong
            times.append(seconds(run))
            shares.append(least / times[-1])
        taken = statistics.median(times)
        rates = f"{size / taken / 1e9:7.1f} GB/s{multiplies / taken / 1e9:7.0f} GMAC/s"
        print(f"{name:34}{rates}{statistics.median(shares):7.0%} of its ceiling")

    def products(self) -> None:
        for layout in LAYOUTS.values():
            size, peak = MLP // PANEL * layout.panel_bytes(HIDDEN), self.peak(layout)
            for count in 1, 4, 8, CHUNK:
                x, out, copies = self.activations(count, HIDDEN), aligned((count, MLP)), len(self.memory) // size
                matrices = [self.matrix(layout, MLP, HIDDEN, index) for index in range(copies)]
                stages = [[matmul(self.device.isa, x, matrix, out)] for matrix in matrices]
                multiplies = copies * count * MLP * HIDDEN
                self.show(f"{layout.name} matmul, {count} rows", stages, copies * size, multiplies, peak)

    def attention(self) -> None:
        context, heads, size, layers, peak = 8192, 8, 512, 24, self.peak(BF16)
        table = self.memory.ctypes.data + np.arange(context // attention.PAGE) * 2 * attention.page_elements(
            layers, 1, size
        )
        partials = attention.partials_for(CHUNK, heads, size, context)
        for count, used in (1, layers), (CHUNK, 1):
            x, out = self.activations(count, heads * size), self.activations(count, heads * size)
            places = np.arange(context - count, context), np.full(count, table.ctypes.data)
            caches = [attention.PagedKv(*places, layer, 1, size) for layer in range(used)]
            calls = [
                attention.attend(self.device.isa, x.floats, kv, context, partials, out, self.device.pool.threads)
                for kv in caches
            ]
            stages, elements = [[call] for pair in calls for call in pair], used * 2 * context * size
            self.show(f"attention over {context}, {count} rows", stages, 2 * elements, count * heads * elements, peak)

    def row_kernels(self) -> None:
        x, y, weight = self.activations(CHUNK, MLP), np.ones((CHUNK, MLP), np.float32), np.ones(MLP, np.float32)
        for name, call in {
            "normalize and quantise": rows.normalize(y, weight, 1e-6, x),
            "residual add with norm": rows.add(x.floats, y, weight, 1e-6, 0.5),
            "gated GELU and quantise": rows.gate(x, y, "gelu"),
            "head norm and RoPE": rows.prepare_heads(x.floats, weight[:256], 1e-6, y),
            "soft cap": rows.soft_cap(x.floats, 30),
        }.items():
            self.show(f"{name}, {CHUNK} rows", [[call]], 2 * y.nbytes)

    def float_gemm(self) -> None:
        x, weights = self.activations(CHUNK, HIDDEN), RNG.standard_normal((HIDDEN, HIDDEN)).astype(bfloat16)
        a, bt, out = x.floats, weights.astype(np.float32), aligned((CHUNK, HIDDEN))
        packed = self.matrix(BF16, HIDDEN, HIDDEN)  # on cache lines, as a model's weights are
        packed.panels[:] = pack(Codes(BF16, weights)).panels
        b = np.ascontiguousarray(bt.T)
        want = np.einsum("ik,kj", a, b, dtype=np.float64)  # not by BLAS, whose threads would go on spinning
        print(f"\nfloat GEMM, {CHUNK} x {HIDDEN} x {HIDDEN}")
        for name, function in {
            "packed, ours": self.runner([[matmul(self.device.isa, x, packed, out)]]),
            "ijk": partial(ijk, a, b, out),
            "ikj": partial(ikj, a, b, out),
            "tiled": partial(tiled, a, b, out),
            "transposed B": partial(ijk, a, bt.T, out),
            "tiled and transposed": partial(tiled_transposed, a, bt, out),
            "numpy's BLAS": partial(np.matmul, a, b, out),  # last, for the same reason
        }.items():
            out[:] = np.nan
            function()
            np.testing.assert_allclose(out, want, atol=1e-2)
            taken = statistics.median(seconds(function) for _ in range(ROUNDS))
            print(f"{name:34}{want.size * HIDDEN / taken / 1e9:7.1f} GMAC/s")


@njit(parallel=True, fastmath=True)
def ijk(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for i in prange(len(a)):
        for j in range(b.shape[1]):
            total = np.float32(0)
            for k in range(len(b)):
                total += a[i, k] * b[k, j]
            out[i, j] = total


@njit(parallel=True, fastmath=True)
def ikj(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for i in prange(len(a)):
        out[i] = 0
        for k in range(len(b)):
            for j in range(b.shape[1]):
                out[i, j] += a[i, k] * b[k, j]


@njit(parallel=True, fastmath=True)
def tiled(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for block in prange(b.shape[1] // (4 * BLOCK)):
        columns = slice(block * 4 * BLOCK, (block + 1) * 4 * BLOCK)
        out[:, columns] = 0
        for first in range(0, len(b), BLOCK):
            for i in range(len(a)):
                sums = out[i, columns]
                for k in range(first, first + BLOCK):
                    factor, row = a[i, k], b[k, columns]
                    for j in range(len(row)):
                        sums[j] += factor * row[j]


@njit(parallel=True, fastmath=True)
def tiled_transposed(a: np.ndarray, bt: np.ndarray, out: np.ndarray) -> None:
    for block in prange(len(bt) // BLOCK):
        for i in range(len(a)):
            for j in range(block * BLOCK, (block + 1) * BLOCK):
                total = np.float32(0)
                for k in range(a.shape[1]):
                    total += a[i, k] * bt[j, k]
                out[i, j] = total


if __name__ == "__main__":
    bench = Bench()
    print(f"{bench.device.isa.name}, {bench.device.pool.threads} threads\n")
    bench.products()
    bench.attention()
    bench.row_kernels()
    bench.float_gemm()
