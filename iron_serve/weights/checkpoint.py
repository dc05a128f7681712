"""A checkpoint on disk: its description, and where each tensor lies. Large ones are read in parts."""

import math
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from iron_serve.weights.config import ModelConfig, TextConfig
from iron_serve.weights.quantize import q6_k_floats

RECENT_ROWS = 256  # a reply's common words; reading one anew takes 1% of a step


@dataclass(frozen=True)
class Tensor:
    path: Path
    offset: int
    type: GGMLQuantizationType  # GGUF's types include the float ones of safetensors
    shape: tuple[int, ...]
    interleaved_head: int = 0  # if not 0, rows come in heads of this size, with RoPE's partners adjacent

    @property
    def row_bytes(self) -> int:
        weights, size = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape[-1:]) // weights * size

    def raw_rows(self, start: int, count: int) -> np.ndarray:
        """Return rows as stored, uint8 [count, row_bytes], but with RoPE's partners half a head apart."""
        rows = np.fromfile(self.path, np.uint8, count * self.row_bytes, offset=self.offset + start * self.row_bytes)
        if self.interleaved_head:
            rows = rows.reshape(-1, self.interleaved_head // 2, 2, self.row_bytes).transpose(0, 2, 1, 3).ravel()
        return rows.reshape(count, self.row_bytes)

    def floats(self, raw: np.ndarray) -> np.ndarray:
        return q6_k_floats(raw) if self.type is GGMLQuantizationType.Q6_K else gguf.dequantize(raw, self.type)

    def whole(self) -> np.ndarray:
        return self.floats(self.raw_rows(0, math.prod(self.shape[:-1]))).reshape(self.shape)

    def lookup(self, ids: np.ndarray) -> np.ndarray:
        size = self.row_bytes
        raw = np.empty((len(ids), size), np.uint8)
        with self.path.open("rb", buffering=0) as file:
            for row, token in zip(raw, ids.tolist(), strict=True):
                file.seek(self.offset + token * size)
                if file.readinto(row.data) != size:
                    raise OSError(f"{self.path} has been cut short")
        return self.floats(raw)


@dataclass(frozen=True)
class Checkpoint:
    model: ModelConfig
    text: TextConfig
    tokenizer_json: str
    tensors: dict[str, Tensor]  # by GGUF name, without ".weight"


class Table:
    """An embedding table, left in the checkpoint. Rows are read, not mapped, so that few stay resident."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._written = tensor, tensor.path.stat().st_mtime_ns
        self._one_row = lru_cache(RECENT_ROWS)(lambda token: tensor.lookup(np.array([token])))

    def lookup(self, ids: np.ndarray) -> np.ndarray:
        if self._tensor.path.stat().st_mtime_ns != self._written:
            raise OSError(f"{self._tensor.path.name} has changed since it was loaded; restart the server")
        if len(ids) == 1:
            return self._one_row(int(ids[0])).copy()
        distinct, places = np.unique(ids, return_inverse=True)
        return self._tensor.lookup(distinct)[places]
