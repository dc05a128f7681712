"""Number formats and elementary functions on tiles."""

import math

from iron_serve.kernels.tiles import (
    Tile,
    bits_of,
    fma,
    from_bits,
    inlined,
    low_half,
    maximum,
    minimum,
    rint,
    sign_extend,
    to_int,
)

EXP_LIMIT = 60.0  # e^-60 is nothing beside 1, yet products with it stay clear of slow subnormal numbers
LOG2_E = 1 / math.log(2)
LN2_HIGH = 0.693359375  # few enough bits that its multiples are exact
LN2_LOW = math.log(2) - LN2_HIGH
HALF_TO_FLOAT_BIAS = 2.0**112


@inlined
def from_bf16(bits: Tile) -> Tile:
    return from_bits(sign_extend(bits) << 16)


@inlined
def to_bf16(x: Tile) -> Tile:
    """Round to nearest, ties to even."""
    bits = bits_of(x)
    return low_half((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


@inlined
def from_half(bits: Tile) -> Tile:
    """Widen finite float16 bits without the instruction for it, which not every CPU has."""
    return from_bits((sign_extend(bits) << 13) & 0x8FFFE000) * HALF_TO_FLOAT_BIAS


@inlined
def exp(x: Tile) -> Tile:
    """e^x = 2^n * e^r with |r| <= ln(2) / 2, by Taylor's series: within 3e-7 of the true value."""
    x = minimum(maximum(x, -EXP_LIMIT), EXP_LIMIT)
    n = rint(x * LOG2_E)
    r = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, x))
    series = fma(fma(fma(fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6), r, 0.5), r, 1.0), r, 1.0)
    return from_bits(bits_of(series) + (to_int(n) << 23))
