"""How long the NPU should take, from AMD's published timings on a Ryzen AI 7 350. None of it was measured by us."""

from iron_serve.operators.npu.catalogue import (
    ATTENTION_ROWS,
    DecodeLayer,
    LMHead,
    Operator,
    PrefillAttention,
    ProjectionGEMM,
)
from iron_serve.weights.npu_geometry import WINDOW

DISPATCH = 130e-6  # the smallest dispatches take 107 to 160 us
CONTEXT_SWITCH = 2.6e-3  # a third party's figure: AMD gives none

# Each rate is what is left of a published time after one dispatch.
LAYER_BYTES = 60e9  # E2B's four types of layer take 555, 612, 810 and 874 us
LAYER_KEY = 0.1e-6  # a global layer takes 68 us more at position 700 than at 5
HEAD_BYTES = 69e9  # 3774 us for E2B
GEMM_MACS = 6.8e12  # 1024 x 2560 x 10240 in 4101 us
GLOBAL_BLOCK, SLIDING_BLOCK = 155e-6, 50e-6  # 128 queries by 128 keys: 1704 us for 10 of them; 2158 us for 40
STREAMING_BYTES = 52e9  # AXPY's. It stands in for DequantBFP and Sample, which have no published time


def seconds(operator: Operator, **values: int) -> float:
    """Return the time of one call, without any context switch."""
    sizes = operator.sizes(**values)
    match operator:
        case DecodeLayer(sliding=sliding):
            work = sizes["proj"] / LAYER_BYTES + (0 if sliding else values["context_len"] * LAYER_KEY)
        case LMHead():
            work = sizes["w"] / HEAD_BYTES
        case ProjectionGEMM(rows, inputs, outputs):
            work = rows * inputs * outputs / GEMM_MACS
        case PrefillAttention(sliding=sliding):
            starts = range(values["L_begin"], values["L_end"], ATTENTION_ROWS)
            blocks = sum(1 + (min(start, WINDOW) if sliding else start) // ATTENTION_ROWS for start in starts)
            work = blocks * (SLIDING_BLOCK if sliding else GLOBAL_BLOCK)
        case _:
            work = sum(sizes.values()) / STREAMING_BYTES
    return DISPATCH + work
