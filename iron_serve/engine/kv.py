"""Keys and values in pages of bf16, allocated as sequences grow."""

import numpy as np
from ml_dtypes import bfloat16

from iron_serve.kernels.attention import PAGE, page_elements
from iron_serve.kernels.launch import aligned
from iron_serve.weights.config import ModelConfig


def bytes_per_token(config: ModelConfig) -> int:
    """Return what a position costs while it is within every window."""
    return sum(2 * _page_elements(config, kind) for kind in range(len(config.attentions))) // PAGE


def _page_elements(config: ModelConfig, kind: int) -> int:
    attention = config.attentions[kind]
    return page_elements(len(config.kv_owners(kind)), attention.kv_heads, attention.head_size)


class PageList:
    """One sequence's pages for all the layers of one kind of attention."""

    def __init__(self, elements: int, window: int, context: int) -> None:
        self._elements, self.window = elements, window
        self.pages: dict[int, np.ndarray] = {}
        self.table = np.zeros(-(-context // PAGE), np.int64)  # the pages' addresses, for the kernels

    def cover(self, start: int, stop: int) -> None:
        """Hold just the pages that positions `start` to `stop` write or can see."""
        for index in range(min(self.pages, default=0), self.first_seen(start)):
            del self.pages[index]
        for index in range(start // PAGE, -(-stop // PAGE)):
            if index not in self.pages:
                self.adopt(index, aligned((self._elements,), bfloat16))

    def first_seen(self, position: int) -> int:
        """Return the index of the first page that a position can see."""
        return max(0, position + 1 - self.window) // PAGE

    def adopt(self, index: int, page: np.ndarray) -> None:
        self.pages[index], self.table[index] = page, page.ctypes.data

    def adopt_copy(self, index: int, page: np.ndarray) -> None:
        self.adopt(index, aligned(page.shape, bfloat16))
        self.pages[index][:] = page


def new_kv(config: ModelConfig, context: int) -> list[PageList]:
    """Return an empty cache for one sequence: a page list for each kind of attention."""
    return [
        PageList(_page_elements(config, kind), attention.window or context, context)
        for kind, attention in enumerate(config.attentions)
    ]
