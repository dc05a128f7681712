"""Turn a tower's tensors into what its graph reads: packed matrices, and float32 arrays with constants folded in."""

import math
from collections.abc import Iterator
from itertools import count, takewhile

import numpy as np

from iron_serve.errors import StartupError
from iron_serve.kernels.conformer import SIDE
from iron_serve.kernels.panels import BF16, PANEL, Layout, Matrix, pack
from iron_serve.kernels.rows import UNBOUNDED
from iron_serve.media.attachment import BUDGETS
from iron_serve.media.images import PATCH, POOL
from iron_serve.media.mel import BINS, FRAMES_PER_TOKEN
from iron_serve.media.names import BOUNDS, PROJECTIONS
from iron_serve.media.readers import ANY, Reader
from iron_serve.weights.quantize import round_to

Parts = Iterator[tuple[str, Matrix | np.ndarray]]

MOST_POSITIONS = max(BUDGETS.values()) * POOL  # patches along the longest image
AUDIO_WINDOW = 12  # the rows that one attends to, its own included
FEED_FORWARD_SHARE = 0.5


class Converter:
    """The matrices outside the layers stay in bf16: they are 1% of the work, and no residual dilutes their errors."""

    def __init__(self, reader: Reader, layout: Layout, hidden: int) -> None:
        self._reader, self._layout, self._hidden = reader, layout, hidden

    def vision(self) -> Parts:
        embedding = self._weight("v.patch_embd", ANY, 3 * PATCH**2)
        width = len(embedding)
        positions = self._weight("v.position_embd", 2, ANY, width)[:, :MOST_POSITIONS]
        if positions.shape[1] < MOST_POSITIONS:
            raise StartupError(f"the position table has fewer than {MOST_POSITIONS} rows")
        yield "v.patch_embd", _packed(embedding, BF16)
        yield "v.position_embd", positions
        size = self._head_size("v.blk.0.attn_q_norm", width)
        for layer in self._layers("v"):
            yield from self._norms(layer, width, "ln1", "attn_post_norm", "ln2", "ffn_post_norm")
            for name in f"{layer}.attn_q", f"{layer}.attn_k":
                yield from self._linear(name, _paired_for_rope(self._weight(name, width, width), size))
                yield f"{name}_norm", _paired_for_rope(self._weight(f"{name}_norm", size), size)
            yield from self._linears(layer, width, width, "attn_v", "attn_out")
            gate = self._weight(f"{layer}.ffn_gate", ANY, width)
            yield from self._linear(f"{layer}.ffn_gate", gate)
            yield from self._linears(layer, len(gate), width, "ffn_up")
            yield from self._linears(layer, width, len(gate), "ffn_down")
        yield self._outer(PROJECTIONS["image"], self._hidden, width)

    def audio(self) -> Parts:
        channels = 1
        for name in "a.conv1d.0", "a.conv1d.1":
            filters = self._weight(name, ANY, channels, SIDE, SIDE)
            channels, flat = len(filters), filters.transpose(0, 2, 3, 1).reshape(len(filters), -1)
            yield name, _packed(np.pad(flat, ((0, 0), (0, -flat.shape[1] % PANEL))), BF16)
            yield from self._norms(name, channels, "norm")
        width = len(self._weight("a.blk.0.ln2", ANY))
        yield self._outer("a.input_projection", width, BINS // FRAMES_PER_TOKEN * channels)
        for layer in self._layers("a"):
            for suffix in "", "_1":
                yield from self._norms(layer, width, f"ffn_norm{suffix}")
                yield from self._linears(layer, 4 * width, width, f"ffn_up{suffix}")
                yield from self._linears(layer, width, 4 * width, f"ffn_down{suffix}")
                name = f"{layer}.ffn_post_norm{suffix}"
                yield name, self._weight(name, width) * FEED_FORWARD_SHARE
            yield from self._norms(layer, width, "attn_pre_norm", "attn_post_norm", "conv_norm", "norm_conv", "ln2")
            yield from self._linears(layer, width, width, "attn_q", "attn_k", "attn_v", "attn_out", "conv_pw2")
            yield from self._linears(layer, 2 * width, width, "conv_pw1")
            yield f"{layer}.conv_dw", self._weight(f"{layer}.conv_dw", width, ANY).T
            yield from self._relative_attention(layer, width)
        bias = self._reader.read("a.pre_encode.out.bias", ANY)
        yield "a.pre_encode.bias", bias
        yield self._outer("a.pre_encode.out", len(bias), width)
        yield self._outer(PROJECTIONS["audio"], self._hidden, len(bias))

    def _relative_attention(self, layer: str, width: int) -> Parts:
        """A score is (a q) . (b k + r), which is (a b q) . (k + r / b). r depends only on the distance."""
        name = f"{layer}.per_dim_scale"
        size, key_scale = self._head_size(name, width), math.log2(1 + math.e)
        yield name, self._weight(name, size) * (key_scale / math.sqrt(size) / math.log(2))
        angles = np.outer(np.arange(AUDIO_WINDOW), np.geomspace(1, 1e-4, width // 2))
        relative = np.hstack([np.sin(angles), np.cos(angles)]) @ self._weight(f"{layer}.attn_k_rel", width, width).T
        yield f"{layer}.attn_k_rel", (relative / key_scale).reshape(AUDIO_WINDOW, -1, size)

    def _layers(self, tower: str) -> Iterator[str]:
        def is_stored(layer: str) -> bool:
            return any(f"{layer}.{name}.weight" in self._reader for name in ("attn_q", "ffn_down", "ln2"))

        return takewhile(is_stored, (f"{tower}.blk.{i}" for i in count()))

    def _head_size(self, vector: str, width: int) -> int:
        size = len(self._weight(vector, ANY))
        if not size or size % PANEL or width % size:
            raise StartupError(f"heads of {size} in a width of {width} are not supported")
        return size

    def _weight(self, name: str, *shape: int) -> np.ndarray:
        return self._reader.read(f"{name}.weight", *shape)

    def _norms(self, layer: str, width: int, *names: str) -> Parts:
        return ((f"{layer}.{name}", self._weight(f"{layer}.{name}", width)) for name in names)

    def _outer(self, name: str, outputs: int, inputs: int) -> tuple[str, Matrix]:
        return name, _packed(self._weight(name, outputs, inputs), BF16)

    def _linears(self, layer: str, outputs: int, inputs: int, *names: str) -> Parts:
        for name in names:
            yield from self._linear(f"{layer}.{name}", self._weight(f"{layer}.{name}", outputs, inputs))

    def _linear(self, name: str, weight: np.ndarray) -> Parts:
        yield name, _packed(weight, self._layout)
        names = [f"{name}.{bound}" for bound in BOUNDS]
        clipped = any(bound in self._reader for bound in names)
        bounds = [self._reader.read(bound, 1) for bound in names] if clipped else UNBOUNDED * 2
        yield f"{name}.bounds", np.reshape(bounds, (2, 2))


def _packed(weight: np.ndarray, layout: Layout) -> Matrix:
    if not weight.size or any(side % PANEL for side in weight.shape):
        raise StartupError(f"a matrix of {weight.shape} is not supported: its sides must be multiples of {PANEL}")
    return pack(round_to(np.ascontiguousarray(weight), layout))


def _paired_for_rope(rows: np.ndarray, size: int) -> np.ndarray:
    """A head is x's pairs, then y's. Swapping its middle quarters puts all partners half a head apart, as in text."""
    return rows.reshape(-1, 2, 2, size // 4, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
