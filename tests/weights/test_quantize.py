from pathlib import Path

import gguf
import numpy as np
import pytest
from ml_dtypes import bfloat16

from iron_serve.kernels import rows
from iron_serve.kernels.activations import Activations
from iron_serve.kernels.matmul import matmul
from iron_serve.kernels.panels import Q4_0, Q4_1, Q6_K, Q8_0, pack
from iron_serve.kernels.pool import Program
from iron_serve.weights.checkpoint import Tensor
from iron_serve.weights.quantize import round_to, split_blocks
from tests.support.logits import relative_error


def as_the_kernels_see(codes, device):
    """Multiply the identity by the packed matrix."""
    matrix = pack(codes)
    x, out = (
        Activations.empty(matrix.inputs, matrix.inputs),
        np.empty((matrix.inputs, 32 * len(matrix.panels)), np.float32),
    )
    x.floats[:] = np.eye(matrix.inputs)
    device.pool.run(Program([[rows.quantize(x)], [matmul(device.isa, x, matrix, out)]]))
    return out.T[: matrix.outputs]


@pytest.mark.parametrize("layout", [Q4_0, Q4_1, Q6_K, Q8_0], ids=lambda layout: layout.name)
def test_gguf_blocks_run_as_they_are(layout, device):
    kind, rng = gguf.GGMLQuantizationType[layout.name], np.random.default_rng(0)
    blocks = rng.integers(0, 256, (70, 512 // layout.block, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    for half in {Q6_K: [-1], Q4_1: [0, 1]}.get(layout, [0]):
        blocks.view(np.float16)[..., half] = rng.normal(size=blocks.shape[:2])
    raw = blocks.reshape(70, -1)
    want = gguf.dequantize(raw, kind)
    seen = as_the_kernels_see(split_blocks(raw, layout), device)
    np.testing.assert_allclose(seen, want, rtol=1e-6, atol=1e-7 * np.abs(want).max())
    np.testing.assert_array_equal(Tensor(Path(), 0, kind, (70, 512)).floats(raw), want)


@pytest.mark.parametrize("layout", [Q4_0, Q8_0], ids=lambda layout: layout.name)
@pytest.mark.parametrize("size", [1, 1e-4])
def test_rounding_is_as_good_as_llama_cpps(layout, size, device):
    weights, kind = (
        np.float32(np.random.default_rng(0).normal(0, size, (64, 256))),
        gguf.GGMLQuantizationType[layout.name],
    )
    weights[3] = 0
    theirs = relative_error(gguf.dequantize(gguf.quantize(weights, kind), kind), weights)
    assert relative_error(as_the_kernels_see(round_to(weights, layout), device), weights) < 1.01 * theirs


def test_weights_trained_on_a_4_bit_grid_keep_it(device):
    rng = np.random.default_rng(0)
    codes = rng.integers(-7, 8, (64, 8, 32))
    weights = (codes * rng.uniform(0.001, 0.01, (64, 8, 1))).astype(bfloat16).astype(np.float32).reshape(64, -1)
    assert relative_error(as_the_kernels_see(round_to(weights, Q4_0), device), weights) < 0.005
