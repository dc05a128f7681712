"""Read the towers' tensors from each kind of file, as float32 in one layout."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import ml_dtypes  # noqa: F401  # teaches numpy the bfloat16 that safetensors asks it for
import numpy as np
from safetensors import SafetensorError, safe_open

from iron_serve.errors import StartupError
from iron_serve.media.names import names_of
from iron_serve.weights.gguf_file import read_metadata

ANY = -1  # in a shape: whatever the file has


class Reader(ABC):
    def __init__(self, files: Sequence[Path]) -> None:
        self.files = files

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def _read(self, name: str, shape: tuple[int, ...]) -> np.ndarray: ...

    def read(self, name: str, *shape: int) -> np.ndarray:
        """The kernels trust their arrays' shapes, so each is checked here."""
        where = self.files[0].name
        if name not in self:
            raise StartupError(f"{where} lacks the tensor {name}")
        try:
            values = self._read(name, shape)
        except (ValueError, ZeroDivisionError, NotImplementedError) as error:
            raise StartupError(f"the tensor {name} in {where} has an unknown layout ({error})") from error
        if values.ndim != len(shape) or any(n not in (ANY, m) for n, m in zip(shape, values.shape, strict=True)):
            raise StartupError(f"the tensor {name} in {where} has the shape {values.shape}, but {shape} is needed")
        if np.isnan(values).any() or (values.size > 1 and np.isinf(values).any()):  # a clipping bound may be infinite
            raise StartupError(f"the tensor {name} in {where} holds values that are not finite: the file is damaged")
        return values


class MmprojReader(Reader):
    def __init__(self, path: Path) -> None:
        super().__init__([path])
        self.metadata, self.tensors = read_metadata(path)

    def __contains__(self, name: str) -> bool:
        return name.removesuffix(".weight") in self.tensors

    def _read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        tensor = self.tensors[name.removesuffix(".weight")]
        values = tensor.floats(tensor.raw_rows(0, math.prod(tensor.shape[:-1]))).reshape(tensor.shape)
        if name == "v.patch_embd.weight":  # stored as a convolution, with the channel first
            return values.transpose(0, 2, 3, 1).reshape(len(values), -1)
        return values


class _SafetensorsReader(Reader):
    def __init__(self, files: Sequence[Path]) -> None:
        super().__init__(files)
        self._places: dict[str, tuple[Path, str]] = {}
        for path in files:
            try:
                with safe_open(path, "numpy") as file:
                    self._places |= {key.removeprefix("model."): (path, key) for key in file.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise StartupError(f"{path.name} is truncated or damaged ({error}). Download it again") from error

    def _stored(self, theirs: str) -> np.ndarray:
        path, key = self._places[theirs]
        with safe_open(path, "numpy") as file:
            if (kind := file.get_slice(key).get_dtype()) not in ("F32", "F16", "BF16"):
                raise ValueError(f"its type is {kind}")
            return np.atleast_1d(file.get_tensor(key)).astype(np.float32)


class HuggingFaceReader(_SafetensorsReader):
    def __contains__(self, name: str) -> bool:
        return names_of(name).hugging_face in self._places

    def _read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        values = self._stored(names_of(name).hugging_face)
        if name.endswith("per_dim_scale.weight"):
            return np.logaddexp(values, 0)  # the other formats store it with the softplus applied
        return values.squeeze(1) if name.endswith("conv_dw.weight") else values


class FastFlowReader(_SafetensorsReader):
    def __contains__(self, name: str) -> bool:
        return names_of(name).fastflow in self._places

    def _read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        values = self._stored(names_of(name).fastflow)
        if name == "v.position_embd.weight":
            return np.stack([_untiled(axis, shape[2], ANY).T for axis in values])
        if name.endswith("conv_dw.weight"):
            return values.T
        return _untiled(values, *shape) if values.ndim == 3 and len(shape) == 2 else values


def _untiled(tiles: np.ndarray, outputs: int, inputs: int) -> np.ndarray:
    """[bands, tiles in a band, a tile row by row] -> [outputs, inputs]. Either count is enough to size the tile."""
    bands, across, size = tiles.shape
    height = outputs // bands if inputs == ANY else size // (inputs // across)
    return tiles.reshape(bands, across, height, -1).swapaxes(1, 2).reshape(bands * height, -1)
