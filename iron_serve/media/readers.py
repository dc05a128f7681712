"""Read the towers' tensors from each kind of file, as float32 in one layout."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from iron_serve.errors import StartupError
from iron_serve.media.names import names_of
from iron_serve.weights.gguf_file import read_metadata
from iron_serve.weights.safetensors_file import SafetensorsFile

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
        values = self.tensors[name.removesuffix(".weight")].whole()
        if name == "v.patch_embd.weight":  # stored as a convolution, with the channel first
            return values.transpose(0, 2, 3, 1).reshape(len(values), -1)
        return values


class _SafetensorsReader(Reader):
    def __init__(self, files: Sequence[Path]) -> None:
        super().__init__(files)
        self._places = {
            key.removeprefix("model."): (file, key) for file in map(SafetensorsFile, files) for key in file.entries
        }

    def _stored(self, theirs: str) -> np.ndarray:
        file, key = self._places[theirs]
        return file.tensor(key).whole()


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
