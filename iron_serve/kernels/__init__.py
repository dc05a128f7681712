"""Numba SIMD kernels: arrays in, arrays out, no knowledge of Gemma.

Blocking changes when an element is computed, never how. Every output sums its terms in one fixed order, so results
are the same bits for any tile, batch, thread count or instruction set, and equal those of `twins`.
"""
