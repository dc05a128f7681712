#!/usr/bin/env python3
"""Time the host's share of the NPU path, and project the whole from AMD's published operator timings.

    npu_projection.py MODEL [--threads N]

The real engine runs against a device that does nothing, so the clock shows host work alone. Each call that reaches
that device is charged its published time, and each change of image a context switch. No NPU is involved.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from iron_serve.engine.npu.dequantised import dequantisations
from iron_serve.engine.npu.layers import operators_of
from iron_serve.engine.npu.runners import NpuModel
from iron_serve.engine.runner import Span
from iron_serve.engine.sampling import Sampler, Sampling
from iron_serve.kernels.startup import prepare_kernels
from iron_serve.machine import default_threads
from iron_serve.operators.cpu import Device
from iron_serve.operators.npu import timings
from iron_serve.operators.npu.catalogue import DecodeLayer, LMHead, Operator, PrefillAttention, ProjectionGEMM
from iron_serve.operators.npu.interface import Buffer
from iron_serve.operators.npu.recording import NpuDevice, rounded_up
from iron_serve.operators.npu.sim.device import Counts, SimulatedBuffer, Simulator, bytes_moved
from iron_serve.weights.config import ModelConfig
from iron_serve.weights.locate import locate
from iron_serve.weights.npu_geometry import HEADS, PER_LAYER
from iron_serve.weights.packed import load_weights

PROMPT, SHORT_PROMPT, NEW_TOKENS, REPEATS = 1259, 16, 64, 5
PUBLISHED = "2.29 s for 1,259 tokens, 0.63 s for a short prompt, and 28.5 tok/s (27.8 after 1,259 tokens)"
FASTFLOWLM_CHUNK = 512  # in IRON's build, which the published times come from

Call = tuple[Operator, dict[str, int]]


class IdleBuffer(SimulatedBuffer):
    def fill(self, data: np.ndarray, start: int = 0) -> None:
        self._count(data.nbytes)

    def _sync(self, to_device: bool, start: int, size: int) -> None:
        self._count(size)


class IdleNpu(Simulator):
    """Notes each call and computes nothing. The bookkeeping waits until the clock has stopped."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._heads: set[int] = set()

    def allocate(self, size: int) -> Buffer:
        host = np.zeros(size, np.uint8)
        return IdleBuffer(self, host, host)

    def _run(self, operator: Operator, buffers: Sequence[Buffer], values: dict[str, int]) -> None:
        self.counts.dispatches += 1
        self.calls.append((operator, values))
        if (
            isinstance(operator, LMHead) and id(buffers[0]) not in self._heads
        ):  # equal logits are no fair work to sample
            self._heads.add(id(buffers[0]))
            buffers[0].array(operator.vocab)[:] = np.random.default_rng(0).normal(0, 3, operator.vocab)


@dataclass
class Cost:
    calls: list[Call]
    counts: Counts
    host: float
    units: int = 1  # tokens of decode

    def seconds(self) -> tuple[float, float]:
        """Return the time in operators, and in context switches. The last image is the one that a repeat starts in."""
        images = [operator.image for operator, _ in self.calls]
        self.counts.context_switches = sum(a != b for a, b in zip(images, images[-1:] + images, strict=False))
        operators = sum(timings.seconds(operator, **values) for operator, values in self.calls)
        return operators / self.units, self.counts.context_switches * timings.CONTEXT_SWITCH / self.units

    def report(self, name: str) -> None:
        (operators, switches), counts, units = self.seconds(), self.counts, self.units
        total, moved = operators + switches + self.host, sum(bytes_moved(*call) for call in self.calls)
        result = f"{total:.2f} s" if units == 1 else f"{1 / total:.1f} tok/s"
        figures = [counts.dispatches, counts.context_switches, moved / 1e6, counts.bytes_synced / 1e6]
        cells = [f"{figure / units:.4g}" for figure in figures] + [
            f"{t * 1e3:.2f}" for t in (operators, switches, self.host)
        ]
        print(f"| {name} | {' | '.join(cells)} | {result} |")


def measure(npu: IdleNpu, work: Callable[[], object], units: int = 1) -> Cost:
    times = []
    for _ in range(1 + REPEATS):
        npu.calls, npu.counts, started = [], Counts(), time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return Cost(list(npu.calls), replace(npu.counts), statistics.median(times[1:]) / units, units)


def ours(model: NpuModel, npu: IdleNpu) -> dict[str, Cost]:
    tokens = np.random.default_rng(0).integers(0, model.vocabulary, PROMPT + (1 + REPEATS) * NEW_TOKENS).tolist()

    def prompt(length: int) -> Cost:
        return measure(npu, lambda: model.forward([Span(model.new_kv(), 0, tokens[:length], 1)]))

    def decode(start: int, sampling: Sampling) -> Cost:
        kv, sampler, positions = model.new_kv(), Sampler(sampling, 0, []), iter(range(start, len(tokens)))
        model.forward([Span(kv, 0, tokens[:start], 1)])

        def generate() -> None:
            for _, position in zip(range(NEW_TOKENS), positions, strict=False):
                [result] = model.forward([Span(kv, position, [tokens[position]], 1, sampler.draw())])
                sampler.accept(result if isinstance(result, int) else sampler.choose(result))

        return measure(npu, generate, NEW_TOKENS)

    gemmas = Sampling(top_k=64, top_p=0.95)
    return {
        f"first token after {PROMPT}": prompt(PROMPT),
        f"first token after {SHORT_PROMPT}": prompt(SHORT_PROMPT),
        "decode, sampled on the host": decode(SHORT_PROMPT, gemmas),
        f"the same after {PROMPT}": decode(PROMPT, gemmas),
        "decode, drawn by Sample": decode(SHORT_PROMPT, Sampling(top_k=64)),
    }


def fastflowlm_prompt(config: ModelConfig, length: int) -> list[Call]:
    """Every layer runs on every token, and is dequantised again for every chunk."""
    calls: list[Call] = []
    hidden, layers = config.hidden, operators_of(config)
    for begin in range(0, length, FASTFLOWLM_CHUNK):
        count = min(FASTFLOWLM_CHUNK, length - begin)
        rows, wide = rounded_up(count, 256), rounded_up(count, 512)
        calls.append((ProjectionGEMM(wide, hidden, len(layers) * PER_LAYER), {}))
        for layer in layers:
            width, keys = (
                HEADS * layer.head_size,
                [] if layer.shared else [layer.geometry.kv_heads * layer.head_size] * 2,
            )
            calls += [(operator, {}) for operator, _, _ in dequantisations(layer)]
            calls += [(ProjectionGEMM(rows, hidden, outputs), {}) for outputs in (width, *keys)]
            bounds = {"L_begin": begin, "L_end": begin + rows, "max_l": 4096}
            calls.append((PrefillAttention(layer.geometry.kv_heads, layer.sliding), bounds))
            shapes = [(rows, width, hidden), *[(rows, hidden, layer.mlp)] * 2, (rows, layer.mlp, hidden)]
            shapes += [(wide, hidden, PER_LAYER), (wide, PER_LAYER, hidden)]
            calls += [(ProjectionGEMM(*shape), {}) for shape in shapes]
    return [*calls, (LMHead(hidden, config.vocabulary, 30), {})]


def fastflowlm(config: ModelConfig) -> dict[str, Cost]:
    """Its host work is not published, and is left out: these should come out a little better than it measures."""

    def prompt(length: int) -> Cost:
        calls = fastflowlm_prompt(config, length)
        return Cost(calls, Counts(len(calls)), 0)

    def decode(start: int) -> Cost:
        layers: list[DecodeLayer] = operators_of(config)
        calls: list[Call] = []
        for position in range(start + REPEATS * NEW_TOKENS, start + (REPEATS + 1) * NEW_TOKENS):  # as ours are
            calls += [(layer, {"context_len": position, "max_l": 4096}) for layer in layers]
            calls.append((LMHead(config.hidden, config.vocabulary, 30), {}))
        return Cost(calls, Counts(2 * NEW_TOKENS), 0, NEW_TOKENS)

    return {
        f"first token after {PROMPT}": prompt(PROMPT),
        f"first token after {SHORT_PROMPT}": prompt(SHORT_PROMPT),
        "decode": decode(SHORT_PROMPT),
        f"the same after {PROMPT}": decode(PROMPT),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=default_threads())
    arguments = parser.parse_args()
    cpu, npu = Device(prepare_kernels(), arguments.threads), IdleNpu()
    weights = load_weights(locate(arguments.model, npu=True), 4, npu=True)
    costs = ours(NpuModel(weights, NpuDevice(cpu, npu), 4096), npu)
    prompt, _, _, decode, _ = costs.values()
    per_token, per_thousand = decode.host * 1e3, prompt.host / PROMPT * 1e3
    print(f"Host work: {per_token:.2f} ms a decoded token, {per_thousand:.3f} s for 1,000 prompt tokens\n")
    print("| | Dispatches | Switches | MB moved | MB synced | Operators, ms | Switches, ms | Host, ms | Projected |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for engine, rows in ("iron-serve", costs), ("FastFlowLM", fastflowlm(weights.config)):
        for name, cost in rows.items():
            cost.report(f"{engine}: {name}")
    print(f"\nFastFlowLM's published figures for E2B: {PUBLISHED}")


if __name__ == "__main__":
    main()
