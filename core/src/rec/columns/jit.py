"""Compiles a kernel on first use, for the one signature that its annotations give."""

from collections.abc import Callable
from functools import cached_property
from types import FunctionType
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

Bytes = Annotated[NDArray[np.uint8], "uint8", "read"]
Ints = Annotated[NDArray[np.int64], "int64", "read"]
Flags = Annotated[NDArray[np.bool_], "boolean", "read"]
Floats = Annotated[NDArray[np.float32], "float32", "read"]
BytesOut = Annotated[NDArray[np.uint8], "uint8", "write"]
IntsOut = Annotated[NDArray[np.int64], "int64", "write"]
FloatsOut = Annotated[NDArray[np.float32], "float32", "write"]
LengthsOut = Annotated[NDArray[np.int32], "int32", "write"]

P = ParamSpec("P")
R = TypeVar("R")

_inlined: list[Callable[..., Any]] = []


def inlined(function: Callable[P, R]) -> Callable[P, R]:
    """Let the kernels of the same file call a function. numba's cache would miss a change in another."""
    _inlined.append(function)
    return function


def lowest_bit(word: np.uint64) -> int:
    """The index of the lowest bit that is set. In a kernel it is one instruction."""
    return (int(word) & -int(word)).bit_length() - 1


def equal_bytes(data: Bytes, at: int, byte: np.uint8) -> np.uint64:
    """A bit for each of the 64 bytes from `at` that is `byte`. A kernel must check that they exist."""
    return np.uint64(np.packbits(data[at : at + 64] == byte, bitorder="little").view("<u8")[0])


def prefetch(data: Floats, at: int) -> None:
    """In a kernel, start to bring `data[at]` into the cache. It need not exist."""


class Kernel(Generic[P, R]):
    """A loop over contiguous arrays and integers, which numba compiles and which runs without the GIL.

    It is compiled once, where plain numba would compile again for each mix of Arrow's read-only buffers and
    numpy's writable ones. Callers allocate the results, which also keeps compiling short.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        self.function = function

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.compiled(*args, **kwargs)

    @cached_property
    def compiled(self) -> Callable[P, R]:
        try:
            return self.compile(cache=True)
        except RuntimeError:  # There is no writable folder for the cache.
            return self.compile()

    def compile(self, *, cache: bool = False, **options: Any) -> Callable[P, R]:
        import numba  # Slow to import, and validating a job does not need it.

        from rec.columns.intrinsics import INTRINSICS
        from rec.columns.kernel_cache import KernelCache

        def numba_type(annotation: Any) -> Any:
            if annotation is int:
                return numba.int64
            _, dtype, access = get_args(annotation)
            return numba.types.Array(getattr(numba, dtype), 1, "C", readonly=access == "read")

        # Without `_nrt=False`, each call would count references to its arrays, at many times its own cost.
        flags: dict[str, Any] = {
            "forceinline": True,
            "_nrt": False,
            "boundscheck": options.get("boundscheck"),
        }
        scope = self.function.__globals__ | INTRINSICS
        for helper in _inlined:
            if scope.get(helper.__name__) is helper:
                scope[helper.__name__] = numba.njit(**flags)(FunctionType(helper.__code__, scope))
        function = FunctionType(self.function.__code__, scope, closure=self.function.__closure__)
        annotations = self.function.__annotations__
        signature = tuple(numba_type(kind) for name, kind in annotations.items() if name != "return")
        compiled: Any = numba.njit(nogil=True, **options)(function)
        if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
            return self.function
        if cache:
            compiled._cache = KernelCache(function)  # type: ignore[no-untyped-call]
        compiled.compile(signature)
        compiled.disable_compile()
        return compiled  # type: ignore[no-any-return]
