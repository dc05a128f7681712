"""q4nx, the NPU's 4-bit format, and the tensors of a file that holds it.

A block covers 32 outputs by 256 inputs: bf16 scales [8 groups, 32 outputs], minimums alike, then codes
[2 halves, 256 inputs, 16 outputs], two to a byte. A band is all the blocks of 32 outputs, and is this layout's panel.
"""

from dataclasses import dataclass

import numpy as np
from ml_dtypes import bfloat16

from iron_serve.kernels.panels import PANEL, Codes, Layout
from iron_serve.weights.checkpoint import Tensor

Q4NX = Layout("Q4NX", 4, has_minimums=True)
BLOCK_INPUTS, BLOCK_BYTES, HEADER_BYTES = 256, 5120, 1024


def pack_bands(matrix: Codes) -> np.ndarray:
    """Return uint8 [bands, bytes]. Scales are narrowed to bf16, and a zero code becomes a minimum."""
    assert matrix.scales is not None
    bands, scales = len(matrix.codes) // PANEL, matrix.scales.astype(bfloat16)
    minimums = scales.astype(np.float32) * -matrix.layout.zero if matrix.minimums is None else matrix.minimums
    header = np.stack([scales, minimums.astype(bfloat16)]).reshape(2, bands, PANEL, -1, 8).transpose(1, 3, 0, 4, 2)
    pairs = (matrix.codes[0::2] | matrix.codes[1::2] << 4).reshape(bands, 2, 8, -1, BLOCK_INPUTS)
    parts = (np.ascontiguousarray(part).view(np.uint8) for part in (header, pairs.transpose(0, 3, 1, 4, 2)))
    return np.concatenate([part.reshape(*header.shape[:2], -1) for part in parts], axis=2).reshape(bands, -1)


def headers(bands: np.ndarray) -> np.ndarray:
    """Return the scales and the minimums, as bf16 [2, outputs, groups]."""
    values = bands.view(bfloat16).reshape(len(bands), -1, BLOCK_BYTES // 2)[..., : HEADER_BYTES // 2]
    return values.reshape(len(bands), -1, 2, 8, PANEL).transpose(2, 0, 4, 1, 3).reshape(2, len(bands) * PANEL, -1)


@dataclass(frozen=True)
class BlockTensor(Tensor):
    """A q4nx matrix, which reads as Q4_1. Rows come in whole bands."""

    def bands(self, start: int, count: int) -> np.ndarray:
        return super().raw_rows(start, count).reshape(count // PANEL, -1)

    def raw_rows(self, start: int, count: int) -> np.ndarray:
        bands = self.bands(start, count)
        pairs = bands.reshape(len(bands), -1, BLOCK_BYTES)[..., HEADER_BYTES:].reshape(len(bands), -1, 2, 8, 2, 16, 8)
        # A byte holds two outputs of one input. GGUF's holds inputs j and j + 16 of one output.
        early, late = pairs[..., 0, :, :], pairs[..., 1, :, :]
        codes = np.stack([early & 15 | late << 4, early >> 4 | late & 240]).transpose(1, 3, 6, 0, 2, 4, 5)
        halves = np.stack(list(headers(bands).astype(np.float16)), axis=2)
        return np.concatenate([halves.view(np.uint8), codes.reshape(count, -1, 16)], axis=2).reshape(count, -1)


@dataclass(frozen=True, kw_only=True)
class TiledTensor(Tensor):
    """A bf16 matrix in bands of [inputs, 32 outputs], which may lie anywhere in the file."""

    band_offsets: tuple[int, ...]

    def raw_rows(self, start: int, count: int) -> np.ndarray:
        offsets = self.band_offsets[start // PANEL : (start + count) // PANEL]
        bands = np.stack([np.fromfile(self.path, np.uint16, PANEL * self.shape[1], offset=at) for at in offsets])
        rows = bands.reshape(len(bands), -1, PANEL).transpose(0, 2, 1)
        return np.ascontiguousarray(rows).reshape(count, -1).view(np.uint8)


@dataclass(frozen=True, kw_only=True)
class ScaledTensor(Tensor):
    """An int8 table with a float32 scale for each 32 columns, stored `factor` times too large."""

    scales: Tensor
    factor: float

    def floats(self, raw: np.ndarray) -> np.ndarray:
        return raw.view(np.int8).astype(np.float32)

    def lookup(self, ids: np.ndarray) -> np.ndarray:
        values = super().lookup(ids).reshape(len(ids), -1, 32)
        values *= (self.scales.lookup(ids) / self.factor)[..., None]
        return values.reshape(len(ids), -1)
