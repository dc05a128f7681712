"""The exact integer dot product of one group: the only code that names CPU instructions."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from iron_serve.kernels import emit
from iron_serve.kernels.emit import I8, I16, I32, filled
from iron_serve.kernels.isa import Isa
from iron_serve.kernels.panels import STEP_BYTES, Layout
from iron_serve.kernels.tiles import Function, TileType, lowered, primitive


def group_dot(isa: Isa, layout: Layout, rows: int, lanes: int) -> Function:
    """Return `dot(codes, inputs, stride)`: each row's int8 inputs times the codes."""

    def emitter(b: ir.IRBuilder, codes: ir.Value, inputs: ir.Value, stride: ir.Value) -> ir.Value:
        sums = [ir.VectorType(I32, lanes)(None)] * rows
        group = _Group(b, isa, layout, lanes, codes, emit.rows(b, inputs, stride, rows))
        return cgutils.pack_array(b, group.add_by_quads(sums) if isa.sums_quads else group.add_by_pairs(sums))

    def dot(_: Any, codes: Any, inputs: Any, stride: Any) -> Any:
        return lowered(TileType(types.int32, rows, lanes), emitter, codes, inputs, stride)

    return primitive(dot)


class _Group:
    def __init__(
        self, b: ir.IRBuilder, isa: Isa, layout: Layout, lanes: int, codes: ir.Value, rows: list[ir.Value]
    ) -> None:
        self.b, self.native, self.bits, self.lanes = b, bool(isa.features), layout.bits, lanes
        self.steps, self.address, self.rows = layout.group // 4, codes, rows

    def add_by_quads(self, sums: list[ir.Value]) -> list[ir.Value]:
        for step in range(self.steps):
            codes = self.codes(step)
            sums = [self.quads(total, codes, self.inputs(row, step)) for row, total in enumerate(sums)]
        return sums

    def add_by_pairs(self, sums: list[ir.Value]) -> list[ir.Value]:
        """Add up in 16 bits for as many steps as cannot overflow. Even one 8-bit step can, so those go by nibbles."""
        b, bits = self.b, 4 if self.bits == 8 else self.bits
        run = 32767 // (2 * (2**bits - 1) * 127)
        for shift in range(0, self.bits, bits):
            for first in range(0, self.steps, run):
                narrow = [ir.VectorType(I16, 2 * self.lanes)(None)] * len(sums)
                for step in range(first, first + run):
                    codes = self.field(self.codes(step), shift, bits)
                    narrow = [self.pairs(n, codes, self.inputs(row, step)) for row, n in enumerate(narrow)]
                sums = [b.add(total, self.widen(n, 1 << shift)) for total, n in zip(sums, narrow, strict=True)]
        return sums

    def codes(self, step: int) -> ir.Value:
        """Undo `panels._squeeze` for one step."""
        b = self.b
        if self.bits == 4:
            return self.field(self.word(step // 2), 4 * (step % 2), 4)
        if self.bits == 8:
            return self.word(step)
        if step < 3:
            return self.field(self.word(step), 0, 6)
        low, middle, high = (self.field(self.word(word), 6 - 2 * word, 2, at=2 * word) for word in range(3))
        return b.or_(b.or_(low, middle), high)

    def word(self, index: int) -> ir.Value:
        return emit.read(
            self.b, cgutils.gep(self.b, self.address, index * STEP_BYTES), ir.VectorType(I8, 4 * self.lanes)
        )

    def field(self, octets: ir.Value, shift: int, bits: int, at: int = 0) -> ir.Value:
        """Shift each byte right, and keep `bits` bits from bit `at`."""
        shifted = self.b.lshr(octets, filled(octets, shift))
        return self.b.and_(shifted, filled(octets, (2**bits - 1) << at))

    def inputs(self, row: int, step: int) -> ir.Value:
        four = emit.read(self.b, cgutils.gep(self.b, self.rows[row], 4 * step), I32)
        return emit.view(self.b, emit.spread(self.b, four, self.lanes), I8)

    def quads(self, sums: ir.Value, codes: ir.Value, inputs: ir.Value) -> ir.Value:
        if self.native:
            return self.pinned(self.instruction("avx512.vpdpbusd.512", 512, I32, sums, codes, inputs), 512)
        even, odd = (self.widen(products, 1) for products in self.products(codes, inputs))
        return self.b.add(sums, self.b.add(even, odd))

    def pairs(self, sums: ir.Value, codes: ir.Value, inputs: ir.Value) -> ir.Value:
        b = self.b
        if not self.native:
            return b.add(sums, b.add(*self.products(codes, inputs)))
        return self.pinned(b.add(sums, self.instruction("avx2.pmadd.ub.sw", 256, I16, codes, inputs)), 256)

    def pinned(self, sums: ir.Value, register_bits: int) -> ir.Value:
        """Empty assembly keeps the work in the order written. LLVM's own order spills up to a third of it."""
        b, registers = self.b, emit.split(self.b, sums, 32 * self.lanes // register_bits)
        return emit.join(b, [b.asm(ir.FunctionType(x.type, [x.type]), "", "=v,0", [x], True) for x in registers])

    def widen(self, narrow: ir.Value, factor: int) -> ir.Value:
        if self.native:
            return self.instruction("avx2.pmadd.wd", 256, I32, narrow, filled(narrow, factor))
        total = self.b.add(*self.halves(emit.view(self.b, narrow, I32), self.b.ashr))
        return self.b.mul(total, filled(total, factor))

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
