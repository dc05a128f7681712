"""Rows of activations in both forms that products read: float32, and int8 in groups of 32."""

from dataclasses import dataclass

import numpy as np

from iron_serve.kernels.launch import aligned
from iron_serve.kernels.tiles import (
    Bytes,
    Floats,
    Tile,
    absolute,
    inlined,
    load,
    low_byte,
    low_half,
    maximum,
    pair_sums,
    pointer,
    rint,
    row_max,
    row_sum,
    store,
    to_int,
)

GROUP = 32

# A group's record: 32 int8 codes, then these fields. Weight codes are unsigned, so a sum of products is too
# large by zero * (sum of the inputs); the offset for that is worked out here, once, for the zero of each layout.
SCALE = 32
TOTAL = 36  # scale * sum of the codes, which a weight's minimum multiplies
OFFSET_4_BIT, OFFSET_8_BIT = 40, 44
# 6-bit codes' offsets are integers that the sums start from, for each half of the group.
PAIR_STARTS, QUAD_STARTS = 48, 56  # as two int16, for sums of pairs of inputs; as an int32
RECORD = 64
SMALLEST_PEAK = 1e-30  # keeps the reciprocal of an all-zero group finite


@dataclass(frozen=True)
class Activations:
    floats: np.ndarray  # float32 [rows, width]
    records: np.ndarray  # uint8 [rows, width / 32 * RECORD]

    @classmethod
    def empty(cls, rows: int, width: int) -> "Activations":
        return cls(aligned((rows, width)), aligned((rows, width // GROUP * RECORD), np.uint8))

    def __getitem__(self, rows: slice) -> "Activations":
        return Activations(self.floats[rows], self.records[rows])


class Scratch:
    """Activations that all layers share, by name and width. Each is made with room for at least `rows`."""

    def __init__(self, rows: int = 0) -> None:
        self._rows = rows
        self._made: dict[tuple[str, int], Activations] = {}

    def __call__(self, name: str, rows: int, width: int) -> Activations:
        if (name, width) not in self._made or len(self._made[name, width].floats) < rows:
            self._made[name, width] = Activations.empty(max(rows, self._rows), width)
        return self._made[name, width][:rows]


@inlined
def quantize_span(floats: Floats, records: Bytes, start: int, stop: int) -> None:
    """Write the records for elements `start` to `stop` of contiguous activations."""
    for group in range(start // GROUP, stop // GROUP):  # apart, the loops are short enough for groups to overlap
        peak = maximum(row_max(absolute(load(floats + group * GROUP, GROUP))), SMALLEST_PEAK)
        store(records + group * RECORD + SCALE, peak)
    for group in range(start // GROUP, stop // GROUP):
        x, record = floats + group * GROUP, records + group * RECORD
        peak = load(pointer(record + SCALE, np.float32), 1)
        scale, inverse = peak * (1 / 127), 127.0 / peak
        low, high = rint(load(x, 16) * inverse), rint(load(x + 16, 16) * inverse)
        low_sums, high_sums = pair_sums(low), pair_sums(high)
        total = row_sum(low_sums + high_sums) * scale
        store(record, low_byte(to_int(low)))
        store(record + 16, low_byte(to_int(high)))
        store(record + SCALE, scale)
        store(record + TOTAL, total)
        store(record + OFFSET_4_BIT, total * -8)
        store(record + OFFSET_8_BIT, total * -128)
        _store_starts(record, low_sums * -32)
        _store_starts(record + 4, high_sums * -32)


@inlined
def _store_starts(record: Bytes, offsets: Tile) -> None:
    store(record + PAIR_STARTS, low_half(to_int(offsets)))
    store(record + QUAD_STARTS, to_int(row_sum(offsets)))
