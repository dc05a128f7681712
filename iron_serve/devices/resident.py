"""A model that can give its memory and its NPU back while the server is idle."""

import gc
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from iron_serve.devices.placement import Placement, place_model
from iron_serve.engine.kv import PageList
from iron_serve.engine.runner import DraftChecker, Span
from iron_serve.settings import Settings


class Resident:
    """A Runner. Between `unload` and `reload` only its numbers may be used."""

    def __init__(self, placed: Placement, settings: Settings) -> None:
        model = placed.model
        self.vocabulary, self.context, self.checks_drafts = model.vocabulary, model.context, model.checks_drafts
        self.step_rows, self.logit_rows = model.step_rows, model.logit_rows
        self._placed = placed
        # Those numbers hold for one device, so `auto` may not choose again.
        chosen = "npu" if placed.npu else "cpu"
        self._settings = replace(settings, device=chosen) if settings.device == "auto" else settings

    def unload(self) -> None:
        npu = self._placed.npu and self._placed.npu.npu
        del self._placed
        gc.collect()
        if npu:
            npu.reset()  # drops its hardware contexts, which all processes share

    def reload(self) -> Placement:
        self._placed = place_model(self._settings)
        return self._placed

    def new_kv(self) -> list[PageList]:
        return self._placed.model.new_kv()

    def forward(self, spans: Sequence[Span]) -> Iterable[np.ndarray | int]:
        return self._placed.model.forward(spans)

    def final_states(self, rows: int) -> np.ndarray:
        assert isinstance(self._placed.model, DraftChecker)
        return self._placed.model.final_states(rows)
