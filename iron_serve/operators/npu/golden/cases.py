"""Pack each golden case as the engine packs a model, run it, and measure the outputs against AMD's."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from iron_serve.kernels.panels import BF16, Q4_1, Codes, Matrix, pack
from iron_serve.operators.npu import packing
from iron_serve.operators.npu.catalogue import (
    GEMM_M,
    UP_GATE_RUN,
    DecodeLayer,
    DequantBFP,
    LMHead,
    Operator,
    PrefillAttention,
    ProjectionGEMM,
    q4nx_bytes,
)
from iron_serve.operators.npu.golden import inputs
from iron_serve.operators.npu.interface import Npu
from iron_serve.weights.npu_geometry import GEOMETRIES, HEADS
from iron_serve.weights.q4nx import Q4NX, pack_bands

FOLDER = Path(__file__).parent
NAMES = {
    **{name: f"attn_{name}" for name in ("q", "k", "v", "q_norm", "k_norm")},
    **{name: f"ffn_{name}" for name in ("up", "gate", "down")},
    "o": "attn_output",
    "per_layer_projection": "proj",
    "input": "attn_norm",
    "post_attention": "post_attention_norm",
    "pre_feedforward": "ffn_norm",
    "post_feedforward": "post_ffw_norm",
    "post_layernorm": "post_norm",
}
BF16_OUTPUT = 0.005  # relative L2 error allowed of float arithmetic that only rounds its result

Arrays = dict[str, np.ndarray]
Errors = Iterator[tuple[str, float, float]]  # what was measured, its error, and the most that it may be


@dataclass(frozen=True)
class Case:
    operator: Operator
    buffers: Arrays  # those that are left out start as zeros
    errors: Callable[[Arrays, bool], Errors]  # of the buffers after the call; hardware has bounds of its own
    values: dict[str, int] = field(default_factory=dict)

    def run(self, npu: Npu) -> Errors:
        sizes = self.operator.sizes(**self.values)
        buffers = {name: npu.allocate(size) for name, size in sizes.items()}
        for name, data in self.buffers.items():
            buffers[name].fill(data)
        npu.run(self.operator, *buffers.values(), **self.values)
        for buffer in buffers.values():
            buffer.to_host()
        return self.errors({name: buffer.host for name, buffer in buffers.items()}, npu.is_hardware)


@cache
def recorded() -> dict[str, Any]:
    return json.loads((FOLDER / "expected.json").read_bytes())


def expected(key: str) -> np.ndarray:
    with np.load(FOLDER / "expected.npz") as outputs:
        return outputs[key]


def layer_case(name: str) -> Case:
    case, given = inputs.LAYER_CASES[name], inputs.layer_inputs(name)
    layer = DecodeLayer(GEOMETRIES[case.hidden], "swa" in case.layer_type, "skip" in case.layer_type)
    matrices = {key: _q4nx(m) for key, m in given.quantised.items()}
    matrices |= {key: pack(Codes(BF16, m)) for key, m in given.dense.items()}
    vectors = {NAMES.get(key, key): vector for key, vector in given.norms.items()}
    vectors |= {"layer_output_scale": given.layer_output_scale, "slice": given.per_layer_slice}
    vectors |= {"rotation": expected(f"{name}.cos_sin").reshape(-1)}
    rows = layer.cache_rows(case.max_l)
    buffers = {
        "x": np.stack([given.hidden, np.zeros_like(given.hidden), given.embedding]),
        "proj": packing.proj(layer, {NAMES.get(key, key): matrix for key, matrix in matrices.items()}),
        "rms": packing.rms(vectors),
        "rope_rms": packing.rope_rms(layer, vectors),
        "kv": _cache(given.keys, given.values, rows),
    }

    def errors(after: Arrays, hardware: bool) -> Errors:
        new_row = after["kv"].view(bfloat16).reshape(2, rows, -1)[:, case.context_len % rows]
        outputs = {"x": after["x"].view(bfloat16)[: case.hidden]}
        for part, got in (outputs if layer.shared else outputs | {"k": new_row[0], "v": new_row[1]}).items():
            reference, bound = ("device", 0.03 if part == "x" else 0.005) if hardware else ("exact", 0.01)
            yield part, _relative(got, expected(f"{name}.{reference}.{part}")), bound

    return Case(layer, buffers, errors, {"context_len": case.context_len, "max_l": case.max_l})


def head_case(name: str) -> Case:
    case, given = inputs.HEAD_CASES[name], inputs.head_inputs(name)

    def errors(after: Arrays, hardware: bool) -> Errors:
        got, want = after["y"].view(bfloat16).astype(np.float32), expected(f"{name}.y")
        if hardware:  # 2.5% of the largest logit before the cap, the error of its tanh, and a step of bf16
            peak = case.softcap * np.arctanh(np.abs(want).max() / case.softcap)
            yield "y", float(np.abs(got - want).max()), float(0.025 * peak + 0.038 * case.softcap + 0.125)
        else:
            yield "y", _relative(got, want), BF16_OUTPUT

    w = packing.interleaved(_q4nx(given.weight).panels, packing.HEAD_BANDS)
    return Case(
        LMHead(case.hidden, case.vocab, case.softcap), {"w": w, "x": np.stack([given.hidden, given.norm])}, errors
    )


def attention_case(name: str) -> Case:
    case, given = inputs.ATTENTION_CASES[name], inputs.attention_inputs(name)
    operator = PrefillAttention(case.kv_heads, case.sliding)

    def errors(after: Arrays, hardware: bool) -> Errors:
        got = after["o"].view(bfloat16).reshape(-1, HEADS, operator.head_size)[recorded()[name]["rows"]]
        want = expected(f"{name}.o").reshape(got.shape)
        if hardware:
            yield "o, on average", float(np.abs(got - want).mean()), 0.02
            yield "o, at worst", float(np.abs(got - want).max()), 0.25
        else:
            yield "o", _relative(got, want), BF16_OUTPUT

    buffers = {"q": given.queries, "kv": _cache(given.keys, given.values, case.max_l)}
    return Case(operator, buffers, errors, {"L_begin": case.begin, "L_end": case.end, "max_l": case.max_l})


def dequant_source(name: str) -> np.ndarray:
    matrices = [_q4nx(matrix) for matrix in inputs.dequant_inputs(name).values()]
    blocks = (
        packing.up_gate(*matrices) if matrices[1:] else packing.interleaved(matrices[0].panels, packing.LAYER_BANDS)
    )
    return blocks.reshape(-1)


def dequant_case(name: str, output: str) -> Case:
    case = inputs.DEQUANT_CASES[name]
    operator = DequantBFP(case.inputs, case.outputs, alternating=output != "out")
    start = q4nx_bytes(UP_GATE_RUN * case.inputs) if output == "out_gate" else 0

    def errors(after: Arrays, hardware: bool) -> Errors:
        _, _, digest = recorded()[name]["buffers"][output]["parts"]["all"]
        yield "the checksum of out", float(hashlib.sha256(after["out"].data).hexdigest() != digest), 0

    return Case(operator, {"qw": dequant_source(name)[start : start + operator.sizes()["qw"]]}, errors)


def gemm_case(name: str) -> Case:
    """No output of AMD's is recorded: its reference is the plain product, and this is its bound."""
    weights = inputs.pack_b_inputs(name)
    rows = np.random.default_rng(0).standard_normal((GEMM_M, weights.shape[1])).astype(bfloat16)

    def errors(after: Arrays, hardware: bool) -> Errors:
        a, b = rows.astype(np.float32), weights.astype(np.float32).T
        units = np.abs(after["C"].view(bfloat16).reshape(len(a), -1) - a @ b) / (np.abs(a) @ np.abs(b)) * 2**8
        yield "C", float(units.max()), 4 + len(b) / 2**16

    return Case(ProjectionGEMM(GEMM_M, *weights.shape[::-1]), {"A": rows, "B": packing.bfp(weights)}, errors)


def _q4nx(matrix: inputs.Quantised) -> Matrix:
    outputs, width = matrix.codes.shape
    return Matrix(Q4NX, outputs, width, pack_bands(Codes(Q4_1, matrix.codes, matrix.scales, matrix.minimums)))


def _cache(keys: np.ndarray, values: np.ndarray, rows: int) -> np.ndarray:
    cache, kept = np.zeros((2, rows, *keys.shape[1:]), bfloat16), np.arange(len(keys))[-rows:]
    cache[:, kept % rows] = keys[kept], values[kept]
    return cache


def _relative(got: np.ndarray, want: np.ndarray) -> float:
    return float(np.linalg.norm(got.reshape(want.shape) - want) / np.linalg.norm(want))


# The names of the cases for one model start with it.
DECODE_CASES: dict[str, Callable[[], Case]] = {
    **{name: partial(layer_case, name) for name in inputs.LAYER_CASES},
    **{name: partial(head_case, name) for name in inputs.HEAD_CASES},
}
PREFILL_CASES: dict[str, Callable[[], Case]] = {
    **{name: partial(attention_case, name) for name in inputs.ATTENTION_CASES},
    **{name: partial(gemm_case, name) for name in inputs.PACK_B_CASES},
    "dequant": partial(dequant_case, "dequant", "out"),
    **{f"dequant_{part}": partial(dequant_case, "dequant_up_gate", f"out_{part}") for part in ("up", "gate")},
}
