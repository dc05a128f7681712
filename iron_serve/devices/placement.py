"""Find a model's weights, and put them on the device that will run them."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import psutil

from iron_serve.devices.answer_check import LEAST_CONTEXT, check_answer
from iron_serve.devices.trial import Plan, pass_trial
from iron_serve.engine.model import Model
from iron_serve.engine.npu.dequantised import dequantised_bytes
from iron_serve.engine.npu.layers import operators_of
from iron_serve.engine.npu.runners import npu_runner
from iron_serve.engine.runner import Runner, Span
from iron_serve.errors import StartupError
from iron_serve.kernels.startup import prepare_kernels
from iron_serve.machine import default_threads
from iron_serve.operators.cpu import Device
from iron_serve.operators.npu.catalogue import MOST_POSITIONS, DeviceError
from iron_serve.operators.npu.hardware import Hardware
from iron_serve.operators.npu.interface import Npu
from iron_serve.operators.npu.recording import NpuDevice
from iron_serve.operators.npu.sim.device import Simulator
from iron_serve.operators.npu.system import System
from iron_serve.settings import DEFAULT_CONTEXT, Settings
from iron_serve.weights.locate import ALIASES, locate
from iron_serve.weights.packed import Weights, load_weights

log = logging.getLogger(__name__)

WORKING_BYTES = 2 * 2**30  # for a chunk's activations and the KV, beside the weights


@dataclass(frozen=True)
class Placement:
    weights: Weights
    model: Runner
    cpu: Device
    description: str  # of the device, and why it was chosen
    source: Path  # the file or folder that the weights came from
    npu: NpuDevice | None = None

    @property
    def device(self) -> Device:
        """Where large products are best done: make a recording with its `recording`, and give that to its `run`."""
        return self.npu or self.cpu


def place_model(
    settings: Settings, on_weights: Callable[[Weights], object] = lambda _: None, recheck: bool = False
) -> Placement:
    """`on_weights` is called as early as it can be, so that other loading can go on beside the device's."""
    return _Placer(settings, on_weights, recheck).place()


class _Placer:
    def __init__(self, settings: Settings, on_weights: Callable[[Weights], object], recheck: bool) -> None:
        self._settings, self._on_weights, self._recheck, self._system = settings, on_weights, recheck, System()

    def place(self) -> Placement:
        device = self._settings.device
        if device == "cpu":
            return self._on_cpu()
        obstacle = None if device == "npu-sim" else self._system.obstacle()
        if obstacle is None:
            source = self._source  # a failed download is no reason to try another device
            try:
                return self._on_npu(source)
            except DeviceError as error:
                cause = f"{error}. `iron-serve doctor` checks the installation"
            except StartupError as error:
                cause = str(error)
        elif device == "auto" and not self._system.has_npu:
            return self._on_cpu(f" ({obstacle.detail})")
        else:
            cause = f"{obstacle.detail}. To fix it: {obstacle.fix}"
        if device != "auto":
            raise StartupError(f"cannot use --device {device}: {cause}")
        log.warning("Serving from the CPU, not the NPU: %s", cause)
        gc.collect()  # unpins what the attempt left
        return self._on_cpu()

    @cached_property
    def _source(self) -> Path:
        return locate(self._settings.model, npu=self._system.has_npu or self._settings.device == "npu-sim")

    @cached_property
    def _cpu(self) -> Device:
        return Device(prepare_kernels(), self._settings.threads or default_threads())

    @property
    def _cpu_description(self) -> str:
        return f"the CPU: {self._cpu.isa.name} kernels, {self._cpu.pool.threads} threads"

    def _on_cpu(self, why: str = "") -> Placement:
        weights = load_weights(self._source, self._settings.bits)
        context = self._context(weights)
        self._on_weights(weights)
        model = Model(weights, self._cpu, max(context, LEAST_CONTEXT))
        self._try_out(model, weights, "the CPU", [])
        return Placement(weights, model, self._cpu, self._cpu_description + why, self._source)

    def _on_npu(self, source: Path) -> Placement:
        hybrid, bits = self._settings.device == "hybrid", self._settings.bits
        packed = load_weights(source, bits, npu=True)
        if (context := self._context(packed)) > MOST_POSITIONS:
            raise StartupError(f"--context is {context}, but the NPU's operators stop at {MOST_POSITIONS}")
        weights = load_weights(source, bits) if hybrid else packed
        self._on_weights(weights)
        npu, versions = self._proven_npu(
            Plan(source=source, bits=bits, hybrid=hybrid, threads=self._cpu.pool.threads), packed
        )
        device, resident = NpuDevice(self._cpu, npu), self._fits_dequantised(packed)
        model = npu_runner(packed, weights if hybrid else None, device, max(context, LEAST_CONTEXT), resident)
        self._try_out(model, weights, npu.name, versions)
        notes = [f"{npu.name} for prompts, and {self._cpu_description}" if hybrid else npu.name]
        notes += [] if resident else ["memory is short, so each chunk of a prompt dequantises the weights again"]
        notes += [] if npu.uses_runlists else ["layers are sent one by one, since runlists failed the self-check"]
        return Placement(weights, model, self._cpu, "; ".join(notes), source, device)

    def _proven_npu(self, plan: Plan, packed: Weights) -> tuple[Npu, list[object]]:
        """Return the NPU, and the versions of all that drives it."""
        if self._settings.device == "npu-sim":
            return Simulator(), []
        versions = self._system.versions()
        runlists = pass_trial(plan, packed.stamp, versions, self._recheck)
        npu = Hardware()
        npu.uses_runlists = runlists
        return npu, versions

    def _context(self, weights: Weights) -> int:
        wanted, limit = self._settings.context, weights.config.context
        if wanted and wanted > limit:
            raise StartupError(f"--context is {wanted}, but this model's limit is {limit}")
        return wanted or min(limit, DEFAULT_CONTEXT)

    def _fits_dequantised(self, packed: Weights) -> bool:
        needed = sum(dequantised_bytes(layer) for layer in operators_of(packed.config) if not layer.shared)
        needed += packed.nbytes + WORKING_BYTES
        lockable = needed if self._settings.device == "npu-sim" else self._system.lockable_bytes()
        return needed <= min(psutil.virtual_memory().available, lockable)

    def _try_out(self, model: Runner, weights: Weights, device: str, versions: list[object]) -> None:
        model.forward([Span(model.new_kv(), 0, [0], 1)])  # loads the kernels, so that the first request does not
        if self._settings.model.lower() in ALIASES:
            check_answer(model, weights, device, versions)
        model.context = self._context(weights)  # only now, since it may be too short for the check
