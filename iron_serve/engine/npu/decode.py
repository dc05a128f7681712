"""Run one token at a time through DecodeLayer, LMHead and Sample, with weights and KV resident on the NPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from iron_serve.engine.inputs import Inputs
from iron_serve.engine.kv import PageList
from iron_serve.engine.npu.layers import Layer
from iron_serve.engine.npu.prefill import cache_size
from iron_serve.engine.npu.slots import Slot
from iron_serve.engine.runner import Span
from iron_serve.engine.sampling import Draw
from iron_serve.operators.npu import packing, timings
from iron_serve.operators.npu.catalogue import DECODE_ROWS, DeviceError, LMHead, Sample, require_finite
from iron_serve.operators.npu.interface import Chain, LayerCall, Npu
from iron_serve.weights.npu_geometry import PER_LAYER
from iron_serve.weights.packed import Weights

SLOTS = 8


@dataclass(frozen=True)
class _Stream:
    slot: Slot
    kv_layers: Chain  # all that a token needs if it wants no logits
    all_layers: Chain


class Decoder:
    def __init__(self, npu: Npu, weights: Weights, layers: Sequence[Layer]) -> None:
        config = weights.config
        self._npu, self._config, self._layers, self._inputs = npu, config, layers, Inputs(weights)
        self._head, self._sample = (
            LMHead(config.hidden, config.vocabulary, config.soft_cap or 0),
            Sample(config.vocabulary),
        )
        npu.compile([*(layer.operator for layer in layers), self._head, self._sample])
        self._streams = WeakKeyDictionary[PageList, _Stream]()  # least recently used first
        owners = [layer.operator for layer in layers if not layer.operator.shared]
        self.kv_seconds = sum(timings.seconds(operator, context_len=0, max_l=DECODE_ROWS) for operator in owners)

        # The hidden state, the final norm and the embedding: the first two are LMHead's input as they stand.
        self._x = npu.allocate(2 * 3 * config.hidden)
        self._state = self._x.array(3, config.hidden)
        self._state[1] = weights.vectors["output_norm"]
        self._head_weights = npu.upload(packing.interleaved(weights.matrices["output"].panels, packing.HEAD_BANDS))
        self._y, self._draw, self._record, self._token = map(npu.allocate, self._sample.sizes().values())
        self._rms = [npu.upload(packing.rms(layer.vectors)) for layer in layers]

        # Every layer's rope_rms is a row of one buffer, so that a token fills and syncs them all at once.
        rows = np.stack([packing.rope_rms(layer.operator, layer.vectors) for layer in layers])
        self._rope = npu.allocate(rows.nbytes)
        self._rope_rows = self._rope.array(*rows.shape)
        self._rope_rows[:] = rows
        self._rope_views = [self._rope.view(start, rows.strides[0]) for start in range(0, rows.nbytes, rows.strides[0])]
        kinds = np.array([layer.kind for layer in config.layers])
        self._kinds = [np.flatnonzero(kinds == kind) for kind in range(len(config.attentions))]
        self._slices = np.empty((len(layers), 1, PER_LAYER), np.float32)

    def step(self, span: Span, offset: int, wants_logits: bool) -> None:
        position, stream = span.start + offset, self._stream(span.kv, span.start + offset)
        self._state[::2] = self._inputs.embed([(span, offset)], self._slices)
        for kind, members in enumerate(self._kinds):
            places = self._layers[members[0]].operator.rope_rms
            self._rope_rows[members, places["rotation"]] = self._inputs.rotation(kind, position)
            self._rope_rows[members, places["slice"]] = self._slices[members, 0]
        self._x.to_device()
        self._rope.to_device()
        (stream.all_layers if wants_logits else stream.kv_layers)(position)
        self._x.to_host(0, self._state.strides[0])
        require_finite(self._state[0])  # Sample would draw a token from it all the same
        stream.slot.keep_new_row(span.kv)
        if wants_logits:
            self._npu.run(self._head, self._y, self._head_weights, self._x)

    def logits(self, out: np.ndarray) -> np.ndarray:
        self._y.to_host()
        out[:] = self._y.array(len(out))
        return out

    def sample(self, draw: Draw) -> int:
        self._draw.fill(packing.draw_row(draw.temperature, draw.top_k, draw.uniform))
        self._npu.run(self._sample, self._y, self._draw, self._record, self._token)
        self._token.to_host()
        token = int(self._token.host.view(np.int32)[0])
        if not 0 <= token < self._sample.vocab:
            raise DeviceError(f"the NPU drew the token {token}, which is not in the vocabulary")
        return token

    def forget(self, kv: list[PageList]) -> None:
        self._streams.pop(kv[0], None)

    def forget_all(self) -> None:
        self._streams.clear()

    def _stream(self, kv: list[PageList], position: int) -> _Stream:
        """A cache hit, a rewind and an outgrown slot are all met by filling a new slot from the pages."""
        stream = self._streams.pop(kv[0], None)
        if stream is None or stream.slot.length != position or position == stream.slot.max_l:
            if len(self._streams) >= SLOTS:
                del self._streams[next(iter(self._streams))]
            slot = Slot(self._npu, self._config, kv, position, cache_size(position + 1))
            parts = zip(self._layers, self._rms, self._rope_views, self._config.layers, strict=True)
            calls = [
                LayerCall(layer.operator, (self._x, layer.proj, rms, rope_rms, slot.caches[place.kv_layer]))
                for layer, rms, rope_rms, place in parts
            ]
            owners = [call for call in calls if not call.operator.shared]
            stream = _Stream(slot, self._npu.chain(owners, slot.max_l), self._npu.chain(calls, slot.max_l))
        self._streams[kv[0]] = stream
        return stream
