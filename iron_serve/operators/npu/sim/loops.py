"""The simulator's inner loops. They are compiled on first use and never cached, so that only npu-sim pays for them."""

from collections.abc import Callable

import numpy as np
from numba import njit

from iron_serve.kernels.tiles import Function, fma, from_bits, load, pointer, sign_extend, store, to_float, zeros
from iron_serve.operators.npu.packing import BFP_BIAS
from iron_serve.weights.q4nx import BLOCK_BYTES, BLOCK_INPUTS, HEADER_BYTES

STEPS = 2.0 ** (np.arange(256) - BFP_BIAS)  # of a bfp group, by its exponent
compiled: Callable[[Function], Function] = njit(nogil=True, error_model="numpy")


def multiply(blocks: np.ndarray, x: np.ndarray, together: int) -> np.ndarray:
    """Return W x, for the bytes of q4nx blocks in which `together` bands take turns."""
    out = np.empty((len(blocks) // (len(x) // BLOCK_INPUTS * BLOCK_BYTES), 2, 2, 8), np.float32)
    _multiply(blocks, x, x.reshape(-1, 32).sum(axis=1), together, out)
    return out.swapaxes(2, 3).reshape(-1)


@compiled
def _multiply(blocks: np.ndarray, x: np.ndarray, sums: np.ndarray, together: int, out: np.ndarray) -> None:
    """`out` is [band, half, even or odd, 8]. A byte's low nibble, and a word's low bf16, is an even output's."""
    across = len(x) // BLOCK_INPUTS
    for band in range(len(out)):
        for half in range(2):
            even = odd = zeros(1, 8)
            for group in range(8 * across):
                index = (band // together * across + group // 8) * together + band % together
                block = pointer(blocks.ctypes.data, np.uint8) + index * BLOCK_BYTES
                codes = block + HEADER_BYTES + 2048 * half + 256 * (group % 8)
                low = high = zeros(1, 8)
                for column in range(32):
                    pairs, value = sign_extend(load(codes + 8 * column, 8)), x[32 * group + column]
                    low, high = fma(to_float(pairs & 15), value, low), fma(to_float(pairs >> 4 & 15), value, high)
                words = pointer(block, np.int32) + 16 * (group % 8) + 8 * half
                scales, minimums = load(words, 8), load(words + 128, 8)
                even = even + from_bits(scales << 16) * low + from_bits(minimums << 16) * sums[group]
                odd = odd + from_bits(scales & -65536) * high + from_bits(minimums & -65536) * sums[group]
            store(pointer(out.ctypes.data, np.float32) + 32 * band + 16 * half, even)
            store(pointer(out.ctypes.data, np.float32) + 32 * band + 16 * half + 8, odd)


@compiled
def dequantise(headers: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> None:
    """Fill weights [64, inputs] from a pair of bands, given as [blocks, 2, ...]. It rounds down to bf16."""
    for row in range(64):
        band, r = row // 32, row % 32
        for group in range(weights.shape[1] // 32):
            block, g = group // 8, group % 8
            scale, minimum = headers[block, band, 32 * g + r], headers[block, band, 256 + 32 * g + r]
            for c in range(32):
                pair = codes[block, band, 2048 * (r // 16) + 8 * (32 * g + c) + r % 16 // 2]
                weights[row, 32 * group + c] = minimum + scale * np.float32(pair >> 4 * (r % 2) & 15)
    bits = weights.view(np.uint32).reshape(-1)
    for i in range(len(bits)):
        bits[i] = (bits[i] + 0xFFFF * (bits[i] >> 31)) & 0xFFFF0000


@compiled
def encode_bfp(weights: np.ndarray, out: np.ndarray) -> None:
    """Fill out [inputs / 128, 8, 16, 8, 9] from weights [64, inputs], rounding down."""
    bits = weights.view(np.int32)
    for row in range(64):
        for k in range(0, weights.shape[1], 8):
            exponent = 0
            for i in range(8):
                exponent = max(exponent, bits[row, k + i] >> 23 & 255)
            entry, inverse = (k // 128, row // 8, k % 128 // 8, row % 8), 1 / STEPS[exponent]
            out[(*entry, 0)] = exponent
            for i in range(8):
                out[(*entry, 1 + i)] = int(np.floor(weights[row, k + i] * inverse)) & 255


@compiled
def decode_bfp(entries: np.ndarray, weights: np.ndarray) -> None:
    """Fill weights [outputs, inputs] from int8 entries [outputs / 64, inputs / 128, 8, 16, 8, 9]."""
    for row in range(len(weights)):
        for k in range(0, weights.shape[1], 8):
            entry = (row // 64, k // 128, row % 64 // 8, k % 128 // 8, row % 8)
            step = np.float32(STEPS[entries[(*entry, 0)] & 255])
            for i in range(8):
                weights[row, k + i] = step * entries[(*entry, 1 + i)]
