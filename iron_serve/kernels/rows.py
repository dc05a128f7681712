"""Kernels that work along rows: norms, residuals, rotations and gates. Arrays are contiguous float32."""

import math
from collections.abc import Sequence
from itertools import chain

import numpy as np

from iron_serve.kernels.activations import Activations, quantize_span
from iron_serve.kernels.launch import Call, Kernel
from iron_serve.kernels.numerics import exp
from iron_serve.kernels.tiles import (
    Bytes,
    Floats,
    Tile,
    fma,
    inlined,
    load,
    maximum,
    minimum,
    row_sum,
    sqrt,
    store,
    zeros,
)

LANES = 32
SLICE = 512  # elements in a unit of elementwise work, so that threads share even one row

# Both gates are x * sigmoid(x * (a + b * x^2)).
GATES = {"gelu": (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)), "silu": (1.0, 0.0)}

Bounds = tuple[float, float]  # the least and the most
UNBOUNDED = (-math.inf, math.inf)
UNCLIPPED = (UNBOUNDED,) * 3  # for `gate`


def quantize(x: Activations) -> Call:
    """Bring x's int8 form up to date with its floats."""
    return _quantize.bind(-(-x.floats.size // SLICE), x.floats, x.records, x.floats.size)


@Kernel
def _quantize(first: int, last: int, _: Bytes, x: Floats, records: Bytes, size: int) -> None:
    quantize_span(x, records, first * SLICE, min(last * SLICE, size))


def normalize(x: np.ndarray, weight: np.ndarray, epsilon: float, out: Activations) -> Call:
    """out = RMSNorm(x) * weight"""
    return _normalize.bind(len(x), x, weight, epsilon, out.floats, out.records, x.shape[1])


@Kernel
def _normalize(
    first: int, last: int, _: Bytes, x: Floats, weight: Floats, epsilon: float, out: Floats, records: Bytes, width: int
) -> None:
    for start in range(first * width, last * width, width):
        _scale_row(x + start, weight, width, True, epsilon, out + start)
        quantize_span(out, records, start, start + width)


def add(total: np.ndarray, update: np.ndarray, weight: np.ndarray | None, epsilon: float, factor: float) -> Call:
    """total = (total + RMSNorm(update) * weight) * factor; without a weight, the update is added as it is."""
    normalized = weight is not None
    return _add.bind(len(total), total, update, weight, normalized, epsilon, factor, total.shape[1])


@Kernel
def _add(
    first: int, last: int, _: Bytes,
    total: Floats, update: Floats, weight: Floats, normalized: int, epsilon: float, factor: float, width: int,
) -> None:  # fmt: skip
    for start in range(first * width, last * width, width):
        inverse = inverse_rms(update + start, width, epsilon)
        for i in range(0, width, LANES):
            term = load(update + start + i, LANES)
            if normalized:
                term = term * inverse * load(weight + i, LANES)
            store(total + start + i, (load(total + start + i, LANES) + term) * factor)


def rotation_by(angles: np.ndarray) -> np.ndarray:
    """Return the rows that `prepare_heads` takes: cosines, then sines."""
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)


def prepare_heads(x: np.ndarray, weight: np.ndarray, epsilon: float | None, rotation: np.ndarray | None) -> Call:
    """In place, for each head of each row: RMSNorm if there is an epsilon, times weight, then RoPE.

    Element j turns with element j + half the head.
    """
    size = len(weight)
    options = (epsilon is not None, epsilon or 0.0, rotation, rotation is not None)
    return _prepare_heads.bind(x.size // size, x, weight, *options, x.shape[1] // size, size)


@Kernel
def _prepare_heads(
    first: int, last: int, _: Bytes,
    x: Floats, weight: Floats, normalized: int, epsilon: float, rotation: Floats, rotated: int, heads: int, size: int,
) -> None:  # fmt: skip
    half = size // 2
    for unit in range(first, last):
        head, turn = x + unit * size, rotation + unit // heads * size
        _scale_row(head, weight, size, normalized, epsilon, head)
        for j in range(0, half if rotated else 0, 16):
            a, b = load(head + j, 16), load(head + half + j, 16)
            cos, sin = load(turn + j, 16), load(turn + half + j, 16)
            store(head + j, a * cos - b * sin)
            store(head + half + j, b * cos + a * sin)


def clip(x: np.ndarray, bounds: Bounds, out: Activations | np.ndarray) -> Call:
    """out = x held within bounds. A plain array gets no int8 form."""
    floats, records = (out.floats, out.records) if isinstance(out, Activations) else (out, None)
    return _clip.bind(-(-x.size // SLICE), x, *bounds, floats, records, records is not None, x.size)


@Kernel
def _clip(
    first: int, last: int, _: Bytes,
    x: Floats, least: float, most: float, out: Floats, records: Bytes, quantized: int, size: int,
) -> None:  # fmt: skip
    for unit in range(first, last):
        start, stop = unit * SLICE, min((unit + 1) * SLICE, size)
        for i in range(start, stop, LANES):
            store(out + i, _within(load(x + i, LANES), least, most))
        if quantized:
            quantize_span(out, records, start, stop)


def gate(x: Activations, values: np.ndarray | None, function: str, bounds: Sequence[Bounds] = UNCLIPPED) -> Call:
    """x = function(x) * values, or function(x) alone. The bounds are for x, the values and the result."""
    options = (values, values is not None, *GATES[function], *chain(*bounds))
    return _gate.bind(-(-x.floats.size // SLICE), x.floats, x.records, *options, x.floats.size)


@Kernel
def _gate(
    first: int, last: int, _: Bytes, gates: Floats, records: Bytes, values: Floats, gated: int, a: float, b: float,
    least_gate: float, most_gate: float, least_value: float, most_value: float, least: float, most: float, size: int,
) -> None:  # fmt: skip
    for unit in range(first, last):
        start, stop = unit * SLICE, min((unit + 1) * SLICE, size)
        for i in range(start, stop, LANES):
            x = _within(load(gates + i, LANES), least_gate, most_gate)
            x = x / (1.0 + exp(x * fma(x * x, -b, -a)))
            if gated:
                x = x * _within(load(values + i, LANES), least_value, most_value)
            store(gates + i, _within(x, least, most))
        quantize_span(gates, records, start, stop)


def soft_cap(x: np.ndarray, cap: float) -> Call:
    """x = cap * tanh(x / cap)"""
    return _soft_cap.bind(-(-x.size // SLICE), x, cap, 2 / cap, x.size)


@Kernel
def _soft_cap(first: int, last: int, _: Bytes, x: Floats, cap: float, slope: float, size: int) -> None:
    for i in range(first * SLICE, min(last * SLICE, size), LANES):
        store(x + i, capped(load(x + i, LANES), cap, slope))


def sum_exponentials(x: np.ndarray, shift: float, out: np.ndarray) -> Call:
    """out[i] = the sum of exp(x - shift) over the i-th whole SLICE of x"""
    return _sum_exponentials.bind(len(x) // SLICE, x, shift, out)


@Kernel
def _sum_exponentials(first: int, last: int, _: Bytes, x: Floats, shift: float, out: Floats) -> None:
    for unit in range(first, last):
        total = zeros(1, LANES)
        for i in range(unit * SLICE, (unit + 1) * SLICE, LANES):
            total = total + exp(load(x + i, LANES) - shift)
        store(out + unit, row_sum(total))


@inlined
def capped(x: Tile, cap: float, slope: float) -> Tile:
    """`slope` is 2 / cap. The last term keeps a NaN, which exp's clamp would pass off as a number."""
    return (1.0 - 2.0 / (1.0 + exp(x * slope))) * cap + (x - x)


@inlined
def _within(x: Tile, least: float, most: float) -> Tile:
    return minimum(maximum(x, least), most)


@inlined
def inverse_rms(x: Floats, width: int, epsilon: float) -> Tile:
    squares = zeros(1, LANES)
    for i in range(0, width, LANES):
        squares = fma(load(x + i, LANES), load(x + i, LANES), squares)
    return 1.0 / sqrt(row_sum(squares) / width + epsilon)


@inlined
def _scale_row(x: Floats, weight: Floats, width: int, normalized: int, epsilon: float, out: Floats) -> None:
    inverse = inverse_rms(x, width, epsilon) if normalized else zeros(1, 1) + 1.0
    for i in range(0, width, LANES):
        store(out + i, load(x + i, LANES) * inverse * load(weight + i, LANES))
