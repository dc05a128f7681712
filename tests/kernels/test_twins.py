"""The kernels equal their twins, and the twins equal plain float64 arithmetic."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16

from iron_serve.kernels import check, twins
from iron_serve.kernels.isa import AVX2, ISAS, supported
from iron_serve.kernels.startup import CHECK_COMMAND
from iron_serve.machine import default_threads

RNG = np.random.default_rng(1)
PLAIN_LOWERING = """
import dataclasses, sys
from iron_serve.kernels import check, isa
plain = dataclasses.replace(isa.ISAS[sys.argv[1]], name="plain", features=())
for name, got, want in check.Check(plain).products():
    assert (got == want).all(), name
"""
ZEN5 = """
from iron_serve.kernels import isa, matmul, panels
for layout in panels.LAYOUTS.values():
    assembly = matmul.matmul_kernel(isa.AVX512, layout).compiled._library.get_asm_str()
    assert "%zmm" in assembly and ("vpdpbusd" in assembly or layout is panels.BF16)
"""


@pytest.mark.parametrize(("seed", "threads"), [(1, 1), (2, 3), (3, 16)])
def test_kernels_equal_their_twins(isa, seed, threads):
    assert check.Check(isa, seed, threads).mismatches() == []


@pytest.fixture(scope="module")
def other_targets(isa, tmp_path_factory):
    """Each compiles in a process and a cache of its own, and they share the cores."""

    def run(words, **variables):
        cache = {"NUMBA_CACHE_DIR": str(tmp_path_factory.mktemp("kernels"))}
        return pool.submit(subprocess.run, words, env=os.environ | cache | variables, check=True)

    with ThreadPoolExecutor(default_threads()) as pool:
        others = (other.name for other in supported() if other is not isa)
        runs = {name: run([*CHECK_COMMAND, name, tmp_path_factory.mktemp(name)]) for name in others}
        runs |= {f"plain {name}": run([sys.executable, "-c", PLAIN_LOWERING, name]) for name in ("avx512", "avx2")}
        if AVX2 in supported():
            runs["zen5"] = run([sys.executable, "-c", ZEN5], NUMBA_CPU_NAME="znver5", NUMBA_CPU_FEATURES="")
    return runs


@pytest.mark.parametrize("name", ISAS)
def test_every_instruction_set(name, isa, other_targets):
    if name not in other_targets:
        pytest.skip("the other tests run on it" if ISAS[name] is isa else f"this CPU lacks {name}")
    other_targets[name].result()


@pytest.mark.parametrize("name", ["avx512", "avx2"])
def test_each_structure_through_the_generic_lowering(name, other_targets):
    other_targets[f"plain {name}"].result()


def test_avx512_compiles_for_zen5(other_targets):
    if "zen5" not in other_targets:
        pytest.skip("needs an x86 LLVM target")
    other_targets["zen5"].result()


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
