"""A simulated NPU with memory of its own, so that a missed sync leaves stale data."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from iron_serve.kernels.tiles import LINE
from iron_serve.operators.npu.catalogue import DecodeLayer, DeviceError, Operator, PrefillAttention
from iron_serve.operators.npu.interface import Buffer, Chain, LayerCall, Npu
from iron_serve.operators.npu.sim import arithmetic
from iron_serve.weights.npu_geometry import WINDOW


@dataclass
class Counts:
    dispatches: int = 0  # a runlist is one
    runs: int = 0  # of operators
    context_switches: int = 0
    bytes_moved: int = 0  # by operators, counting each byte that they touch once
    syncs: int = 0
    bytes_synced: int = 0


class SimulatedBuffer(Buffer):
    def __init__(self, npu: "Simulator", host: np.ndarray, device: np.ndarray) -> None:
        self._npu, self.host, self.device = npu, host, device

    def fill(self, data: np.ndarray, start: int = 0) -> None:
        """The host's side stays untouched, and so takes no memory."""
        self.device[start : start + data.nbytes].view(data.dtype).reshape(data.shape)[...] = data
        self._count(data.nbytes)

    def _view(self, start: int, size: int) -> Buffer:
        return type(self)(self._npu, self.host[start : start + size], self.device[start : start + size])

    def _sync(self, to_device: bool, start: int, size: int) -> None:
        if not 0 <= start < start + size <= len(self):
            raise DeviceError(f"bytes {start} to {start + size} are not within a buffer of {len(self)}")
        lines = slice(start - start % LINE, start + size + -(start + size) % LINE)
        source, target = (self.host, self.device) if to_device else (self.device, self.host)
        target[lines] = source[lines]
        self._count(size)

    def _count(self, size: int) -> None:
        self._npu.counts.syncs += 1
        self._npu.counts.bytes_synced += size


class Simulator(Npu):
    name, is_hardware = "the NPU simulator", False

    def __init__(self) -> None:
        self.counts = Counts()
        self._image: object = None

    def allocate(self, size: int) -> Buffer:
        return SimulatedBuffer(self, np.zeros(size, np.uint8), np.zeros(size, np.uint8))

    def reset(self) -> None:
        self._image = None

    def compute(self, operator: Operator, buffers: Sequence[Buffer], values: dict[str, int]) -> None:
        sides = [buffer.device for buffer in buffers if isinstance(buffer, SimulatedBuffer)]
        arrays = [side[:size] for side, size in zip(sides, operator.sizes(**values).values(), strict=True)]
        if any(np.shares_memory(a, b) for index, a in enumerate(arrays) for b in arrays[:index]):
            raise DeviceError(f"the buffers of {operator} overlap")
        with np.errstate(all="ignore"):  # like the NPU, it passes on what is not finite
            arithmetic.compute(operator, *arrays, **values)

    def _compile(self, operator: Operator) -> object:
        return operator.declared()

    def _run(self, operator: Operator, buffers: Sequence[Buffer], values: dict[str, int]) -> None:
        self.counts.dispatches += 1
        self.counts.runs += 1
        self.counts.context_switches += operator.image != self._image
        self.counts.bytes_moved += bytes_moved(operator, values)
        self._image = operator.image
        self.compute(operator, buffers, values)

    def _runlist(self, calls: Sequence[LayerCall], max_l: int) -> Chain:
        if len({call.operator.image for call in calls}) > 1:
            raise DeviceError("a runlist belongs to one hardware context")

        def run(position: int) -> None:
            self._one_by_one(calls, max_l, position)
            self.counts.dispatches -= len(calls) - 1

        return run


def bytes_moved(operator: Operator, values: dict[str, int]) -> int:
    sizes = operator.sizes(**values)
    if isinstance(operator, DecodeLayer):
        rows = operator.cache_rows(values["max_l"])
        sizes["kv"] = sizes["kv"] // rows * min(rows, values["context_len"] + 1)
    elif isinstance(operator, PrefillAttention):
        first = max(0, values["L_begin"] - WINDOW) if operator.sliding else 0
        sizes["kv"] = sizes["kv"] // values["max_l"] * (values["L_end"] - first)
    return sum(sizes.values())
