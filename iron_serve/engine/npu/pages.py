"""Copy keys and values between the pages and the NPU's caches, which are [layers, K or V, rows, KV heads, size].

The pages are the only lasting copy. Whatever the NPU holds can be dropped, and filled from them again.
"""

import numpy as np

from iron_serve.engine.kv import PageList
from iron_serve.kernels.attention import PAGE
from iron_serve.kernels.panels import PANEL


def read_pages(pages: PageList, layers: slice, start: int, stop: int, cache: np.ndarray, base: int = 0) -> None:
    """Put positions `start` to `stop` into a cache whose row 0 is `base`, wrapping round at its end."""
    target = cache.view(np.uint16)
    for index in range(start // PAGE, -(-stop // PAGE)):
        first, last = max(start - index * PAGE, 0), min(stop - index * PAGE, PAGE)
        row = (index * PAGE - base) % cache.shape[2]
        for side, part in enumerate(_sides(pages.pages[index], cache)):
            rows = part[layers].reshape(len(cache), PAGE, *cache.shape[3:])
            target[:, side, row + first : row + last] = rows[:, first:last]


def write_row(pages: PageList, position: int, cache: np.ndarray) -> None:
    keys, values = _sides(pages.pages[position // PAGE], cache)
    row, slot = cache.view(np.uint16)[:, :, position % cache.shape[2]], position % PAGE
    keys[:, slot // PANEL, slot % PANEL] = row[:, 0]
    values[:, slot] = row[:, 1].reshape(values[:, slot].shape)


def _sides(page: np.ndarray, cache: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return views of a page's keys [layers, 4, 32, heads, size] and values [layers, 128, heads, size / 32, 32]."""
    heads, size = cache.shape[3:]
    keys = page.view(np.uint16).reshape(-1, heads, 2, PAGE // PANEL, size, PANEL)[:, :, 0]
    values = page.view(np.uint16).reshape(-1, heads, 2, size // PANEL, PAGE, PANEL)[:, :, 1]
    return keys.transpose(0, 2, 4, 1, 3), values.transpose(0, 3, 1, 2, 4)
