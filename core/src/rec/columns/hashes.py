"""SplitMix64 and FarmHash. Saved positions, holdouts and exports rely on their results never changing.

The default hash of text is `kernels.hash_into_buckets`. Importing this module does not load numba.
"""

from typing import Any

from numpy import uint64
from numpy.typing import NDArray

from rec.columns.jit import Bytes, Ints, IntsOut, Kernel

GOLDEN_GAMMA = uint64(0x9E3779B97F4A7C15)
"""SplitMix64's increment: the generator's n-th output is `splitmix(seed + n * GOLDEN_GAMMA)`."""

_K0 = uint64(0xC3A5C85C97CB3127)
_K1 = uint64(0xB492B66FBE98F273)
_K2 = uint64(0x9AE16A3B2F90404F)
_START_X = uint64(81 * int(_K2) % 2**64)
_START_Y = uint64((81 * int(_K1) + 113) % 2**64)


def splitmix(bits: NDArray[uint64]) -> NDArray[uint64]:
    """Scramble each number with SplitMix64's finalizer. Distinct numbers give distinct results."""
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    return bits ^ (bits >> uint64(31))


@Kernel
def farm_into_buckets(data: Bytes, starts: Ints, ends: Ints, buckets: int, ids: IntsOut) -> None:
    """FarmHash's Fingerprint64 of each span, modulo `buckets`, as TensorFlow and BigQuery bucket strings.

    numba inlines the inner functions.
    """

    def load(at: Any, width: Any) -> Any:
        word = uint64(0)
        for k in range(width):
            word |= uint64(data[uint64(at + k)]) << uint64(8 * k)
        return word

    def rotate(word: Any, bits: Any) -> Any:
        return (word >> uint64(bits)) | (word << uint64(64 - bits))

    def mix(word: Any) -> Any:
        return word ^ (word >> uint64(47))

    def join(u: Any, v: Any, factor: Any) -> Any:
        return mix((v ^ mix((u ^ v) * factor)) * factor) * factor

    def absorb(at: Any, a: Any, b: Any) -> Any:
        """Fold 32 bytes into a pair of words."""
        first, last = a + load(at, 8), load(at + 24, 8)
        total = first + load(at + 8, 8) + load(at + 16, 8)
        return total + last, rotate(b + first + last, 21) + rotate(total, 44) + first

    for i in range(len(starts)):
        at, end = starts[i], ends[i]
        size = end - at
        factor = _K2 + uint64(2 * size)
        if size == 0:
            result = _K2
        elif size < 4:
            y = uint64(data[at]) + (uint64(data[at + size // 2]) << uint64(8))
            z = uint64(size) + (uint64(data[end - 1]) << uint64(2))
            result = mix(y * _K2 ^ z * _K0) * _K2
        elif size < 8:
            result = join(uint64(size) + (load(at, 4) << uint64(3)), load(end - 4, 4), factor)
        elif size <= 16:
            a, b = load(at, 8) + _K2, load(end - 8, 8)
            result = join(rotate(b, 37) * factor + a, (rotate(a, 25) + b) * factor, factor)
        elif size <= 64:
            a, b = load(at, 8) * (_K1 if size <= 32 else _K2), load(at + 8, 8)
            c = load(end - 8, 8) * factor
            y = rotate(a + b, 43) + rotate(c, 30) + load(end - 16, 8) * _K2
            result = join(y, a + rotate(b + _K2, 18) + c, factor)
            if size > 32:
                e, f = load(at + 16, 8) * factor, load(at + 24, 8)
                g, h = (y + load(end - 32, 8)) * factor, (result + load(end - 24, 8)) * factor
                result = join(rotate(e + f, 43) + rotate(g, 30) + h, e + rotate(f + a, 18) + g, factor)
        else:
            x, y, z = _START_X + load(at, 8), _START_Y, mix(_START_Y * _K2 + uint64(113)) * _K2
            v0 = v1 = w0 = w1 = uint64(0)
            factor, weight = _K1, uint64(1)
            while at < end:
                if end - at <= 64:  # The last block ends with the text, so it may overlap the one before.
                    at, factor, weight = end - 64, _K1 + ((z & uint64(255)) << uint64(1)), uint64(9)
                    w0 += uint64((size - 1) % 64)
                    v0 += w0
                    w0 += v0
                x = rotate(x + y + v0 + load(at + 8, 8), 37) * factor ^ w1 * weight
                y = rotate(y + v1 + load(at + 48, 8), 42) * factor + v0 * weight + load(at + 40, 8)
                z = rotate(z + w0, 33) * factor
                v0, v1 = absorb(at, v1 * factor, x + w0)
                w0, w1 = absorb(at + 32, z + w1, y + load(at + 16, 8))
                x, z = z, x
                at += 64
            result = join(join(v0, w0, factor) + mix(y) * _K0 + z, join(v1, w1, factor) + x, factor)
        ids[i] = result % uint64(buckets)
