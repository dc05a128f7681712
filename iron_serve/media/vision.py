"""The vision tower: a transformer over an image's patches, in which each sees all the others."""

import math
from dataclasses import dataclass

import numpy as np
from ml_dtypes import bfloat16

from iron_serve.kernels.attention import PAGE, PagedKv, page_elements
from iron_serve.kernels.launch import aligned
from iron_serve.kernels.rows import UNBOUNDED, rotation_by
from iron_serve.media.graph import EPSILON, Encoding, Slices, TowerGraph
from iron_serve.media.images import POOL, patches
from iron_serve.media.names import PROJECTIONS
from iron_serve.weights.config import rope_frequencies

ROPE_BASE = 100
BLOCK_ROWS = 512  # a block's buffers stay in cache, and it is whole tiles of the NPU's product


@dataclass(frozen=True)
class _Block:
    """Some of the patches, and what is kept for them between the two halves of a layer."""

    hidden: np.ndarray
    queries: np.ndarray
    rotation: np.ndarray
    kv: PagedKv


class VisionGraph(TowerGraph):
    def encode(self, pixels: np.ndarray) -> Encoding:
        grid = patches(pixels)
        (rows, columns, _), width = grid.shape, self.weights.matrices["v.patch_embd"].outputs
        count, size = rows * columns, len(self.weights.arrays["v.blk.0.attn_q_norm"])
        hidden, queries = aligned((2, count, width))
        across, down = self.weights.arrays["v.position_embd"]
        np.add(down[:rows, None], across[:columns], out=hidden.reshape(rows, columns, width))

        pages = aligned((-(-count // PAGE), page_elements(1, width // size, size)), bfloat16)
        table = np.array([page.ctypes.data for page in pages], np.int64)
        positions, tables = np.arange(count, dtype=np.int64), np.full(count, table.ctypes.data, np.int64)
        rotation, blocks = _rotation(rows, columns, size), []
        for start in range(0, count, BLOCK_ROWS):
            part = slice(start, start + BLOCK_ROWS)
            kv = PagedKv(positions[part], tables[part], 0, width // size, size)
            blocks.append(_Block(hidden[part], queries[part], rotation[part], kv))
            yield from self._add_pixels(hidden[part], grid.reshape(count, -1)[part])

        for layer in self.weights.layers:
            for block in blocks:
                yield from self._prepare_attention(layer, block)
            for block in blocks:
                yield from self._finish_layer(layer, block, count)
        pooled = hidden.reshape(rows // POOL, POOL, columns // POOL, POOL, width).mean(axis=(1, 3))
        return (yield from self.embed(pooled.reshape(-1, width) * math.sqrt(width), PROJECTIONS["image"]))

    def _add_pixels(self, hidden: np.ndarray, pixels: np.ndarray) -> Slices:
        x = self.scratch("pixels", *pixels.shape)
        x.floats[:] = pixels * np.float32(2 / 255) - 1
        self.add(hidden, self.product(x, "v.patch_embd").floats, None)
        yield from self.run()

    def _prepare_attention(self, layer: str, block: _Block) -> Slices:
        ops, arrays = self.ops, self.weights.arrays
        x = self.normalized(block.hidden, f"{layer}.ln1").floats
        q, k, v = self.linear(x, *(f"{layer}.attn_{name}" for name in "qkv"))
        with ops.together():
            ops.prepare_heads(q, arrays[f"{layer}.attn_q_norm"], EPSILON, block.rotation)
            ops.prepare_heads(k, arrays[f"{layer}.attn_k_norm"], EPSILON, block.rotation)
            ops.prepare_heads(v, np.ones(block.kv.head_size, np.float32), EPSILON, None)
        with ops.together():
            ops.clip(q, UNBOUNDED, block.queries)
            ops.append_kv(k, v, block.kv)
        yield from self.run()

    def _finish_layer(self, layer: str, block: _Block, count: int) -> Slices:
        attended = self.scratch("attended", *block.hidden.shape).floats
        self.ops.attend_all(block.queries, block.kv, count, attended)
        yield from self.run()
        self.add(block.hidden, self.linear(attended, f"{layer}.attn_out")[0], f"{layer}.attn_post_norm")
        x = self.normalized(block.hidden, f"{layer}.ln2").floats
        update = self.mlp(x, "gelu", f"{layer}.ffn_gate", f"{layer}.ffn_up", f"{layer}.ffn_down")
        self.add(block.hidden, update, f"{layer}.ffn_post_norm")
        yield from self.run()


def _rotation(rows: int, columns: int, size: int) -> np.ndarray:
    """Half of a head's pairs turn with the patch's column, and half with its row."""
    y, x = np.divmod(np.arange(rows * columns), columns)
    return rotation_by(np.hstack([np.outer(place, rope_frequencies(ROPE_BASE, size // 2)) for place in (x, y)]))
