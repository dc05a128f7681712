"""All that the engine knows of an NPU: buffers, and calls of operators on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from tqdm import tqdm

from iron_serve.kernels.tiles import LINE
from iron_serve.operators.npu.catalogue import DecodeLayer, DeviceError, Operator, require


class Buffer(ABC):
    """Memory that the host and the NPU see apart. Neither sees the other's writes until they are synced."""

    host: np.ndarray  # uint8

    def __len__(self) -> int:
        return len(self.host)

    def array(self, *shape: int, dtype: Any = bfloat16) -> np.ndarray:
        """Return the host's side of the first bytes."""
        return self.host.view(dtype)[: np.prod(shape)].reshape(shape)

    def view(self, start: int, size: int) -> "Buffer":
        """A sync moves whole cache lines, so buffers must not share one."""
        stop = start + size
        if not 0 <= start < stop <= len(self) or start % LINE or (stop % LINE and stop != len(self)):
            raise DeviceError(f"bytes {start} to {stop} are not whole cache lines within a buffer of {len(self)}")
        return self._view(start, size)

    def fill(self, data: np.ndarray, start: int = 0) -> None:
        """Give the NPU bytes that the host will not look at again."""
        self.host[start : start + data.nbytes].view(data.dtype).reshape(data.shape)[...] = data
        self.to_device(start, data.nbytes)

    def to_device(self, start: int = 0, size: int | None = None) -> None:
        self._sync(True, start, len(self) - start if size is None else size)

    def to_host(self, start: int = 0, size: int | None = None) -> None:
        self._sync(False, start, len(self) - start if size is None else size)

    @abstractmethod
    def _view(self, start: int, size: int) -> "Buffer": ...

    @abstractmethod
    def _sync(self, to_device: bool, start: int, size: int) -> None: ...


@dataclass(frozen=True)
class LayerCall:
    operator: DecodeLayer
    buffers: tuple[Buffer, ...]


Chain = Callable[[int], None]  # runs some layers for the token at a position


class Npu(ABC):
    name: str
    is_hardware: bool
    uses_runlists = True

    @abstractmethod
    def allocate(self, size: int) -> Buffer:
        """Return a buffer of zeros."""

    def upload(self, data: np.ndarray) -> Buffer:
        buffer = self.allocate(data.nbytes)
        buffer.fill(data)
        return buffer

    def compile(self, operators: Iterable[Operator]) -> None:
        """Build ahead what would otherwise be built at its first call."""
        for operator in tqdm(dict.fromkeys(operators), "Compiling NPU operators", unit=" operators", delay=0.5):
            self._compile(operator)

    def run(self, operator: Operator, *buffers: Buffer, **values: int) -> None:
        _check(operator, buffers, values)
        self._run(operator, buffers, values)

    def chain(self, calls: Sequence[LayerCall], max_l: int) -> Chain:
        for call in calls:
            _check(call.operator, call.buffers, {"context_len": 0, "max_l": max_l})
        send = self._runlist(calls, max_l) if self.uses_runlists else partial(self._one_by_one, calls, max_l)

        def run(position: int) -> None:
            require(0 <= position < max_l, "DecodeLayer", "a position within its cache")
            send(position)

        return run

    def _one_by_one(self, calls: Sequence[LayerCall], max_l: int, position: int) -> None:
        for call in calls:
            self._run(call.operator, call.buffers, {"context_len": position, "max_l": max_l})

    @abstractmethod
    def reset(self) -> None:
        """Start afresh after a DeviceError. Buffers keep their contents."""

    @abstractmethod
    def _compile(self, operator: Operator) -> object: ...

    @abstractmethod
    def _run(self, operator: Operator, buffers: Sequence[Buffer], values: dict[str, int]) -> None: ...

    @abstractmethod
    def _runlist(self, calls: Sequence[LayerCall], max_l: int) -> Chain: ...


def _check(operator: Operator, buffers: Sequence[Buffer], values: dict[str, int]) -> None:
    sizes = operator.sizes(**values)
    require(len(buffers) == len(sizes), operator, f"the buffers {', '.join(sizes)}")
    for (name, size), buffer in zip(sizes.items(), buffers, strict=True):
        require(len(buffer) >= size, operator, f"{size} bytes of {name}, not {len(buffer)}")
