"""Run new tokens of some sequences, and return logits for the rows that want them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from iron_serve.engine.buffers import Buffers
from iron_serve.engine.graph import record_step
from iron_serve.engine.kv import PageList, new_kv
from iron_serve.operators.cpu import Device, Operators
from iron_serve.weights.packed import Weights

STEP_ROWS = 240  # enough to hide the reading of the weights; more would only make other streams wait longer
LOGIT_ROWS = 16
RECORDINGS = 32


@dataclass(frozen=True)
class Span:
    """Tokens that continue one sequence."""

    kv: Any  # from the model's new_kv
    start: int
    tokens: Sequence[int]
    logit_rows: int  # how many of the last tokens need logits


class Runner(Protocol):
    """What the scheduler knows of a model."""

    vocabulary: int
    context: int
    step_rows: int
    logit_rows: int

    def new_kv(self) -> Any: ...

    def forward(self, spans: Sequence[Span]) -> np.ndarray:
        """Return the wanted logits in the order of the spans. They are valid until the next call."""
        ...


class Model:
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
        self._embed(np.array([span.tokens[offset] for span, offset in wanted + others]))
        self._device.run(self._recording(len(wanted) + len(others), len(wanted)))
        return self._buffers.logits[: len(wanted), : self.vocabulary]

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

    def _embed(self, tokens: np.ndarray) -> None:
        buffers, config, tables, count = self._buffers, self._config, self._weights.tables, len(tokens)
        scale = math.sqrt(config.hidden) if config.family == "gemma4" else 1.0
        buffers.hidden.floats[:count] = buffers.embeddings.floats[:count] = tables["token_embd"].lookup(tokens) * scale
        if width := config.per_layer_width:
            slices = tables["per_layer_token_embd"].lookup(tokens).reshape(count, -1, width).transpose(1, 0, 2)
            np.multiply(slices, math.sqrt(width), out=buffers.per_layer[:, :count])
