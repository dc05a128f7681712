"""The CPU's operators. They record kernel calls; `Device.run` then does the whole recording in one native call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from iron_serve.kernels import attention, conformer, rows
from iron_serve.kernels.activations import Activations
from iron_serve.kernels.attention import PagedKv
from iron_serve.kernels.isa import Isa
from iron_serve.kernels.launch import Call
from iron_serve.kernels.matmul import matmul
from iron_serve.kernels.panels import Matrix
from iron_serve.kernels.pool import Pool, Program


class Device:
    def __init__(self, isa: Isa, threads: int) -> None:
        self.isa, self.pool = isa, Pool(threads)

    def recording(self) -> "Operators":
        return Operators(self)

    def run(self, recording: "Operators") -> None:
        self.pool.run(recording.program())


class Operators:
    """A recording. Each operator runs after the one before it, except within `together`."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._stages: list[list[Call]] = []
        self._together = False
        self._program: Program | None = None

    def program(self) -> Program:
        self._program = self._program or Program(self._stages)
        return self._program

    @contextmanager
    def together(self) -> Iterator[None]:
        """Record operators that do not depend on each other, so that no thread waits between them."""
        self._stages.append([])
        self._together = True
        yield
        self._together = False

    def project(self, x: Activations, matrix: Matrix, out: np.ndarray) -> None:
        self._record(matmul(self._device.isa, x, matrix, out))

    def attend(self, queries: np.ndarray, kv: PagedKv, window: int, partials: np.ndarray, out: Activations) -> None:
        for call in attention.attend(self._device.isa, queries, kv, window, partials, out, self._device.pool.threads):
            self._record(call)

    def append_kv(self, keys: np.ndarray, values: np.ndarray, kv: PagedKv) -> None:
        self._record(attention.append(keys, values, kv))

    def quantize(self, x: Activations) -> None:
        self._record(rows.quantize(x))

    def normalize(self, x: np.ndarray, weight: np.ndarray, epsilon: float, out: Activations) -> None:
        self._record(rows.normalize(x, weight, epsilon, out))

    def add(
        self, total: np.ndarray, update: np.ndarray, norm: np.ndarray | None, epsilon: float, factor: float = 1
    ) -> None:
        self._record(rows.add(total, update, norm, epsilon, factor))

    def prepare_heads(
        self, x: np.ndarray, weight: np.ndarray, epsilon: float | None, rotation: np.ndarray | None
    ) -> None:
        self._record(rows.prepare_heads(x, weight, epsilon, rotation))

    def gate(
        self, x: Activations, values: np.ndarray | None, function: str, bounds: Sequence[rows.Bounds] = rows.UNCLIPPED
    ) -> None:
        self._record(rows.gate(x, values, function, bounds))

    def soft_cap(self, logits: np.ndarray, cap: float) -> None:
        self._record(rows.soft_cap(logits, cap))

    def clip(self, x: np.ndarray, bounds: rows.Bounds, out: Activations | np.ndarray) -> None:
        self._record(rows.clip(x, bounds, out))

    def attend_all(self, queries: np.ndarray, kv: PagedKv, length: int, out: np.ndarray) -> None:
        self._record(attention.attend_all(self._device.isa, queries, kv, length, out))

    def attend_nearby(self, qkv: Sequence[np.ndarray], relative: np.ndarray, cap: float, out: np.ndarray) -> None:
        self._record(conformer.attend_nearby(qkv, relative, cap, out))

    def convolve_gated(self, x: np.ndarray, taps: np.ndarray, out: np.ndarray) -> None:
        self._record(conformer.convolve_gated(x, taps, out))

    def downsample(self, x: np.ndarray, filters: Matrix, norm: np.ndarray, epsilon: float, out: np.ndarray) -> None:
        self._record(conformer.downsample(self._device.isa, x, filters, norm, epsilon, out))

    def _record(self, call: Call) -> None:
        if not self._together:
            self._stages.append([])
        self._stages[-1].append(call)
