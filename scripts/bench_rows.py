"""Time a step for several streams against a step for one, in turns. Batching and drafts both depend on that ratio.

python scripts/bench_rows.py MODEL
"""

import statistics
import sys
import time

import numpy as np

from iron_serve.devices.placement import place_model
from iron_serve.engine.runner import Span
from iron_serve.settings import Settings

ROWS, PROMPT, ROUNDS = (1, 2, 4, 8), 40, 60


def main(name: str) -> None:
    model, rng = place_model(Settings(name, device="cpu")).model, np.random.default_rng(0)
    caches = [model.new_kv() for _ in range(max(ROWS))]

    def step(rows: int, position: int) -> float:
        spans = [Span(kv, position, [int(rng.integers(model.vocabulary))], 1) for kv in caches[:rows]]
        started = time.perf_counter()
        model.forward(spans)
        return time.perf_counter() - started

    for position in range(PROMPT):
        step(len(caches), position)
    rounds = [[step(rows, PROMPT) for rows in ROWS] for _ in range(ROUNDS)]
    for column, rows in enumerate(ROWS):
        seconds = statistics.median(times[column] for times in rounds)
        ratio = statistics.median(times[column] / times[0] for times in rounds)
        print(f"{rows} rows: {1e3 * seconds:6.1f} ms, {ratio:.2f} single steps")


if __name__ == "__main__":
    main(*sys.argv[1:])
