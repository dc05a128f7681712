"""The exact integer dot product of one group: the only code that names CPU instructions."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from iron_serve.kernels import emit
from iron_serve.kernels.activations import GROUP, PAIR_STARTS, QUAD_STARTS
from iron_serve.kernels.emit import I8, I16, I32, filled
from iron_serve.kernels.isa import Isa
from iron_serve.kernels.panels import PANEL, SIX_BIT_SHIFTS, STEP_BYTES, Layout
from iron_serve.kernels.tiles import Function, TileType, lowered, primitive


def group_dot(isa: Isa, layout: Layout, rows: int, lanes: int) -> Function:
    """Return `dot(codes, subscales, records, stride)`: each row's 32 inputs times the codes.

    With subscales, each part of the sum has the codes' zero taken off, and is multiplied by its subscale.
    """

    def emitter(b: ir.IRBuilder, codes: ir.Value, subscales: ir.Value, records: ir.Value, stride: ir.Value) -> ir.Value:
        group = _Group(b, isa, layout, lanes, codes, subscales, emit.rows(b, records, stride, rows))
        sums = [ir.VectorType(I32, lanes)(None)] * rows
        for part in range(GROUP // layout.group):
            for terms in group.by_quads(part) if isa.sums_quads else group.by_pairs(part):
                sums = list(map(b.add, sums, terms))
        return cgutils.pack_array(b, sums)

    def dot(_: Any, codes: Any, subscales: Any, records: Any, stride: Any) -> Any:
        return lowered(TileType(types.int32, rows, lanes), emitter, codes, subscales, records, stride)

    return primitive(dot)


class _Group:
    def __init__(
        self, b: ir.IRBuilder, isa: Isa, layout: Layout, lanes: int,
        codes: ir.Value, subscales: ir.Value, records: list[ir.Value],
    ) -> None:  # fmt: skip
        self.b, self.native, self.bits, self.lanes = b, bool(isa.features), layout.bits, lanes
        self.layout, self.address, self.subscales, self.records = layout, codes, subscales, records

    def by_quads(self, part: int) -> Iterator[list[ir.Value]]:
        sums = self.starts(QUAD_STARTS, part, I32)
        for step in self.steps(part):
            codes = self.codes(step)
            sums = [self.quads(total, codes, self.spread(row, 4 * step, I8)) for row, total in enumerate(sums)]
        factors = self.factors(part)
        yield [self.b.mul(total, factors) for total in sums]

    def by_pairs(self, part: int) -> Iterator[list[ir.Value]]:
        """Add up in 16 bits. 6-bit codes fit only thanks to their starts, and 8-bit ones a nibble at a time."""
        bits = 4 if self.bits == 8 else self.bits
        for shift in range(0, self.bits, bits):
            sums = self.starts(PAIR_STARTS, part, I16)
            for step in self.steps(part):
                codes = self.field(self.codes(step), shift, bits)
                sums = [self.pairs(total, codes, self.spread(row, 4 * step, I8)) for row, total in enumerate(sums)]
            factors = self.factors(part)
            yield [self.widen(total, self.b.shl(factors, filled(factors, shift))) for total in sums]

    def steps(self, part: int) -> range:
        return range(part * self.layout.group // 4, (part + 1) * self.layout.group // 4)

    def starts(self, field: int, part: int, element: ir.IntType) -> list[ir.Value]:
        if not self.layout.has_subscales:
            return [emit.view(self.b, ir.VectorType(I32, self.lanes)(None), element)] * len(self.records)
        return [self.spread(row, field + 4 * part, element) for row in range(len(self.records))]

    def factors(self, part: int) -> ir.Value:
        words = ir.VectorType(I32, self.lanes)
        if not self.layout.has_subscales:
            return words([1] * self.lanes)
        octets = emit.read(self.b, cgutils.gep(self.b, self.subscales, part * PANEL), ir.VectorType(I8, self.lanes))
        return self.b.sext(octets, words)

    def codes(self, step: int) -> ir.Value:
        """Undo `panels._squeeze` for one step."""
        b = self.b
        if self.bits == 4:
            return self.field(self.word(step // 2), 4 * (step % 2), 4)
        if self.bits == 8:
            return self.word(step)
        if step % 4 < 3:
            return self.field(self.word(step - step // 4), 0, 6)
        words = [emit.view(b, self.word(step // 4 * 3 + index), I32) for index in range(3)]
        shifted = [b.lshr(word, filled(word, shift)) for word, shift in zip(words, SIX_BIT_SHIFTS, strict=True)]
        return self.field(emit.view(b, reduce(b.xor, shifted), I8), 0, 6)

    def word(self, index: int) -> ir.Value:
        return emit.read(
            self.b, cgutils.gep(self.b, self.address, index * STEP_BYTES), ir.VectorType(I8, 4 * self.lanes)
        )

    def field(self, octets: ir.Value, shift: int, bits: int) -> ir.Value:
        """Shift each byte right, and keep `bits` bits."""
        shifted = self.b.lshr(octets, filled(octets, shift))
        return self.b.and_(shifted, filled(octets, 2**bits - 1))

    def spread(self, row: int, at: int, element: ir.IntType) -> ir.Value:
        """Return four bytes of a row's record, in every lane."""
        four = emit.read(self.b, cgutils.gep(self.b, self.records[row], at), I32)
        return emit.view(self.b, emit.spread(self.b, four, self.lanes), element)

    def quads(self, sums: ir.Value, codes: ir.Value, inputs: ir.Value) -> ir.Value:
        if self.native:
            return self.pinned(self.instruction("avx512.vpdpbusd.512", 512, I32, sums, codes, inputs), 512)
        even, odd = (self.widen(products, filled(sums, 1)) for products in self.products(codes, inputs))
        return self.b.add(sums, self.b.add(even, odd))

    def pairs(self, sums: ir.Value, codes: ir.Value, inputs: ir.Value) -> ir.Value:
        b = self.b
        if not self.native:
            return b.add(sums, b.add(*self.products(codes, inputs)))
        return self.pinned(b.add(sums, self.instruction("avx2.pmadd.ub.sw", 256, I16, codes, inputs)), 256)

    def pinned(self, sums: ir.Value, register_bits: int) -> ir.Value:
        """Keep the work in the order written. LLVM's own order spills up to a third of it."""
        b, registers = self.b, emit.split(self.b, sums, 32 * self.lanes // register_bits)
        return emit.join(b, [emit.opaque(b, x, "v") for x in registers])

    def widen(self, narrow: ir.Value, factors: ir.Value) -> ir.Value:
        """Add neighbours, and multiply."""
        b = self.b
        if self.native:
            twice = emit.pick(b, emit.view(b, factors, I16), [lane // 2 * 2 for lane in range(2 * self.lanes)])
            return self.instruction("avx2.pmadd.wd", 256, I32, narrow, twice)
        return b.mul(b.add(*self.halves(emit.view(b, narrow, I32), b.ashr)), factors)

    def products(self, codes: ir.Value, inputs: ir.Value) -> list[ir.Value]:
        """Multiply the even bytes, and the odd ones, into 16 bits."""
        b = self.b
        unsigned, signed = self.halves(emit.view(b, codes, I16), b.lshr), self.halves(emit.view(b, inputs, I16), b.ashr)
        return [b.mul(x, y) for x, y in zip(unsigned, signed, strict=True)]

    def halves(self, words: ir.Value, shift_right: Function) -> list[ir.Value]:
        half = filled(words, words.type.element.width // 2)
        return [shift_right(self.b.shl(words, half), half), shift_right(words, half)]

    def instruction(self, name: str, register_bits: int, element: ir.IntType, *operands: ir.Value) -> ir.Value:
        b, result = self.b, ir.VectorType(element, register_bits // element.width)
        registers = zip(*(emit.split(b, x, 32 * self.lanes // register_bits) for x in operands), strict=True)
        return emit.join(b, [emit.call(b, f"llvm.x86.{name}", result, *parts) for parts in registers])
