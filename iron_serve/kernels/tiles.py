"""Register tiles for Numba: small matrices of LLVM vectors that broadcast like numpy arrays.

Kernels are written over these and typed pointers. Nothing here knows the instruction set: LLVM splits a tile's rows
into whatever registers the CPU has. No operation is fused or reordered unless the kernel says so.
"""

import operator
from collections.abc import Callable
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

from iron_serve.kernels import emit

LINE = 64  # bytes in a cache line

Tile = Any
Bytes = Annotated[Any, types.CPointer(types.uint8)]
Bfloats = Annotated[Any, types.CPointer(types.uint16)]
Floats = Annotated[Any, types.CPointer(types.float32)]
Longs = Annotated[Any, types.CPointer(types.int64)]

Emitter = Callable[..., ir.Value]
Function = Callable[..., Any]

primitive: Callable[[Function], Function] = intrinsic(prefer_literal=True)  # shapes are literals
inlined: Callable[[Function], Function] = register_jitable(forceinline=True, error_model="numpy", _nrt=False)


class TileType(types.Type):
    def __init__(self, element: Any, rows: int, lanes: int) -> None:
        self.element, self.rows, self.lanes = element, rows, lanes
        self.vector = ir.VectorType(ir.FloatType() if element == types.float32 else ir.IntType(element.bitwidth), lanes)
        super().__init__(f"Tile({element}, {rows}, {lanes})")


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        super().__init__(manager, tile, ir.ArrayType(tile.vector, tile.rows))


def lowered(result: Any, emitter: Emitter, *operands: Any) -> tuple[Any, Function]:
    """Return a primitive's signature and its lowering, `emitter(builder, *values)`."""
    return result(*operands), lambda context, b, signature, values: emitter(b, *values)


def _rowwise(emitter: Emitter, *operands: Any, element: Any = None, lanes: int = 0) -> tuple[Any, Function]:
    """Apply `emitter` to each row of the operands, broadcast against each other."""
    tiles = [kind for kind in operands if isinstance(kind, TileType)]
    shape = TileType(tiles[0].element, max(tile.rows for tile in tiles), max(tile.lanes for tile in tiles))

    def broadcast(context: Any, b: ir.IRBuilder, value: ir.Value, kind: Any) -> list[ir.Value]:
        if not isinstance(kind, TileType):
            return [emit.spread(b, context.cast(b, value, kind, shape.element), shape.lanes)] * shape.rows
        rows = cgutils.unpack_tuple(b, value, kind.rows)
        if kind.lanes < shape.lanes:
            rows = [emit.pick(b, row, [0] * shape.lanes) for row in rows]
        return list(rows * (shape.rows // kind.rows))

    def lower(context: Any, b: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        inputs = [broadcast(context, b, *pair) for pair in zip(values, operands, strict=True)]
        return cgutils.pack_array(b, [emitter(b, *row) for row in zip(*inputs, strict=True)])

    return TileType(element or shape.element, shape.rows, lanes or shape.lanes)(*operands), lower


def _define_operator(function: Function, on_floats: str | None, on_integers: str | None) -> None:
    def emitter(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
        return getattr(b, str(on_floats if x.type.element == ir.FloatType() else on_integers))(x, y)

    def typer(x: Any, y: Any) -> Any:
        return _rowwise(emitter, x, y)[0] if isinstance(x, TileType) or isinstance(y, TileType) else None

    def lower(context: Any, b: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return _rowwise(emitter, *signature.args)[1](context, b, signature, values)

    type_callable(function)(lambda context: typer)
    for operands in (TileType, TileType), (TileType, types.Number), (types.Number, TileType):
        lower_builtin(function, *operands)(lower)


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", None)
_define_operator(operator.and_, None, "and_")
_define_operator(operator.lshift, None, "shl")
_define_operator(operator.rshift, None, "ashr")


# Pointers move by elements, as in C.
type_callable(operator.add)(lambda context: lambda p, count: p if isinstance(p, types.CPointer) else None)
lower_builtin(operator.add, types.CPointer, types.Integer)(lambda context, b, signature, v: b.gep(v[0], [v[1]]))


@primitive
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """Return an address, or another pointer, as a pointer to `dtype`."""
    result = types.CPointer(dtype.instance_type)

    def lower(context: Any, b: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        cast = b.bitcast if isinstance(address, types.CPointer) else b.inttoptr
        return cast(values[0], context.get_value_type(result))

    return result(address, dtype), lower


@primitive
def local_floats(_: Any, count: Any, fit_registers: Any) -> Any:
    """Return floats on the stack, which LLVM will try to keep in registers.

    If they cannot fit, their address is hidden from it in empty assembly: its own spills cost 7% more.
    """

    def emitter(b: ir.IRBuilder, *_: ir.Value) -> ir.Value:
        with b.goto_entry_block():
            floats = b.alloca(ir.ArrayType(ir.FloatType(), count.literal_value))
        floats.align = LINE
        first = cgutils.gep(b, floats, 0, 0)
        return first if fit_registers.literal_value else emit.opaque(b, first, "r")

    return lowered(types.CPointer(types.float32), emitter, count, fit_registers)


@primitive
def prefetch(_: Any, source: Any) -> Any:
    def emitter(b: ir.IRBuilder, source: ir.Value) -> None:
        read, keep_near, data = emit.I32(0), emit.I32(3), emit.I32(1)
        emit.call(b, "llvm.prefetch.p0", ir.VoidType(), b.bitcast(source, cgutils.voidptr_t), read, keep_near, data)

    return lowered(types.void, emitter, source)


@primitive
def zeros(_: Any, rows: Any, lanes: Any) -> Any:
    tile = TileType(types.float32, rows.literal_value, lanes.literal_value)
    return lowered(tile, lambda b, *_: ir.ArrayType(tile.vector, tile.rows)(None), rows, lanes)


@primitive
def load(_: Any, source: Any, lanes: Any) -> Any:
    """Load one row."""
    tile = TileType(source.dtype, 1, lanes.literal_value)
    return lowered(tile, lambda b, p, _: cgutils.pack_array(b, [emit.read(b, p, tile.vector)]), source, lanes)


@primitive
def load_column(_: Any, source: Any, stride: Any, rows: Any) -> Any:
    tile = TileType(source.dtype, rows.literal_value, 1)

    def emitter(b: ir.IRBuilder, source: ir.Value, stride: ir.Value, _: ir.Value) -> ir.Value:
        return cgutils.pack_array(b, [emit.read(b, p, tile.vector) for p in emit.rows(b, source, stride, tile.rows)])

    return lowered(tile, emitter, source, stride, rows)


@primitive
def load_rows(_: Any, source: Any, stride: Any, rows: Any, lanes: Any) -> Any:
    tile = TileType(source.dtype, rows.literal_value, lanes.literal_value)

    def emitter(b: ir.IRBuilder, source: ir.Value, stride: ir.Value, *_: ir.Value) -> ir.Value:
        return cgutils.pack_array(b, [emit.read(b, p, tile.vector) for p in emit.rows(b, source, stride, tile.rows)])

    return lowered(tile, emitter, source, stride, rows, lanes)


def _write(b: ir.IRBuilder, target: ir.Value, tile: ir.Value, stride: ir.Value = emit.I64(0)) -> None:  # noqa: B008
    for p, row in zip(emit.rows(b, target, stride, tile.type.count), cgutils.unpack_tuple(b, tile), strict=True):
        b.store(row, b.bitcast(p, row.type.as_pointer()), align=1)


@primitive
def store(_: Any, target: Any, row: Any) -> Any:
    return lowered(types.void, _write, target, row)


@primitive
def store_rows(_: Any, target: Any, tile: Any, stride: Any) -> Any:
    return lowered(types.void, _write, target, tile, stride)


def _conversion(element: Any, instruction: str) -> Function:
    def convert(_: Any, x: Any) -> Any:
        vector = TileType(element, x.rows, x.lanes).vector
        return _rowwise(lambda b, row: getattr(b, instruction)(row, vector), x, element=element)

    return primitive(convert)


to_float = _conversion(types.float32, "sitofp")
to_int = _conversion(types.int32, "fptosi")
sign_extend = _conversion(types.int32, "sext")
low_half = _conversion(types.uint16, "trunc")
low_byte = _conversion(types.int8, "trunc")
bits_of = _conversion(types.int32, "bitcast")
from_bits = _conversion(types.float32, "bitcast")


@primitive
def extend_half(_: Any, x: Any) -> Any:
    """Widen float16 bits with the CPU's own instruction."""

    def emitter(b: ir.IRBuilder, row: ir.Value) -> ir.Value:
        return b.fpext(b.bitcast(row, ir.VectorType(ir.HalfType(), x.lanes)), ir.VectorType(ir.FloatType(), x.lanes))

    return _rowwise(emitter, x, element=types.float32)


@primitive
def interleave(_: Any, even: Any, odd: Any) -> Any:
    order = [lane // 2 + lane % 2 * even.lanes for lane in range(2 * even.lanes)]
    return _rowwise(lambda b, x, y: emit.pick(b, x, order, y), even, odd, lanes=2 * even.lanes)


def _llvm(name: str) -> Emitter:
    return lambda b, *rows: emit.call(b, f"llvm.{name}.v{rows[0].type.count}f32", rows[0].type, *rows)


def _larger(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered("<", x, y), y, x)


def _smaller(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered(">", x, y), y, x)


fma = primitive(lambda _, x, y, z: _rowwise(_llvm("fma"), x, y, z))
sqrt = primitive(lambda _, x: _rowwise(_llvm("sqrt"), x))
rint = primitive(lambda _, x: _rowwise(_llvm("rint"), x))
absolute = primitive(lambda _, x: _rowwise(_llvm("fabs"), x))
maximum = primitive(lambda _, x, y: _rowwise(_larger, x, y))
minimum = primitive(lambda _, x, y: _rowwise(_smaller, x, y))


def _fold(b: ir.IRBuilder, row: ir.Value, combine: Emitter, lanes: int) -> ir.Value:
    """Fold the row's upper half onto its lower until so many lanes are left."""
    while row.type.count > lanes:
        row = combine(b, *emit.split(b, row, 2))
    return row


def _reduction(combine: Emitter) -> Function:
    return primitive(lambda _, x: _rowwise(lambda b, row: _fold(b, row, combine, 1), x, lanes=1))


row_sum = _reduction(ir.IRBuilder.fadd)
row_max = _reduction(_larger)


@primitive
def pair_sums(_: Any, x: Any) -> Any:
    """Return two lanes: the sum of the first two of every four, and that of the other two."""

    def emitter(b: ir.IRBuilder, row: ir.Value) -> ir.Value:
        four = _fold(b, row, ir.IRBuilder.fadd, 4)
        return b.fadd(emit.pick(b, four, (0, 2)), emit.pick(b, four, (1, 3)))

    return _rowwise(emitter, x, lanes=2)
