"""Run a prompt through the model graph, with its products and attention on the NPU. All that it leaves is pages."""

from collections.abc import Sequence

import numpy as np

from iron_serve.engine.buffers import Buffers
from iron_serve.engine.graph import record_step
from iron_serve.engine.inputs import Inputs
from iron_serve.engine.kv import PageList
from iron_serve.engine.npu.dequantised import dequantisations, register_layers
from iron_serve.engine.npu.layers import Layer
from iron_serve.engine.npu.pages import read_pages
from iron_serve.engine.runner import Span
from iron_serve.kernels import bfloats
from iron_serve.kernels.activations import Activations
from iron_serve.kernels.attention import PagedKv
from iron_serve.operators.npu import timings
from iron_serve.operators.npu.catalogue import ATTENTION_ROWS, Operator, PrefillAttention, require_finite
from iron_serve.operators.npu.interface import Buffer
from iron_serve.operators.npu.recording import NpuDevice, NpuOperators, gemms_for, rounded_up
from iron_serve.weights.npu_geometry import GLOBAL_HEAD, HEADS, WINDOW
from iron_serve.weights.packed import Weights

CHUNK_ROWS = 2048  # each chunk pays two context switches a layer, and other streams wait for it


def cache_size(rows: int) -> int:
    """Return a `max_l` that holds this many rows. Upstream runs only powers of two."""
    return max(CHUNK_ROWS, 1 << (rows - 1).bit_length())


class Prefill:
    def __init__(
        self, device: NpuDevice, weights: Weights, layers: Sequence[Layer], context: int, resident: bool
    ) -> None:
        self._device, self._weights, self._context = device, weights, context
        self._inputs, self._buffers = Inputs(weights), Buffers(weights.config, CHUNK_ROWS, 0, context)
        layers = [layer for layer in layers if not layer.operator.shared]
        geometry = layers[0].operator.geometry
        gemms = [gemms_for(matrix) for layer in layers for matrix in layer.matrices.values()]
        dequants = [operator for layer in layers for operator, _, _ in dequantisations(layer.operator)]
        attentions = [PrefillAttention(geometry.kv_heads, sliding) for sliding in (False, True)]
        operators: list[Operator] = [*dequants, *(gemm for heights in gemms for gemm in heights), *attentions]
        device.npu.compile(operators)

        # What the shortest chunk should take.
        repeated = [heights[-1] for heights in gemms] + ([] if resident else dequants)
        switches = len(layers) * (2 if resident else 4)
        self.least_seconds = sum(map(timings.seconds, repeated)) + switches * timings.CONTEXT_SWITCH

        # All that a chunk needs is pinned now, so that a lack of memory shows at start-up.
        register_layers(device, layers, resident)
        for layer in layers:
            for matrix in layer.matrices.values():
                device.operand(matrix)
        for name in "AC":
            device.staging(name, 2 * CHUNK_ROWS * geometry.mlp)
        for name in "qo":
            device.staging(name, 2 * (CHUNK_ROWS + ATTENTION_ROWS) * HEADS * GLOBAL_HEAD)
        device.staging("kv", 2 * 2 * cache_size(context) * geometry.kv_heads * GLOBAL_HEAD)

    def run(self, span: Span, count: int) -> None:
        """Write the keys and values of a span's first `count` tokens."""
        self._inputs.fill(self._buffers, [(span, offset) for offset in range(count)])
        ops = _PromptOperators(self._device, span, [a.head_size for a in self._weights.config.attentions])
        record_step(ops, self._weights, self._buffers, self._context, count, logit_rows=0)
        self._device.run(ops)
        require_finite(self._buffers.hidden.floats[:count])  # the prefix cache must not get such pages


class _PromptOperators(NpuOperators):
    def __init__(self, device: NpuDevice, span: Span, head_sizes: list[int]) -> None:
        super().__init__(device)
        self._start, self._pages = span.start, dict(zip(head_sizes, span.kv, strict=True))

    def attend(self, queries: np.ndarray, kv: PagedKv, window: int, partials: np.ndarray, out: Activations) -> None:
        """The operators take whole blocks of 128 positions, so the rows get filler before and after."""
        if not (count := len(queries)):
            return
        start, stop, width = self._start, self._start + count, queries.shape[1]
        operator = PrefillAttention(kv.heads, sliding=kv.head_size != GLOBAL_HEAD)
        begin, end = start - start % ATTENTION_ROWS, rounded_up(stop, ATTENTION_ROWS)
        # RoPE is already applied, so a window can be moved to the front of the cache.
        base, oldest = (max(0, begin - WINDOW), max(0, start + 1 - WINDOW)) if operator.sliding else (0, 0)
        values = {"L_begin": begin - base, "L_end": end - base, "max_l": cache_size(end - base)}
        sizes = operator.sizes(**values)
        o, q, cache = (self.device.staging(name, size) for name, size in sizes.items())
        real = slice(start - begin, stop - begin)

        def send_queries() -> None:
            filled = q.array(end - begin, width)
            filled[: real.start] = filled[real.stop :] = 0
            q.to_device(0, sizes["q"])

        self._record(bfloats.narrow(queries, q.array(end - begin, width)[real]))
        self._then(send_queries)
        self._then(_send_cache, self._pages[kv.head_size], kv, cache, values["max_l"], base, oldest, stop)
        self._then(self.device.npu.run, operator, o, q, cache, **values)
        self._then(o.to_host, 0, sizes["o"])
        self._record(bfloats.widen(o.array(end - begin, width)[real], out.floats))


def _send_cache(pages: PageList, kv: PagedKv, buffer: Buffer, max_l: int, base: int, oldest: int, stop: int) -> None:
    """Rows that are read but masked must be zero: neighbouring values share an exponent."""
    cache, rows = buffer.array(1, 2, max_l, kv.heads, kv.head_size), rounded_up(stop - base, ATTENTION_ROWS)
    cache[:, :, : oldest - base] = cache[:, :, stop - base : rows] = 0
    read_pages(pages, slice(kv.layer, kv.layer + 1), oldest, stop, cache, base)
    for side in range(2):
        buffer.to_device(side * cache.strides[1], rows * cache.strides[2])
