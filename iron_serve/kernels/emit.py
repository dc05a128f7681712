"""Shorthand for writing LLVM vector instructions."""

from collections.abc import Iterable

from llvmlite import ir
from numba.core import cgutils

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


def call(b: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), values)


def read(b: ir.IRBuilder, pointer: ir.Value, kind: ir.Type) -> ir.Value:
    return b.load(b.bitcast(pointer, kind.as_pointer()), align=1, typ=kind)


def pick(b: ir.IRBuilder, x: ir.Value, lanes: Iterable[int], y: ir.Value | None = None) -> ir.Value:
    """Select lanes of x, or of x followed by y."""
    chosen = list(lanes)
    return b.shuffle_vector(x, x if y is None else y, ir.VectorType(I32, len(chosen))(chosen))


def spread(b: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    return pick(b, b.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0)), [0] * lanes)


def split(b: ir.IRBuilder, vector: ir.Value, parts: int) -> list[ir.Value]:
    size = vector.type.count // parts
    return [pick(b, vector, range(part * size, (part + 1) * size)) for part in range(parts)]


def join(b: ir.IRBuilder, parts: list[ir.Value]) -> ir.Value:
    while len(parts) > 1:
        parts = [pick(b, x, range(2 * x.type.count), y) for x, y in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def view(b: ir.IRBuilder, vector: ir.Value, element: ir.IntType) -> ir.Value:
    """Reinterpret an integer vector as one of wider or narrower integers."""
    return b.bitcast(vector, ir.VectorType(element, vector.type.count * vector.type.element.width // element.width))


def filled(like: ir.Value, value: float) -> ir.Constant:
    return like.type([value] * like.type.count)


def rows(b: ir.IRBuilder, first: ir.Value, stride: ir.Value, count: int) -> list[ir.Value]:
    return [b.gep(first, [b.mul(stride, I64(row))]) for row in range(count)]


def opaque(b: ir.IRBuilder, value: ir.Value, register_class: str) -> ir.Value:
    """Pass a value through empty assembly, which LLVM can neither see into nor reorder."""
    return b.asm(ir.FunctionType(value.type, [value.type]), "", f"={register_class},0", [value], True)
