"""These benchmarks reach into the engine, so a change there can break them. Their times are not judged."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("script", "flags", "lines"),
    [("bench_rows", [], ["8 rows:"]), ("bench_constraints", ["--requests", "3"], ["misfit: []", "constraints add"])],
)
def test_a_benchmark_runs_to_its_end(random_gemma_folder, pytestconfig, script, flags, lines):
    words = [sys.executable, "-m", f"scripts.{script}", random_gemma_folder, *flags]
    output = subprocess.check_output(words, cwd=pytestconfig.rootpath, text=True)
    assert all(line in output for line in lines), output
