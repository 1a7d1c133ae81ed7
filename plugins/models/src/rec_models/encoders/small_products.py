"""Products of small matrices inside a numba kernel, where a call of BLAS would cost more than the work.

The rows of `out` and of `right` must be contiguous, and `out` must overlap neither factor. Shapes are not
checked. numba's cache does not see changes to this file, so touch the kernels' file after making one.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.cgutils import ir  # type: ignore[attr-defined]
from numba.extending import intrinsic

_ROWS = 4
"""A tile of the result stays in registers. It has this many rows, and is two registers wide."""
_FLOAT, _INT = ir.FloatType(), ir.IntType(64)


def _product(adds: bool) -> Any:
    def product(_: Any, out: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            pairs = zip(signature.args, arguments, strict=True)
            arrays = [context.make_array(kind)(context, builder, value) for kind, value in pairs]
            values = [
                *cgutils.unpack_tuple(builder, arrays[0].shape),
                builder.extract_value(arrays[1].shape, 1),
            ]
            for array in arrays:
                strides = cgutils.unpack_tuple(builder, array.strides)
                values += [array.data, *(builder.ashr(stride, _INT(2)) for stride in strides)]
            kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
            function = cgutils.get_or_insert_function(builder.module, kind, f"rec_small_product_{adds}")
            if function.is_declaration:
                _define(function, adds, 32 if "+avx512f" in context.codegen().magic_tuple()[2] else 16)
            builder.call(function, values)

        return types.void(out, left, right), generate

    return intrinsic(product)


set_product = _product(adds=False)
"""`set_product(out, left, right)` is `out[:] = left @ right`, for float32."""
add_product = _product(adds=True)
"""`add_product(out, left, right)` is `out += left @ right`, for float32."""


def _define(function: Any, adds: bool, widest: int) -> None:
    """Cover the result with the widest tiles that fit, and what is left with narrower ones."""
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder, start = ir.IRBuilder(function.append_basic_block()), _INT(0)
    rows, columns = function.args[:2]
    for width in (widest, 8, 1):
        stop = builder.and_(columns, _INT(-width))
        with (
            cgutils.for_range_slice(builder, start, stop, _INT(width)) as (column, _),
            cgutils.for_range_slice(builder, _INT(0), rows, _INT(_ROWS)) as (row, _),
        ):
            _tile(builder, function.args, row, column, width, adds)
        start = stop
    builder.ret_void()


def _tile(builder: Any, arguments: Any, first_row: Any, column: Any, width: int, adds: bool) -> None:
    rows, _, depth = arguments[:3]
    out, left, right = arguments[3:6], arguments[6:9], arguments[9:]
    vector = ir.VectorType(_FLOAT, width)
    kind = ir.FunctionType(vector, [vector] * 3)
    multiply_add = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{width}f32")

    def address(matrix: Any, row: Any, column: Any, of: Any) -> Any:
        data, row_stride, column_stride = matrix
        offset = builder.add(builder.mul(row, row_stride), builder.mul(column, column_stride))
        return builder.bitcast(builder.gep(data, [offset]), of.as_pointer())

    # Past the last row, a tile repeats it, and so stores the same numbers again.
    wanted, last = [builder.add(first_row, _INT(step)) for step in range(_ROWS)], builder.sub(rows, _INT(1))
    own_rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in wanted]
    places = [address(out, row, column, vector) for row in own_rows]
    starts = [builder.load(place, align=4) if adds else vector(None) for place in places]
    sums = [cgutils.alloca_once_value(builder, start) for start in starts]
    with cgutils.for_range(builder, depth) as step:
        across = builder.load(address(right, step.index, column, vector), align=4)
        for row, total in zip(own_rows, sums, strict=True):
            number = builder.load(address(left, row, step.index, _FLOAT))
            first = builder.insert_element(vector(None), number, _INT(0))
            repeated = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), width)(None))
            builder.store(builder.call(multiply_add, [repeated, across, builder.load(total)]), total)
    for place, total in zip(places, sums, strict=True):
        builder.store(builder.load(total), place, align=4)
