"""Put weights into the byte layouts that the operators read. A wrong layout gives garbage, and no error."""

from collections.abc import Mapping

import numpy as np
from ml_dtypes import bfloat16

from iron_serve.kernels.panels import PANEL, Matrix
from iron_serve.operators.npu.catalogue import DECODE_ROWS, UP_GATE_RUN, DecodeLayer
from iron_serve.weights.q4nx import BLOCK_BYTES

NORMS = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
LAYER_BANDS, HEAD_BANDS = 2, 4
BFP_GROUP, BFP_BIAS = 8, 133  # a group is an exponent E, then int8 values t, each meaning t * 2^(E - 133)


def interleaved(bands: np.ndarray, together: int) -> np.ndarray:
    """Reorder q4nx blocks so that neighbouring bands take turns."""
    return bands.reshape(len(bands) // together, together, -1, BLOCK_BYTES).swapaxes(1, 2)


def up_gate(up: Matrix, gate: Matrix) -> np.ndarray:
    runs = np.stack([m.panels.reshape(-1, UP_GATE_RUN // PANEL, m.panels.shape[1]) for m in (up, gate)], axis=1)
    return interleaved(runs.reshape(-1, runs.shape[-1]), LAYER_BANDS)


def proj(layer: DecodeLayer, matrices: Mapping[str, Matrix]) -> np.ndarray:
    """The bf16 matrices go in as they are: their panels are the operator's tiling."""
    blob = np.empty(layer.proj["proj"].stop, np.uint8)
    for name, place in layer.proj.items():
        if name == "up_gate":
            part = up_gate(matrices["ffn_up"], matrices["ffn_gate"])
        else:
            matrix = matrices[name]
            part = interleaved(matrix.panels, LAYER_BANDS) if matrix.layout.bits == 4 else matrix.panels
        blob[place].reshape(part.shape)[...] = part
    return blob


def rms(vectors: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([vectors[name] for name in NORMS]).astype(bfloat16)


def rope_rms(layer: DecodeLayer, vectors: Mapping[str, np.ndarray]) -> np.ndarray:
    """What `vectors` lacks is left zero."""
    blob = np.zeros(layer.sizes(context_len=0, max_l=DECODE_ROWS)["rope_rms"] // 2, bfloat16)
    for name in layer.rope_rms.keys() & vectors.keys():
        blob[layer.rope_rms[name]] = vectors[name]
    return blob


def bfp(weights: np.ndarray) -> np.ndarray:
    """Return ProjectionGEMM's B for weights [outputs, inputs], rounded to bf16 and then to the nearest even step."""
    outputs, inputs = weights.shape
    groups = weights.astype(bfloat16).reshape(outputs // 64, 8, 8, inputs // 128, 16, BFP_GROUP)
    groups = np.ascontiguousarray(groups.transpose(0, 3, 1, 4, 2, 5))
    exponents = np.maximum.reduce(np.moveaxis(groups.view(np.uint16) >> 7 & 255, -1, 0).copy())[..., None]
    steps = np.rint(np.ldexp(groups.astype(np.float32), BFP_BIAS - exponents.astype(np.int32))).clip(max=127)
    return np.concatenate([exponents.astype(np.uint8), steps.astype(np.int8).view(np.uint8)], axis=-1).reshape(-1)


def draw_row(temperature: float, top_k: int, uniform: int) -> np.ndarray:
    bits = np.float32(temperature).view(np.uint32)
    return np.array([bits, top_k, uniform & 0xFFFFFFFF, uniform >> 32], np.uint32)
