"""What a step starts from, on any device: each row's embeddings, rotation and place in the cache."""

import math
from collections.abc import Sequence

import numpy as np

from iron_serve.engine.buffers import Buffers
from iron_serve.engine.runner import Span
from iron_serve.kernels.rows import rotation_by
from iron_serve.weights.packed import Weights

Row = tuple[Span, int]  # a span, and an offset into it
ROWS_AT_ONCE = 32  # of the wide per-layer table, so that numpy's temporaries stay in cache


class Inputs:
    def __init__(self, weights: Weights) -> None:
        self._config, self._tables = weights.config, weights.tables
        self._frequencies = [np.array(attention.frequencies) for attention in weights.config.attentions]

    def fill(self, buffers: Buffers, rows: Sequence[Row]) -> None:
        count = len(rows)
        buffers.positions[:count] = [span.start + offset for span, offset in rows]
        for kind, rotations in enumerate(buffers.rotations):
            buffers.page_tables[kind][:count] = [span.kv[kind].table.ctypes.data for span, _ in rows]
            rotations[:count] = self.rotation(kind, buffers.positions[:count])
        buffers.hidden.floats[:count] = buffers.embeddings.floats[:count] = self.embed(rows, buffers.per_layer)

    def rotation(self, kind: int, positions: np.ndarray | int) -> np.ndarray:
        return rotation_by(np.outer(positions, self._frequencies[kind]))

    def embed(self, rows: Sequence[Row], per_layer: np.ndarray) -> np.ndarray:
        """Return the embeddings, and fill the first rows of `per_layer` [layers, rows, width].

        A soft token's embedding comes unscaled from its tower, and its per-layer input is that of token 0.
        """
        config, tables = self._config, self._tables
        soft = {
            row: span.soft[at] for row, (span, offset) in enumerate(rows) if (at := span.start + offset) in span.soft
        }
        tokens = np.array([0 if row in soft else span.tokens[offset] for row, (span, offset) in enumerate(rows)])
        scale = math.sqrt(config.hidden) if config.family == "gemma4" else 1.0
        embeddings = tables["token_embd"].lookup(tokens) * scale
        for row, embedding in soft.items():
            embeddings[row] = embedding
        if width := config.per_layer_width:
            order = np.argsort(tokens)  # so that a token's repeats share one read
            for start in range(0, len(order), ROWS_AT_ONCE):
                part = order[start : start + ROWS_AT_ONCE]
                slices = tables["per_layer_token_embd"].lookup(tokens[part]) * math.sqrt(width)
                per_layer[:, part] = slices.reshape(len(part), -1, width).swapaxes(0, 1)
        return embeddings
