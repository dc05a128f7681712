"""How weight matrices lie in memory: panels of 32 outputs, read front to back.

A quantised panel is a run of blocks. A block holds, for all 32 outputs, float16 scales, then float16 minimums or int8
subscales if the layout has them, then the codes. Codes come in steps: a step is four adjacent inputs of each output,
the shape that the dot-product instructions take. A bf16 panel is simply [inputs, 32].
"""

from dataclasses import dataclass
from functools import reduce
from operator import xor

import numpy as np

PANEL = 32
STEP_BYTES = 4 * PANEL
SIX_BIT_SHIFTS = (6, 4, 2)


@dataclass(frozen=True)
class Layout:
    name: str
    bits: int
    zero: int = 0  # the code that means 0
    group: int = 32  # inputs that share a scale
    block: int = 32  # inputs that share a float16 scale; if more than a group, each group has an int8 subscale
    has_minimums: bool = False

    @property
    def has_subscales(self) -> bool:
        return self.block > self.group

    @property
    def header_bytes(self) -> int:
        subscales = self.block // self.group if self.has_subscales else 0
        return 0 if self is BF16 else PANEL * (2 + 2 * self.has_minimums + subscales)

    @property
    def block_bytes(self) -> int:
        return self.header_bytes + PANEL * self.block * self.bits // 8

    def panel_bytes(self, inputs: int) -> int:
        return inputs // self.block * self.block_bytes


Q4_0 = Layout("Q4_0", 4, zero=8)
Q4_1 = Layout("Q4_1", 4, has_minimums=True)
Q6_K = Layout("Q6_K", 6, zero=32, group=16, block=256)
Q8_0 = Layout("Q8_0", 8, zero=128)
BF16 = Layout("BF16", 16)
LAYOUTS = {layout.name: layout for layout in (Q4_0, Q4_1, Q6_K, Q8_0, BF16)}


@dataclass(frozen=True)
class Codes:
    """A matrix as plain arrays with a row for each output: weight = scale * subscale * (code - zero) + minimum."""

    layout: Layout
    codes: np.ndarray  # uint8 [outputs, inputs]; for BF16, the weights themselves
    scales: np.ndarray | None = None  # float16 [outputs, blocks]
    minimums: np.ndarray | None = None  # float16 [outputs, blocks]
    subscales: np.ndarray | None = None  # int8 [outputs, groups]


@dataclass(frozen=True)
class Matrix:
    """A packed matrix. The last panel is filled up with zero rows."""

    layout: Layout
    outputs: int
    inputs: int
    panels: np.ndarray  # uint8 [panels, bytes]

    def rows(self, start: int, stop: int) -> "Matrix":
        return Matrix(self.layout, stop - start, self.inputs, self.panels[start // PANEL : stop // PANEL])


def pack(matrix: Codes) -> Matrix:
    layout, (outputs, inputs) = matrix.layout, matrix.codes.shape
    codes = matrix.codes if layout is BF16 else _squeeze(matrix.codes.view(np.uint32), layout.bits)
    parts = [part for part in (matrix.scales, matrix.minimums, matrix.subscales, codes) if part is not None]
    blocks = np.concatenate([_by_panel(part, inputs // layout.block) for part in parts], axis=2)
    return Matrix(layout, outputs, inputs, blocks.reshape(len(blocks), -1))


def _squeeze(steps: np.ndarray, bits: int) -> np.ndarray:
    """Put two 4-bit steps in the bytes of one, or four 6-bit steps in those of three.

    The fourth is then the XOR of the three, shifted right, and needs one mask rather than three. That mixes in
    other codes' bits, so their top bits hold it with the same already mixed in.
    """
    if bits == 4:
        return steps[:, 0::2] | steps[:, 1::2] << 4
    if bits == 6:
        three = [(steps[:, word::4], shift) for word, shift in enumerate(SIX_BIT_SHIFTS)]
        fourth = reduce(xor, (step >> shift for step, shift in three), steps[:, 3::4])
        words = [step | (fourth << shift) & 0xC0C0C0C0 for step, shift in three]
        return np.stack(words, axis=2).reshape(len(steps), -1)
    return steps


def _by_panel(part: np.ndarray, blocks: int) -> np.ndarray:
    """[outputs, items] -> [panels, blocks, bytes], with an item of all 32 outputs together."""
    if missing := -len(part) % PANEL:
        part = np.concatenate([part, np.zeros((missing, part.shape[1]), part.dtype)])
    panels = np.ascontiguousarray(part.reshape(-1, PANEL, part.shape[1]).transpose(0, 2, 1))
    return panels.view(np.uint8).reshape(len(panels), blocks, -1)
