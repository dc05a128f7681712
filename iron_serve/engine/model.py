"""Run new tokens of some sequences, and return logits for the rows that want them."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from iron_serve.engine.buffers import Buffers
from iron_serve.engine.graph import record_step
from iron_serve.engine.inputs import Inputs
from iron_serve.engine.kv import PageList, new_kv
from iron_serve.engine.runner import Span, cover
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
        self._inputs = Inputs(weights)
        self._recording = lru_cache(RECORDINGS)(self._record)

    def new_kv(self) -> list[PageList]:
        return new_kv(self._config, self.context)

    def forward(self, spans: Sequence[Span]) -> np.ndarray:
        cover(spans, self.context, self.logit_rows)
        self._run(spans)
        return self._buffers.logits[: sum(span.logit_rows for span in spans), : self.vocabulary]

    def final_states(self, rows: int) -> np.ndarray:
        """Return the normalised hidden states behind the last step's logits."""
        return self._buffers.scratch("normalized", rows, self._config.hidden).floats

    def _run(self, spans: Sequence[Span]) -> None:
        wanted, others = [], []  # rows that need logits go first, so later layers can take a prefix
        for span in spans:
            rows, cut = [(span, offset) for offset in range(len(span.tokens))], len(span.tokens) - span.logit_rows
            others += rows[:cut]
            wanted += rows[cut:]
        self._inputs.fill(self._buffers, wanted + others)
        self._device.run(self._recording(len(wanted) + len(others), len(wanted)))

    def _record(self, rows: int, logit_rows: int) -> Operators:
        ops = Operators(self._device)
        record_step(ops, self._weights, self._buffers, self.context, rows, logit_rows)
        return ops
