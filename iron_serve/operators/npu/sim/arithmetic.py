"""What each operator computes, in float32. Only DequantBFP and Sample imitate the hardware's rounding.

Buffers arrive as uint8, cut to the size that the call touches. Nothing here uses the engine's kernels or its graph.
"""

import math
from fractions import Fraction
from functools import singledispatch
from itertools import accumulate

import numpy as np
from ml_dtypes import bfloat16

from iron_serve.operators.npu import catalogue
from iron_serve.operators.npu.catalogue import ATTENTION_ROWS, DECODE_ROWS, MOST_TOP_K, UP_GATE_RUN, Operator, require
from iron_serve.operators.npu.packing import HEAD_BANDS, LAYER_BANDS
from iron_serve.operators.npu.sim import loops
from iron_serve.weights.npu_geometry import EPSILON, HEADS, WINDOW
from iron_serve.weights.q4nx import BLOCK_BYTES, HEADER_BYTES

Array = np.ndarray


@singledispatch
def compute(operator: Operator, *buffers: Array, **values: int) -> None:
    raise TypeError(operator)


@compute.register
def _decode_layer(
    op: catalogue.DecodeLayer,
    x: Array, proj: Array, rms: Array, rope_rms: Array, kv: Array, context_len: int, max_l: int
) -> None:  # fmt: skip
    hidden, _, embedding = _floats(x).reshape(3, -1)
    before_attention, after_attention, before_mlp, after_mlp = _floats(rms).reshape(4, -1)
    vectors = {name: _floats(rope_rms)[place] for name, place in op.rope_rms.items()}

    def times(name: str, vector: Array) -> Array:
        return loops.multiply(proj[op.proj[name]], vector, LAYER_BANDS)

    def dense(name: str, vector: Array) -> Array:
        return (vector @ _floats(proj[op.proj[name]]).reshape(-1, len(vector), 32)).reshape(-1)

    def rotated(name: str, vector: Array) -> Array:
        a, b = np.split(_norm(times(name, vector).reshape(-1, op.head_size), vectors[f"{name}_norm"]), 2, axis=1)
        cos, sin = np.split(vectors["rotation"], 2)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=1)

    rows, normed = op.cache_rows(max_l), _norm(hidden, before_attention)
    cache, seen = kv.view(bfloat16).reshape(2, rows, -1, op.head_size), min(rows, context_len + 1)
    # Masked rows are read too, and share exponents with those in use.
    require(not cache[1, seen : seen + -seen % DECODE_ROWS].any(), op, "zeros in the values past its position")
    if not op.shared:
        values = _norm(times("attn_v", normed).reshape(-1, op.head_size), 1)
        cache[:, context_len % rows] = rotated("attn_k", normed), values
    attended = _attend(rotated("attn_q", normed)[None], cache[:, :seen], np.ones((1, seen), bool))
    hidden += _norm(times("attn_output", attended.reshape(-1)), after_attention)
    up, gate = times("up_gate", _norm(hidden, before_mlp)).reshape(-1, 2, UP_GATE_RUN).swapaxes(0, 1)
    hidden += _norm(times("ffn_down", (_gelu(gate) * up).reshape(-1)), after_mlp)
    projected = dense("per_layer_model_proj", embedding) / math.sqrt(len(hidden))
    per_layer = (_norm(projected, vectors["per_layer_proj_norm"]) + vectors["slice"]) / math.sqrt(2)
    hidden += _norm(dense("proj", per_layer * _gelu(dense("inp_gate", hidden))), vectors["post_norm"])
    x.view(bfloat16)[: len(hidden)] = hidden * vectors["layer_output_scale"]


@compute.register
def _lm_head(op: catalogue.LMHead, y: Array, w: Array, x: Array) -> None:
    logits = loops.multiply(w, _norm(*_floats(x).reshape(2, -1)), HEAD_BANDS)
    y.view(bfloat16)[:] = op.softcap * np.tanh(logits / op.softcap)


@compute.register
def _prefill_attention(
    op: catalogue.PrefillAttention, o: Array, q: Array, kv: Array, L_begin: int, L_end: int, max_l: int
) -> None:  # fmt: skip
    shape = (-1, ATTENTION_ROWS, HEADS, op.head_size)
    cache, window = kv.view(bfloat16).reshape(2, max_l, -1, op.head_size), WINDOW if op.sliding else max_l
    blocks = zip(range(L_begin, L_end, ATTENTION_ROWS), _floats(q).reshape(shape), strict=True)
    for out, (start, queries) in zip(o.view(bfloat16).reshape(shape), blocks, strict=True):
        first, stop = max(0, start - window), start + ATTENTION_ROWS
        ages = np.arange(start, stop)[:, None] - np.arange(first, stop)
        out[:] = _attend(queries, cache[:, first:stop], (ages >= 0) & (ages < window))


@compute.register
def _dequant_bfp(op: catalogue.DequantBFP, qw: Array, out: Array) -> None:
    pairs, weights = qw.reshape(-1, op.inputs // 256, 2, BLOCK_BYTES), np.empty((64, op.inputs), np.float32)
    for index, entries in enumerate(out.reshape(-1, op.inputs // 128, 8, 16, 8, 9)):
        run = UP_GATE_RUN // 64
        blocks = pairs[index + index // run * run if op.alternating else index]
        loops.dequantise(_floats(blocks[..., :HEADER_BYTES]), blocks[..., HEADER_BYTES:], weights)
        loops.encode_bfp(weights, entries)


@compute.register
def _projection_gemm(op: catalogue.ProjectionGEMM, a: Array, b: Array, c: Array) -> None:
    weights = np.empty((op.outputs, op.inputs), np.float32)
    loops.decode_bfp(b.view(np.int8).reshape(-1, op.inputs // 128, 8, 16, 8, 9), weights)
    c.view(bfloat16).reshape(op.rows, -1)[:] = _floats(a).reshape(op.rows, -1) @ weights.T


@compute.register
def _sample(op: catalogue.Sample, logits: Array, draws: Array, tokens: Array, token: Array) -> None:
    values, temperature = _floats(logits), draws.view(np.float32)[0]
    _, top_k, low, high = draws.view(np.uint32).tolist()
    require(bool(values.max() < np.inf), op, "logits without NaN or +inf")
    chosen = values.argmax()
    if temperature:
        require(top_k > 0 and temperature > 0 and high < 2**21, op, "a positive temperature and top-k, and 53 bits")
        candidates = np.flatnonzero(values >= np.sort(values)[-min(top_k, MOST_TOP_K)])
        exponents = values[candidates] / temperature - values.max() / temperature
        sums = list(accumulate(Fraction(math.exp(exponent)) for exponent in exponents.tolist()))
        chosen = next(
            i for i, total in zip(candidates, sums, strict=True) if total * 2**53 > (high << 32 | low) * sums[-1]
        )
    tokens.view(np.int32)[0] = token.view(np.int32)[0] = chosen


def _floats(raw: Array) -> Array:
    return raw.view(bfloat16).astype(np.float32)


def _norm(x: Array, weight: Array | int) -> Array:
    return x * weight / np.sqrt((x * x).mean(axis=-1, keepdims=True) + EPSILON)


def _gelu(x: Array) -> Array:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _attend(queries: Array, cache: Array, visible: Array) -> Array:
    """Queries are [rows, heads, size], the cache [2, positions, KV heads, size] and `visible` [rows, positions]."""
    keys, values = cache.astype(np.float32).swapaxes(1, 2)
    rows, _, size = queries.shape
    grouped = queries.reshape(rows, len(keys), -1, size).transpose(1, 2, 0, 3)
    scores = np.where(visible, grouped @ keys[:, None].swapaxes(2, 3), -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed = weights @ values[:, None] / weights.sum(axis=-1, keepdims=True)
    return mixed.transpose(2, 0, 1, 3).reshape(queries.shape)
