"""A slow twin for each kernel: the same roundings in the same order, one term at a time, with no packing or tiles.

numpy only carries independent outputs side by side. Every value is float32 unless it says otherwise.
"""

from collections.abc import Sequence

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import ArrayLike

from iron_serve.kernels.activations import GROUP, SMALLEST_PEAK
from iron_serve.kernels.attention import PAGE
from iron_serve.kernels.numerics import EXP_LIMIT, LN2_HIGH, LN2_LOW, LOG2_E
from iron_serve.kernels.panels import BF16, Codes
from iron_serve.kernels.rows import GATES, SLICE, UNCLIPPED, Bounds

Array = np.ndarray


def quantize(x: Array) -> tuple[Array, Array]:
    """Return integer codes shaped like x, and a scale for each group."""
    groups = x.reshape(len(x), -1, GROUP)
    peaks = np.maximum(np.abs(groups).max(axis=2), SMALLEST_PEAK)
    return np.rint(groups * (127 / peaks)[..., None]).astype(np.int64).reshape(x.shape), peaks * (1 / 127)


def matmul(x: Array, matrix: Codes) -> Array:
    layout = matrix.layout
    if layout is BF16:
        return _float_product(x, matrix.codes.astype(np.float32).T)
    assert matrix.scales is not None
    codes, row_scales = quantize(x)
    total = np.zeros((len(x), len(matrix.codes)), np.float32)
    weights, zero = matrix.codes.astype(np.int64), layout.zero
    if matrix.subscales is not None:
        weights, zero = (weights - zero) * matrix.subscales.repeat(layout.group, axis=1), 0
    for k in range(0, x.shape[1], GROUP):
        inputs, row_scale = codes[:, k : k + GROUP], row_scales[:, k // GROUP, None]
        sums = inputs @ weights[:, k : k + GROUP].T
        row_total = row_scale * inputs.sum(axis=1, keepdims=True).astype(np.float32)
        total = _fma(_fma(sums, row_scale, row_total * -zero), matrix.scales[:, k // layout.block], total)
        if matrix.minimums is not None:
            total = _fma(matrix.minimums[:, k // layout.block], row_total, total)
    return total


def normalize(x: Array, weight: Array, epsilon: float) -> Array:
    squares = np.zeros((*x.shape[:-1], 32), np.float32)
    for part in np.split(x, x.shape[-1] // 32, axis=-1):
        squares = _fma(part, part, squares)
    return x * (1 / np.sqrt(_fold(squares) / x.shape[-1] + epsilon)) * weight


def add(total: Array, update: Array, weight: Array | None, epsilon: float, factor: float) -> Array:
    return (total + (update if weight is None else normalize(update, weight, epsilon))) * factor


def prepare_heads(x: Array, weight: Array, epsilon: float | None, rotation: Array | None) -> Array:
    heads = x.reshape(len(x), -1, len(weight))
    heads = heads * weight if epsilon is None else normalize(heads, weight, epsilon)
    if rotation is not None:
        (a, b), (cos, sin) = np.split(heads, 2, axis=2), np.split(rotation[:, None], 2, axis=2)
        heads = np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2)
    return heads.reshape(x.shape)


def gate(x: Array, values: Array | None, function: str, bounds: Sequence[Bounds] = UNCLIPPED) -> Array:
    x, (a, b) = x.clip(*bounds[0]), GATES[function]
    factors = 1 if values is None else values.clip(*bounds[1])
    return (x / (1 + _exp(x * _fma(x * x, -b, -a))) * factors).clip(*bounds[2])


def soft_cap(x: Array, cap: float) -> Array:
    return (1 - 2 / (1 + _exp(x * (2 / cap)))) * cap


def sum_exponentials(x: Array, shift: float) -> Array:
    weights = _exp(x[: len(x) // SLICE * SLICE] - shift).reshape(-1, SLICE // 32, 32)
    return _fold(np.asarray(sum(weights.swapaxes(0, 1))))[:, 0]


def attend(queries: Array, keys: Array, values: Array, window: int) -> Array:
    """One position's query heads [heads, size] over their KV head's [positions, size], which ends at that position."""
    keys, values = (x.astype(bfloat16).astype(np.float32) for x in (keys, values))
    oldest, partials = max(0, len(keys) - window), []
    for base in range(oldest - oldest % PAGE, len(keys), PAGE):
        start, stop = max(oldest, base), min(len(keys), base + PAGE)
        scores = np.full((len(queries), PAGE), -np.inf, np.float32)
        scores[:, start - base : stop - base] = _float_product(queries, keys[start:stop].T)
        peak = scores.max(axis=1, keepdims=True)
        weights = _exp(scores - peak)
        mixed = _float_product(weights[:, start - base : stop - base], values[start:stop])
        partials.append((peak, _fold(np.asarray(sum(np.split(weights, PAGE // 32, axis=1)))), mixed))
    peak, weight, mixed = partials[0]
    for next_peak, next_weight, next_mixed in partials[1:]:
        top = np.maximum(peak, next_peak)
        old, new = _exp(peak - top), _exp(next_peak - top)
        peak, weight, mixed = top, _fma(next_weight, new, weight * old), _fma(next_mixed, new, mixed * old)
    return mixed * (1 / weight)


def _float_product(x: Array, y: Array) -> Array:
    total = np.zeros((len(x), y.shape[1]), np.float32)
    for k in range(len(y)):
        total = _fma(x[:, k, None], y[k], total)
    return total


def _fma(x: ArrayLike, y: ArrayLike, z: ArrayLike) -> Array:
    """The product of two float32 is exact in float64."""
    a, b, c = (np.asarray(value, np.float32).astype(np.float64) for value in (x, y, z))
    return np.asarray(a * b + c, np.float32)


def _fold(x: Array) -> Array:
    while x.shape[-1] > 1:
        x = np.add(*np.split(x, 2, axis=-1))
    return x


def _exp(x: Array) -> Array:
    x = np.clip(x, -EXP_LIMIT, EXP_LIMIT)
    n = np.rint(x * LOG2_E)
    r = _fma(n, -LN2_LOW, _fma(n, -LN2_HIGH, x))
    series = np.asarray(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1, 1):
        series = _fma(series, r, coefficient)
    return np.ldexp(series, n.astype(np.int32))
