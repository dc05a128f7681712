"""Examine this machine, from the CPU to each of the NPU's operators."""

import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from iron_serve.devices.placement import place_model
from iron_serve.devices.self_check import check_operators
from iron_serve.errors import StartupError
from iron_serve.kernels.isa import GENERIC, supported
from iron_serve.machine import default_threads
from iron_serve.operators.npu import timings
from iron_serve.operators.npu.catalogue import (
    DecodeLayer,
    DequantBFP,
    DeviceError,
    LMHead,
    Operator,
    PrefillAttention,
    ProjectionGEMM,
    Sample,
)
from iron_serve.operators.npu.hardware import Hardware
from iron_serve.operators.npu.interface import Npu
from iron_serve.operators.npu.sim.device import Simulator
from iron_serve.operators.npu.system import INSTALL_SCRIPT, Finding, System
from iron_serve.settings import Settings
from iron_serve.weights.npu_geometry import E2B

VOCABULARY, REPEATS = 262144, 3
REBUILD = f"rm -r ~/.npu/cache; then {INSTALL_SCRIPT}. Until it passes, use --device cpu"


def examine(settings: Settings, with_model: bool) -> Iterator[Finding]:
    isa = supported()[0]
    detail = f"{isa.name} kernels on {default_threads()} cores"
    yield Finding("CPU", "warning", f"{detail}: slow without AVX2") if isa is GENERIC else Finding("CPU", "ok", detail)
    simulated = settings.device == "npu-sim"
    findings = [] if simulated else list(System().findings())
    yield from findings
    if any(finding.status == "failed" for finding in findings):
        return
    try:
        if with_model:
            placed = place_model(settings if simulated else replace(settings, device="npu"), recheck=True)
            yield Finding("model", "ok", f"{settings.model} runs on {placed.description}")
        npu = placed.npu.npu if with_model and placed.npu else Simulator() if simulated else Hardware()
        yield Finding("self-check", "ok", f"{check_operators(npu, E2B, VOCABULARY)} cases agree with their references")
        yield from _timings(npu)
    except DeviceError as error:
        yield Finding("self-check", "failed", str(error), REBUILD)
    except StartupError as error:
        yield Finding("model", "failed", str(error), "iron-serve doctor, without --model, checks the NPU alone")


def _timings(npu: Npu) -> Iterator[Finding]:
    """Time E2B's operators, beside what AMD's published figures lead us to expect."""
    calls: list[tuple[Operator, dict[str, int]]] = [
        *((DecodeLayer(E2B, *kind), {"context_len": 700, "max_l": 1024}) for kind in product((True, False), repeat=2)),
        (LMHead(E2B.hidden, VOCABULARY, 30.0), {}),
        (Sample(VOCABULARY), {}),
        *((PrefillAttention(1, sliding), {"L_begin": 0, "L_end": 512, "max_l": 1024}) for sliding in (True, False)),
        (DequantBFP(E2B.mlp, E2B.hidden), {}),
        (ProjectionGEMM(1024, E2B.hidden, E2B.mlp), {}),
    ]
    runs = []
    for operator, values in calls:
        runs.append(partial(npu.run, operator, *map(npu.allocate, operator.sizes(**values).values()), **values))
        yield _timed(str(operator), _least_seconds(runs[-1]), timings.seconds(operator, **values))
    switching = (_least_seconds(runs[0], runs[-1]) - _least_seconds(runs[0]) - _least_seconds(runs[-1])) / 2
    yield _timed("A context switch", max(0, switching), timings.CONTEXT_SWITCH)


def _least_seconds(*runs: Callable[[], None]) -> float:
    """The first round pays for loading."""
    return min(timeit.repeat(lambda: [run() for run in runs], number=1, repeat=1 + REPEATS))


def _timed(what: str, seconds: float, expected: float) -> Finding:
    return Finding("timing", "ok", f"{what}: {seconds * 1e3:.2f} ms; projections assume {expected * 1e3:.2f}")
