"""The CPU's operators, with every projection sent through the NPU's ProjectionGEMM."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from ml_dtypes import bfloat16

from iron_serve.kernels import bfloats
from iron_serve.kernels.activations import Activations
from iron_serve.kernels.launch import Call
from iron_serve.kernels.panels import BF16, PANEL, Matrix
from iron_serve.kernels.pool import Program
from iron_serve.operators.cpu import Device, Operators
from iron_serve.operators.npu import packing
from iron_serve.operators.npu.catalogue import GEMM_K, GEMM_M, GEMM_N, DeviceError, ProjectionGEMM
from iron_serve.operators.npu.interface import Buffer, Npu

GEMM_ROWS = (1024, GEMM_M)  # each height is compiled for each matrix shape, so there are only two

Step = Callable[[], object]


def rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def gemms_for(matrix: Matrix) -> list[ProjectionGEMM]:
    """Tallest first."""
    inputs, outputs = rounded_up(matrix.inputs, GEMM_K), rounded_up(matrix.outputs, GEMM_N)
    return [ProjectionGEMM(rows, inputs, outputs) for rows in GEMM_ROWS]


@dataclass(frozen=True)
class Operand:
    """A matrix as ProjectionGEMM reads it."""

    matrix: Matrix  # keeps its address, by which it is found, from being reused
    buffer: Buffer
    prepare: Step | None = None  # brings the matrix into a buffer that it shares with others


class NpuDevice(Device):
    def __init__(self, cpu: Device, npu: Npu) -> None:
        self.isa, self.pool, self.npu = cpu.isa, cpu.pool, npu
        self._operands: dict[tuple[int, int], Operand] = {}
        self._staging: dict[str, Buffer] = {}

    def recording(self) -> "NpuOperators":
        return NpuOperators(self)

    def run(self, recording: Operators) -> None:
        if not isinstance(recording, NpuOperators):
            return super().run(recording)
        try:
            for step in recording.steps():
                step()
        except DeviceError:
            self.npu.reset()
            raise
        return None

    def register(self, operand: Operand) -> None:
        self._operands[_identity(operand.matrix)] = operand

    def operand(self, matrix: Matrix) -> Operand:
        """A matrix that was not registered is packed on the host, once."""
        if _identity(matrix) not in self._operands:
            gemm, weights = gemms_for(matrix)[0], self._unpacked(matrix)
            padded = np.pad(weights, ((0, gemm.outputs - len(weights)), (0, gemm.inputs - matrix.inputs)))
            self.register(Operand(matrix, self.npu.upload(packing.bfp(padded))))
        return self._operands[_identity(matrix)]

    def staging(self, name: str, size: int) -> Buffer:
        """Return a buffer that all recordings share. One that is outgrown lives on while a recording uses it."""
        if name not in self._staging or len(self._staging[name]) < size:
            self._staging[name] = self.npu.allocate(size)
        return self._staging[name]

    def _unpacked(self, matrix: Matrix) -> np.ndarray:
        if matrix.layout is BF16:
            return (
                matrix.panels.view(bfloat16).reshape(-1, matrix.inputs, PANEL).swapaxes(1, 2).reshape(-1, matrix.inputs)
            )
        # Multiplying the identity gives the weights back, whatever their layout.
        identity, ops = Activations.empty(matrix.inputs, matrix.inputs), Operators(self)
        identity.floats[:] = np.eye(matrix.inputs, dtype=np.float32)
        transposed = np.empty((matrix.inputs, len(matrix.panels) * PANEL), np.float32)
        ops.quantize(identity)
        ops.project(identity, matrix, transposed)
        self.run(ops)
        return transposed.T


def _identity(matrix: Matrix) -> tuple[int, int]:
    return matrix.panels.ctypes.data, matrix.outputs


class NpuOperators(Operators):
    """A recording in which runs of kernel calls alternate with calls of the NPU."""

    def __init__(self, device: NpuDevice) -> None:
        super().__init__(device)
        self.device = device
        self._steps: list[Step] = []
        self._staged: tuple[object, ...] | None = None  # the rows that the last projection sent
        self._independent = False

    def steps(self) -> list[Step]:
        if self._stages:
            self._steps.append(partial(self.device.pool.run, Program(self._stages)))
            self._stages = []
        return self._steps

    @contextmanager
    def together(self) -> Iterator[None]:
        """Nothing in the block writes what another part reads, so projections of the same rows send them once."""
        self._independent, self._staged = True, None
        yield
        self._independent = False

    def project(self, x: Activations, matrix: Matrix, out: np.ndarray) -> None:
        if not (rows := len(x.floats)):
            return
        device, operand, gemms = self.device, self.device.operand(matrix), gemms_for(matrix)
        height, inputs, outputs = rounded_up(rows, GEMM_M), gemms[0].inputs, gemms[0].outputs
        a, c = device.staging("A", 2 * height * inputs), device.staging("C", 2 * height * outputs)
        source = (x.floats.ctypes.data, x.floats.shape, x.floats.strides)
        if not self._independent or source != self._staged:
            self._record(bfloats.narrow(x.floats, a.array(rows, inputs)))
            self._then(a.to_device, 0, 2 * rows * inputs)  # each row's product is its own, so padding may be stale
            self._staged = source
        if operand.prepare:
            self._then(operand.prepare)
        done = 0
        for gemm in gemms:
            while height - done >= gemm.rows:
                a_rows, c_rows = (b.view(2 * done * n, 2 * gemm.rows * n) for b, n in ((a, inputs), (c, outputs)))
                self._then(device.npu.run, gemm, a_rows, operand.buffer, c_rows)
                done += gemm.rows
        self._then(c.to_host, 0, 2 * rows * outputs)
        self._record(bfloats.widen(c.array(rows, outputs)[:, : len(matrix.panels) * PANEL], out))

    def _then(self, function: Callable[..., object], *arguments: object, **values: int) -> None:
        self.steps().append(partial(function, *arguments, **values))

    def _record(self, call: Call) -> None:
        if call.units:
            super()._record(call)
