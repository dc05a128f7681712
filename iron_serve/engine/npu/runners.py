"""The two ways to serve from the NPU: all of the model on it, or only prompts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from iron_serve.engine.kv import PageList, new_kv
from iron_serve.engine.model import Model
from iron_serve.engine.npu.decode import SLOTS, Decoder
from iron_serve.engine.npu.layers import upload_layers
from iron_serve.engine.npu.prefill import CHUNK_ROWS, Prefill
from iron_serve.engine.runner import Span, cover
from iron_serve.operators.npu.catalogue import MOST_TOP_K, DeviceError
from iron_serve.operators.npu.recording import NpuDevice
from iron_serve.weights.packed import Weights

LEAST_HYBRID_ROWS = 128  # a Ryzen's cores get through fewer in the time that the NPU takes for its shortest chunk


class NpuModel:
    checks_drafts = False  # each row reads all of the weights again
    step_rows = CHUNK_ROWS
    logit_rows = SLOTS  # so that no more sequences run than can keep their KV on the NPU

    def __init__(self, weights: Weights, device: NpuDevice, context: int, resident: bool = True) -> None:
        self.vocabulary, self.context, self._config = weights.config.vocabulary, context, weights.config
        self._npu, layers = device.npu, upload_layers(device.npu, weights, with_shared=True)
        self._prefill = Prefill(device, weights, layers, context, resident)
        self._decoder = Decoder(device.npu, weights, layers)
        self._logits = np.empty((SLOTS, self.vocabulary), np.float32)
        self.least_chunk = int(self._prefill.least_seconds / self._decoder.kv_seconds) + 1  # fewer go one by one

    def new_kv(self) -> list[PageList]:
        return new_kv(self._config, self.context)

    def forward(self, spans: Sequence[Span]) -> list[np.ndarray | int]:
        cover(spans, self.context, self.logit_rows)
        results: list[np.ndarray | int] = []
        try:
            for span in spans:
                self._run(span, results)
        except DeviceError:
            self._decoder.forget_all()
            self._npu.reset()
            raise
        return results

    def _run(self, span: Span, results: list[np.ndarray | int]) -> None:
        silent, done = len(span.tokens) - span.logit_rows, 0
        if silent >= self.least_chunk:
            self._decoder.forget(span.kv)
            self._prefill.run(span, done := silent)
        draw = span.draw if span.logit_rows == 1 and span.draw and span.draw.top_k <= MOST_TOP_K else None
        for offset in range(done, len(span.tokens)):
            self._decoder.step(span, offset, wants_logits=offset >= silent)
            if offset >= silent:
                results.append(self._decoder.sample(draw) if draw else self._decoder.logits(self._logits[len(results)]))


class HybridModel(Model):
    """The NPU writes a prompt's pages, and the CPU goes on from them."""

    def __init__(
        self, weights: Weights, npu_weights: Weights, device: NpuDevice, context: int, resident: bool = True
    ) -> None:
        super().__init__(weights, device, context, step_rows=CHUNK_ROWS)
        layers = upload_layers(device.npu, npu_weights, with_shared=False)
        self._prefill = Prefill(device, npu_weights, layers, context, resident)
        self.least_chunk = LEAST_HYBRID_ROWS

    def _run(self, spans: Sequence[Span]) -> None:
        rest = []
        for span in spans:
            if (silent := len(span.tokens) - span.logit_rows) >= self.least_chunk:
                self._prefill.run(span, silent)
                span = replace(span, start=span.start + silent, tokens=span.tokens[silent:])
            rest.append(span)
        if any(span.tokens for span in rest):
            super()._run(rest)


def npu_runner(
    packed: Weights, for_cpu: Weights | None, device: NpuDevice, context: int, resident: bool
) -> NpuModel | HybridModel:
    """With weights for the CPU, it is the hybrid."""
    if for_cpu is None:
        return NpuModel(packed, device, context, resident)
    return HybridModel(for_cpu, packed, device, context, resident)
