"""Run the self-check before a model is first served from a real NPU, and remember a pass.

It runs in a subprocess, which leaves its verdict in a folder: a driver or runtime that does not match may crash where
it should fail.
"""

import logging
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from iron_serve.devices import self_check
from iron_serve.devices.answer_check import LEAST_CONTEXT
from iron_serve.engine import npu as npu_engine
from iron_serve.engine.npu.runners import npu_runner
from iron_serve.errors import StartupError
from iron_serve.home import cached_folder, code_version, fingerprint, home
from iron_serve.kernels.startup import prepare_kernels
from iron_serve.operators import npu as npu_operators
from iron_serve.operators.cpu import Device
from iron_serve.operators.npu.catalogue import DeviceError
from iron_serve.operators.npu.hardware import Hardware
from iron_serve.operators.npu.recording import NpuDevice
from iron_serve.weights.npu_geometry import geometry_of
from iron_serve.weights.packed import load_weights

log = logging.getLogger(__name__)

TRIAL_COMMAND = [sys.executable, "-P", "-c", "from iron_serve.devices.trial import main; main()"]
PASSED, RUNLISTS_PASSED, FAILURE = "passed", "runlists-passed", "failure.txt"


class Plan(BaseModel):
    source: Path
    bits: int
    hybrid: bool
    threads: int


def pass_trial(plan: Plan, weights_stamp: str, versions: list[object], again: bool) -> bool:
    """Raise a DeviceError unless the NPU is right. Return whether runlists are right too."""
    name = f"checks/npu-{fingerprint(weights_stamp, plan.hybrid)}"
    if again:
        shutil.rmtree(home() / name, ignore_errors=True)
    stamp = fingerprint(versions, code_version(npu_operators, npu_engine))
    return (cached_folder(name, stamp, partial(_hold, plan)) / RUNLISTS_PASSED).exists()


def _hold(plan: Plan, folder: Path) -> None:
    log.info("Compiling for the NPU and checking it; this happens once for each model, driver and toolchain")
    status = _in_subprocess(plan, folder)
    if (folder / FAILURE).exists():
        raise DeviceError((folder / FAILURE).read_text(encoding="utf-8"))
    if not (folder / PASSED).exists():
        raise DeviceError(f"the NPU's self-check crashed with status {status}")


def _in_subprocess(plan: Plan, folder: Path) -> int:
    return subprocess.run([*TRIAL_COMMAND, plan.model_dump_json(), folder], check=False).returncode


def run_trial(plan: Plan, folder: Path) -> None:
    try:
        device = NpuDevice(Device(prepare_kernels(), plan.threads), Hardware())
        packed = load_weights(plan.source, plan.bits, npu=True)
        for_cpu, config = load_weights(plan.source, plan.bits) if plan.hybrid else None, packed.config
        model = npu_runner(packed, for_cpu, device, LEAST_CONTEXT, resident=False)
        self_check.check_operators(device.npu, geometry_of(config), config.vocabulary, decodes=not plan.hybrid)
        runlists_agree = self_check.check_prompt(device.npu, model, packed)
    except (DeviceError, StartupError) as error:
        (folder / FAILURE).write_text(str(error), encoding="utf-8")
        return
    (folder / PASSED).touch()  # a crash from here on costs only the runlists
    if runlists_agree():
        (folder / RUNLISTS_PASSED).touch()


def main() -> None:
    run_trial(Plan.model_validate_json(sys.argv[1]), Path(sys.argv[2]))
