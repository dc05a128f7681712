import sys

import pytest

from iron_serve.errors import StartupError
from iron_serve.kernels import startup
from iron_serve.kernels.isa import ISAS


@pytest.fixture
def fake_check(monkeypatch, tmp_path):
    """A machine with every instruction set, whose check runs the given code."""
    monkeypatch.setenv("IRON_SERVE_HOME", str(tmp_path))
    monkeypatch.delenv("IRON_SERVE_ISA", raising=False)
    monkeypatch.setattr(startup, "supported", lambda: list(ISAS.values()))
    monkeypatch.setattr(startup, "compile_for", lambda isa, folder: None)
    return lambda code: monkeypatch.setattr(startup, "CHECK_COMMAND", [sys.executable, "-c", f"import os, sys\n{code}"])


def test_a_crash_and_a_mismatch_each_step_down(fake_check, caplog):
    fake_check(
        "if sys.argv[1] == 'avx512': os._exit(132)\nif sys.argv[1] == 'avx2': sys.exit('wrong results from gelu')"
    )
    assert startup.prepare_kernels().name == "generic"
    assert "avx512 kernels failed their check (it crashed with status 132)" in caplog.text
    assert "avx2 kernels failed their check (wrong results from gelu)" in caplog.text


def test_a_pass_is_remembered(fake_check):
    fake_check("")
    startup.prepare_kernels()
    fake_check("sys.exit(1)")
    assert startup.prepare_kernels().name == "avx512"


def test_nothing_unchecked_is_used(fake_check):
    fake_check("sys.exit(1)")
    with pytest.raises(StartupError, match="no set of CPU kernels"):
        startup.prepare_kernels()


def test_the_override(fake_check, monkeypatch):
    fake_check("")
    monkeypatch.setenv("IRON_SERVE_ISA", "AVX2")
    assert startup.prepare_kernels().name == "avx2"
    monkeypatch.setenv("IRON_SERVE_ISA", "neon")
    with pytest.raises(StartupError, match=r"'neon'.*avx512, avx2, generic"):
        startup.prepare_kernels()
