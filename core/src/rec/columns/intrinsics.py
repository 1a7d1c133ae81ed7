"""The machine instructions behind the functions of the same names in `jit`. Importing this loads numba."""

from typing import Any

from numba import types
from numba.core.cgutils import ir  # type: ignore[attr-defined]
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic


def _equal_bytes(_: Any, data: Any, at: Any, byte: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), 64)
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        address = builder.bitcast(builder.gep(array.data, [arguments[1]]), vector.as_pointer())
        first = builder.insert_element(vector(None), arguments[2], ir.IntType(32)(0))
        wanted = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), 64)(None))
        found = builder.icmp_unsigned("==", builder.load(address, align=1), wanted)
        return builder.bitcast(found, ir.IntType(64))

    return types.uint64(data, types.int64, types.uint8), generate


def _prefetch(_: Any, data: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        address = builder.bitcast(builder.gep(array.data, [arguments[1]]), ir.IntType(8).as_pointer())
        number = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, number, number, number])
        # The numbers ask for a read, into every level of cache, of data.
        function = builder.module.declare_intrinsic("llvm.prefetch", fnty=kind)
        builder.call(function, [address, number(0), number(3), number(1)])

    return types.void(data, types.int64), generate


INTRINSICS = {
    "equal_bytes": intrinsic(_equal_bytes),
    "lowest_bit": trailing_zeros,
    "prefetch": intrinsic(_prefetch),
}
