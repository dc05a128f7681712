import hashlib

import numpy as np
import pytest

from iron_serve.engine.inputs import Inputs
from iron_serve.operators.npu import packing
from iron_serve.operators.npu.golden import cases, inputs
from iron_serve.operators.npu.sim import loops
from iron_serve.weights.packed import Weights
from tests.npu import models

CASES = cases.DECODE_CASES | cases.PREFILL_CASES


def assert_recorded(name, buffer, array):
    want, data = cases.recorded()[name]["buffers"][buffer], array.tobytes()
    assert len(data) >= want["bytes"]
    for part, (start, count, digest) in want["parts"].items():
        assert hashlib.sha256(data[start : start + count]).hexdigest() == digest, (buffer, part)


@pytest.mark.parametrize("name", CASES)
def test_buffers_and_outputs_are_those_of_amds_references(name, npu):
    case = CASES[name]()
    if name.startswith(("e2b", "e4b")):
        for buffer in cases.recorded()[name]["buffers"]:
            assert_recorded(name, buffer, case.buffers[buffer])
    errors = list(case.run(npu))
    assert errors
    assert all(error <= bound for _, error, bound in errors), errors


@pytest.mark.parametrize("name", inputs.DEQUANT_CASES)
def test_dequant_input(name):
    assert_recorded(name, "qw", cases.dequant_source(name))


@pytest.mark.parametrize("name", inputs.PACK_B_CASES)
def test_bfp_under_each_rounding(name):
    weights = inputs.pack_b_inputs(name)
    assert_recorded(name, "conv_even", packing.bfp(weights))
    floored = np.empty((len(weights) // 64, weights.shape[1] // 128, 8, 16, 8, 9), np.uint8)
    for rows, entries in zip(np.split(weights.astype(np.float32), len(floored)), floored, strict=True):
        loops.encode_bfp(rows, entries)
    assert_recorded(name, "floor", floored)


@pytest.mark.parametrize("name", inputs.LAYER_CASES)
def test_the_engines_rotation(name):
    case, ours = inputs.LAYER_CASES[name], Inputs(Weights(models.config("e2b"), None, None, {}, {}, {}))
    rotation = ours.rotation(0 if "swa" in case.layer_type else 1, case.context_len)
    np.testing.assert_allclose(rotation.ravel(), cases.expected(f"{name}.cos_sin").ravel(), atol=2**-7)
