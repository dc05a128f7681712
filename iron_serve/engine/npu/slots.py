"""One sequence's keys and values on the NPU, kept there from one token to the next."""

import math

from iron_serve.engine.kv import PageList
from iron_serve.engine.npu.pages import read_pages, write_row
from iron_serve.operators.npu.interface import Buffer, Npu
from iron_serve.weights.config import ModelConfig


class Slot:
    """A slot starts as zeros and only grows, so the rows past its position are always zero, as DecodeLayer needs."""

    def __init__(self, npu: Npu, config: ModelConfig, kv: list[PageList], length: int, max_l: int) -> None:
        self.length, self.max_l = length, max_l
        self.caches: dict[int, Buffer] = {}  # by layer
        self._kinds = []
        for kind, (attention, pages) in enumerate(zip(config.attentions, kv, strict=True)):
            owners, rows = config.kv_owners(kind), attention.window or max_l
            shape = (len(owners), 2, rows, attention.kv_heads, attention.head_size)
            buffer = npu.allocate(2 * math.prod(shape))
            cache = buffer.array(*shape)
            if length:
                read_pages(pages, slice(None), max(0, length + 1 - rows), length, cache)
                for side in range(0, len(buffer), cache.strides[1]):
                    buffer.to_device(side, min(length, rows) * cache.strides[2])
            self._kinds.append((buffer, cache))
            self.caches |= {
                layer: buffer.view(i * cache.strides[0], cache.strides[0]) for i, layer in enumerate(owners)
            }

    def keep_new_row(self, kv: list[PageList]) -> None:
        """Copy the row that the layers have just written to the pages."""
        for (buffer, cache), pages in zip(self._kinds, kv, strict=True):
            _, side_bytes, row_bytes = cache.strides[:3]
            for start in range(self.length % cache.shape[2] * row_bytes, len(buffer), side_bytes):
                buffer.to_host(start, row_bytes)
            write_row(pages, self.length, cache)
        self.length += 1
