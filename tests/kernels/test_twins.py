"""The kernels equal their twins, and the twins equal plain float64 arithmetic."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

from iron_serve.kernels import check, twins
from iron_serve.kernels.isa import AVX2, AVX512, ISAS, supported
from iron_serve.kernels.startup import CHECK_COMMAND, compile_for, prepare_kernels

RNG = np.random.default_rng(1)


@pytest.mark.parametrize(("seed", "threads"), [(1, 1), (2, 3), (3, 16)])
def test_kernels_equal_their_twins(isa, seed, threads):
    assert check.Check(isa, seed, threads).mismatches() == []


@pytest.mark.parametrize("name", ISAS)
def test_every_instruction_set(name, isa, tmp_path):
    if ISAS[name] is isa:
        pytest.skip("the other tests run on it")
    if ISAS[name] not in supported():
        pytest.skip(f"this CPU lacks {name}")
    subprocess.run([*CHECK_COMMAND, name, tmp_path], check=True)


@pytest.fixture
def spare_cache(isa, tmp_path):
    """A stranger among the checked kernels would have them all compiled again."""
    compile_for(isa, tmp_path)
    yield
    prepare_kernels()


@pytest.mark.usefixtures("spare_cache")
@pytest.mark.parametrize("path", [AVX512, AVX2], ids=lambda path: path.name)
def test_each_structure_through_the_generic_lowering(path):
    plain = replace(path, name=f"plain_{path.name}", features=())
    assert all(np.array_equal(got, want) for _, got, want in check.Check(plain).products())


def test_avx512_compiles_for_zen5(tmp_path):
    if AVX2 not in supported():
        pytest.skip("needs an x86 LLVM target")
    program = (
        "from iron_serve.kernels import isa, matmul, panels\n"
        "for layout in panels.LAYOUTS.values():\n"
        "    assembly = matmul.matmul_kernel(isa.AVX512, layout).compiled._library.get_asm_str()\n"
        "    assert '%zmm' in assembly and ('vpdpbusd' in assembly or layout is panels.BF16)"
    )
    target = {"NUMBA_CPU_NAME": "znver5", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=os.environ | target, check=True)


def test_the_check_notices_one_wrong_bit(isa, monkeypatch):
    right = twins.soft_cap
    monkeypatch.setattr(twins, "soft_cap", lambda x, cap: np.nextafter(right(x, cap), np.float32(99)))
    assert check.Check(isa).mismatches() == ["soft_cap"]


def test_elementwise_twins():
    x = np.float32([np.linspace(-90, 90, 3200), RNG.normal(size=3200)])
    exact, ones = x.astype(np.float64), np.ones_like(x)
    gelu = exact / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (exact + 0.044715 * exact**3)))
    np.testing.assert_allclose(twins.gate(x, ones, "gelu"), gelu, rtol=2e-6, atol=1e-7)
    np.testing.assert_allclose(twins.gate(x, ones, "silu"), exact / (1 + np.exp(-exact)), rtol=2e-6, atol=1e-7)
    np.testing.assert_allclose(twins.soft_cap(x, 30), 30 * np.tanh(exact / 30), atol=1e-5)
    normalized = exact / np.sqrt((exact**2).mean(axis=1, keepdims=True) + 0.5)
    np.testing.assert_allclose(twins.normalize(x, ones[0], 0.5), normalized, rtol=1e-6)


def test_attention_twin():
    queries = RNG.standard_normal((4, 64), np.float32)
    keys, values = RNG.standard_normal((2, 400, 64)).astype(bfloat16).astype(np.float32)
    weights = np.exp(queries.astype(np.float64) @ keys[-290:].T)
    want = weights @ values[-290:] / weights.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(twins.attend(queries, keys, values, 290), want, atol=2e-5)
