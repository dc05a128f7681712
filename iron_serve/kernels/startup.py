"""Choose the instruction set, and have its kernels compiled and checked once for this machine."""

import logging
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import llvmlite
import numba
from llvmlite import binding as llvm

from iron_serve import kernels
from iron_serve.errors import StartupError
from iron_serve.home import cached_folder, code_version, fingerprint
from iron_serve.kernels.isa import Isa, supported, target_features

log = logging.getLogger(__name__)

CHECK_COMMAND = [sys.executable, "-P", "-m", "iron_serve.kernels.check"]
CHECK_SECONDS = 900


class _CheckFailed(Exception):
    pass


def prepare_kernels() -> Isa:
    """Return the fastest instruction set that passes the check. Call it before any kernel is used."""
    # Numba's own cache would miss an edit in a file other than the kernel's.
    stamp = fingerprint(code_version(kernels), numba.__version__, llvmlite.__version__)
    for isa in _candidates():
        machine = fingerprint(kernels.__path__[0], sys.version, llvm.get_host_cpu_name(), target_features(isa))
        try:
            folder = cached_folder(f"kernels/{isa.name}-{machine}", stamp, partial(_compile_and_check, isa))
        except _CheckFailed as failure:
            log.warning("The %s kernels failed their check (%s). IRON_SERVE_ISA can skip them", isa.name, failure)
        else:
            compile_for(isa, folder)
            return isa
    raise StartupError("no set of CPU kernels passed its check on this machine")


def compile_for(isa: Isa, cache: Path) -> None:
    """Point Numba, for the rest of this process, at an instruction set and a cache folder."""
    os.environ.update(NUMBA_CACHE_DIR=str(cache), NUMBA_CPU_FEATURES=target_features(isa))
    numba.config.reload_config()


def _candidates() -> list[Isa]:
    available = supported()
    names = [isa.name for isa in available]
    wanted = os.environ.get("IRON_SERVE_ISA", "").strip().lower() or names[0]
    if wanted not in names:
        raise StartupError(f"IRON_SERVE_ISA is {wanted!r}, but this CPU runs only {', '.join(names)}")
    return available[names.index(wanted) :]


def _compile_and_check(isa: Isa, folder: Path) -> None:
    log.info("Compiling and checking the %s kernels; this happens once", isa.name)
    try:
        result = subprocess.run(
            [*CHECK_COMMAND, isa.name, str(folder)],
            capture_output=True,
            errors="replace",
            timeout=CHECK_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise _CheckFailed(f"no answer in {CHECK_SECONDS} s") from None
    if result.returncode:
        raise _CheckFailed(result.stderr.strip().rpartition("\n")[2] or f"it crashed with status {result.returncode}")
