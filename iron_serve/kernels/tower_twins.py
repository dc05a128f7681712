"""Twins, as in `twins`, of the kernels that only the vision and audio towers use."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from iron_serve.kernels.conformer import MOST_NEARBY, SIDE
from iron_serve.kernels.rows import LANES
from iron_serve.kernels.twins import Array, _exp, _float_product, _fma, _fold, normalize, soft_cap


def downsample(x: Array, filters: Array, norm: Array, epsilon: float) -> Array:
    """`filters` is [outputs, 9 * channels]."""
    windows = sliding_window_view(np.pad(x, ((1, 1), (1, 1), (0, 0))), (SIDE, SIDE, x.shape[2]))[::2, ::2]
    y = _float_product(windows.reshape(-1, filters.shape[1]), filters.T)
    mean = _fold(np.asarray(sum(np.split(y, len(filters) // LANES, axis=1)))) / len(filters)
    return np.maximum(normalize(y - mean, norm, epsilon), 0).reshape(*windows.shape[:2], -1)


def convolve_gated(x: Array, taps: Array) -> Array:
    a, b = np.split(x, 2, axis=1)
    gated, total = np.pad(a / (1 + _exp(-b)), ((len(taps) - 1, 0), (0, 0))), np.zeros_like(a)
    for index, tap in enumerate(taps):
        total = _fma(gated[index : index + len(x)], tap, total)
    return total


def attend_nearby(queries: Array, keys: Array, values: Array, relative: Array, cap: float) -> Array:
    """One row's heads [heads, size] over [rows, heads, size], which ends at that row."""
    keys, values = keys[::-1][: len(relative)], values[::-1][: len(relative)]
    keys, sums = keys + relative[: len(keys)], np.zeros((*keys.shape[:2], LANES), np.float32)
    for i in range(0, queries.shape[1], LANES):
        sums = _fma(queries[:, i : i + LANES], keys[..., i : i + LANES], sums)
    scores = np.full((len(queries), MOST_NEARBY), -np.inf, np.float32)
    scores[:, : len(keys)] = soft_cap(_fold(sums)[..., 0].T, cap)
    weights = _exp(scores - scores.max(axis=1, keepdims=True))
    weights, total = weights / _fold(weights), np.zeros_like(queries)
    for distance, value in enumerate(values):
        total = _fma(value, weights[:, distance, None], total)
    return total
