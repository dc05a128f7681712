"""Time a model on this machine."""

import argparse

from iron_serve.cli.options import add_model_settings, between, settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_settings(parser)
    parser.add_argument("--rounds", type=between(1, 100), default=3, help="of the short workloads (default: 3)")


def run(arguments: argparse.Namespace) -> None:
    from iron_serve.devices.placement import place_model
    from iron_serve.engine.benchmark import Benchmark
    from iron_serve.engine.engine import Engine
    from iron_serve.kernels.bandwidth import read_bandwidth

    chosen = settings(arguments)
    placed = place_model(chosen)
    print(f"{chosen.model}: {placed.weights.summary()}\nOn {placed.description}\n")
    engine = Engine(placed.model, kv_tokens=2**20)
    for name, what, rate in Benchmark(engine).rates(arguments.rounds):
        print(f"{name:13}{rate:9.1f} tok/s   {what}", flush=True)
        if name == "decode" and placed.model.checks_drafts:  # so it decodes on the CPU
            speed = rate * placed.weights.nbytes
            ceiling = read_bandwidth(placed.cpu.pool)
            print(f"{'':13}{speed / 1e9:9.1f} GB/s    of weights; a plain read gets {ceiling / 1e9:.1f} GB/s")
    engine.close()
