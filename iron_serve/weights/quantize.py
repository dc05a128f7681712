"""Stored rows to integer codes: GGUF's own codes where the kernels run them, otherwise by rounding."""

import numpy as np
from ml_dtypes import bfloat16

from iron_serve.kernels.panels import BF16, Q4_0, Q4_1, Q6_K, Q8_0, Codes, Layout

ROUNDED = {4: Q4_0, 8: Q8_0, 16: BF16}

# The code that a group's largest weight may take. Trying several recovers the step of weights that quantisation-aware
# training has already put on a 4-bit grid, where max / 8 alone would round them a second time.
PEAK_CODES = {Q4_0: (-8, -7, -6, -5), Q8_0: (127,)}


def split_blocks(raw: np.ndarray, layout: Layout) -> Codes:
    """Take apart rows of GGUF blocks, changing no value."""
    if layout is BF16:
        return Codes(layout, raw.view(bfloat16))
    blocks = raw.reshape(len(raw), -1, layout.block_bytes // 32)

    def rows(part: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(part).reshape(len(raw), -1)

    halves = blocks.view(np.float16)
    if layout is Q8_0:
        return Codes(layout, rows(blocks[..., 2:] ^ 0x80), rows(halves[..., 0]))
    if layout is Q6_K:
        low = _fields(rows(blocks[..., :128]), 64, bits=4)
        high = _fields(rows(blocks[..., 128:192]), 32, bits=2)
        return Codes(layout, low | high << 4, rows(halves[..., -1]), subscales=rows(blocks[..., 192:208]).view(np.int8))
    codes = _fields(rows(blocks[..., -16:]), 16, bits=4)
    return Codes(layout, codes, rows(halves[..., 0]), rows(halves[..., 1]) if layout is Q4_1 else None)


def q6_k_floats(raw: np.ndarray) -> np.ndarray:
    """The QAT release's embedding tables are read at every step, and this is four times as fast as `gguf`."""
    parts = split_blocks(raw, Q6_K)
    assert parts.scales is not None and parts.subscales is not None
    scales = parts.scales.astype(np.float32).repeat(Q6_K.block // Q6_K.group, axis=1) * parts.subscales
    steps = (parts.codes.view(np.int8) - Q6_K.zero).reshape(len(raw), -1, Q6_K.group)
    return (steps * scales[..., None]).reshape(len(raw), -1)


def _fields(packed: np.ndarray, run: int, bits: int) -> np.ndarray:
    """GGUF gives the lowest field of a run of bytes, then the next field of the same run, and so on."""
    mask = (2**bits - 1) * 0x0101010101010101
    fields = [(packed.view(np.uint64) >> shift & mask).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(fields, axis=2).reshape(len(packed), -1).view(np.uint8)


def round_to(weights: np.ndarray, layout: Layout) -> Codes:
    if layout is BF16:
        return Codes(layout, weights.astype(bfloat16))
    groups = weights.reshape(-1, layout.group)
    peaks = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1)

    def steps_for(scales: np.ndarray) -> np.ndarray:
        steps = groups / np.where(scales == 0, np.inf, scales.astype(np.float32))
        return np.clip(np.rint(steps, out=steps), -layout.zero, layout.zero - 1, out=steps)

    def error(scales: np.ndarray) -> np.ndarray:
        difference = steps_for(scales) * scales.astype(np.float32) - groups
        return np.einsum("ij,ij->i", difference, difference)

    choices = [(peaks / code).astype(np.float16) for code in PEAK_CODES[layout]]
    scales = np.choose(np.argmin([error(c) for c in choices], axis=0)[:, None], choices) if choices[1:] else choices[0]
    codes = (steps_for(scales) + layout.zero).astype(np.uint8)
    return Codes(layout, codes.reshape(weights.shape), scales.reshape(len(weights), -1))


def round_with_minimums(weights: np.ndarray) -> Codes:
    """Round to 4 bits with bf16 scales and minimums. Each group takes the better of Q4_0's grid and its own range."""
    groups, symmetric = weights.reshape(-1, Q4_1.group), round_to(weights, Q4_0).scales
    assert symmetric is not None
    least, step = groups.min(axis=1, keepdims=True), symmetric.reshape(-1, 1).astype(np.float32)
    grids = np.array([(step, -Q4_0.zero * step), ((groups.max(axis=1, keepdims=True) - least) / 15, least)])
    scales, minimums = grids.astype(bfloat16).astype(np.float32).swapaxes(0, 1)
    codes = np.clip(np.rint((groups - minimums) / np.where(scales == 0, np.inf, scales)), 0, 15)
    differences = codes * scales + minimums - groups
    best = np.einsum("cij,cij->ci", differences, differences).argmin(axis=0), np.arange(len(groups))
    return Codes(Q4_1, *(part[best].reshape(len(weights), -1) for part in (codes.astype(np.uint8), scales, minimums)))
