"""Run new tokens of some sequences, and return logits for the rows that want them."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from iron_serve.engine.buffers import Buffers
from iron_serve.engine.graph import record_step
from iron_serve.engine.kv import PageList, new_kv
from iron_serve.engine.runner import Span
from iron_serve.operators.cpu import Device, Operators
from iron_serve.weights.packed import Weights

STEP_ROWS = 240  # enough to hide the reading of the weights; more would only make other streams wait longer
LOGIT_ROWS = 16
RECORDINGS = 32


class Model:
    checks_drafts = True

    def __init__(
        self, weights: Weights, device: Device, context: int, step_rows: int = STEP_ROWS, logit_rows: int = LOGIT_ROWS
    ) -> None:
        self.vocabulary, self.context = weights.config.vocabulary, context
        self.step_rows, self.logit_rows = step_rows, logit_rows
        self._weights, self._device, self._config = weights, device, weights.config
        self._buffers = Buffers(weights.config, step_rows, logit_rows, context)
        self._frequencies = [np.array(attention.frequencies) for attention in weights.config.attentions]
        self._recording = lru_cache(RECORDINGS)(self._record)

    def new_kv(self) -> list[PageList]:
        return new_kv(self._config, self.context)

    def forward(self, spans: Sequence[Span]) -> np.ndarray:
        wanted, others = [], []  # (span, offset); rows that need logits go first, so later layers can take a prefix
        for span in spans:
            if span.start + len(span.tokens) > self.context:
                raise ValueError("a span passes the end of the context")
            for pages in span.kv:
                pages.cover(span.start, span.start + len(span.tokens))
            rows, cut = [(span, offset) for offset in range(len(span.tokens))], len(span.tokens) - span.logit_rows
            others += rows[:cut]
            wanted += rows[cut:]
        if len(wanted) > self.logit_rows:
            raise ValueError("a step wants more logits than its buffer holds")
        self._place(wanted + others)
        self._embed(wanted + others)
        self._device.run(self._recording(len(wanted) + len(others), len(wanted)))
        return self._buffers.logits[: len(wanted), : self.vocabulary]

    def final_states(self, rows: int) -> np.ndarray:
        """Return the normalised hidden states behind the last step's logits."""
        return self._buffers.scratch("normalized", rows, self._config.hidden).floats

    def _record(self, rows: int, logit_rows: int) -> Operators:
        ops = Operators(self._device)
        record_step(ops, self._weights, self._buffers, self.context, rows, logit_rows)
        return ops

    def _place(self, rows: list[tuple[Span, int]]) -> None:
        buffers, count = self._buffers, len(rows)
        buffers.positions[:count] = [span.start + offset for span, offset in rows]
        for kind, frequencies in enumerate(self._frequencies):
            buffers.page_tables[kind][:count] = [span.kv[kind].table.ctypes.data for span, _ in rows]
            angles = np.outer(buffers.positions[:count], frequencies)
            buffers.rotations[kind][:count] = np.concatenate([np.cos(angles), np.sin(angles)], axis=1)

    def _embed(self, rows: list[tuple[Span, int]]) -> None:
        """A soft token's embedding comes unscaled from its tower, and its per-layer input is that of token 0."""
        buffers, config, tables, count = self._buffers, self._config, self._weights.tables, len(rows)
        soft = {
            row: span.soft[at] for row, (span, offset) in enumerate(rows) if (at := span.start + offset) in span.soft
        }
        tokens = np.array([0 if row in soft else span.tokens[offset] for row, (span, offset) in enumerate(rows)])
        scale = math.sqrt(config.hidden) if config.family == "gemma4" else 1.0
        embeddings = tables["token_embd"].lookup(tokens) * scale
        for row, embedding in soft.items():
            embeddings[row] = embedding
        buffers.hidden.floats[:count] = buffers.embeddings.floats[:count] = embeddings
        if width := config.per_layer_width:
            slices = tables["per_layer_token_embd"].lookup(tokens).reshape(count, -1, width).transpose(1, 0, 2)
            np.multiply(slices, math.sqrt(width), out=buffers.per_layer[:, :count])
