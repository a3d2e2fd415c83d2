"""Device functions for generated kernels, where Triton's own operators differ from torch's."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tracecomp.ops import prims

_FIRST_MIXER, _SECOND_MIXER = (tl.constexpr(factor) for factor in prims.RANDOM_MIXERS)


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded. On float32, Triton's `/` is off by up to two units in the last place."""
    return tl.div_rn(a, b) if b.dtype == tl.float32 else a / b


@triton.jit
def sqrt(a: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(a) if a.dtype == tl.float32 else libdevice.sqrt(a)


@triton.jit
def sigmoid(a: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + libdevice.exp(-a))


@triton.jit
def add_exp(total: tl.tensor, largest: tl.tensor, term: tl.tensor) -> tl.tensor:
    """One step of an online softmax: `total` sums `exp(x - largest)` over the terms before this one."""
    ratio = tl.where(term == float("-inf"), 0.0, tl.exp(-tl.abs(term - largest)))
    return tl.where(term > largest, total * ratio + 1.0, total + ratio)


# On integers, what would be undefined on the device gets torch's result.


@triton.jit
def _is_minus_one(b: tl.tensor) -> tl.tensor:
    return (b < 0) & (b + 1 == 0)


@triton.jit
def quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    is_special = (b == 0) | _is_minus_one(b)
    return tl.where(is_special, a * b, a // tl.where(is_special, 1, b).to(b.dtype)).to(a.dtype)


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a - quotient(a, b) * b) * (b != 0).to(a.dtype)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    base, exponent = tl.broadcast(base, exponent)
    result, square, rest = base * 0 + 1, base, exponent
    for _ in range(base.dtype.primitive_bitwidth):
        result = tl.where((rest & 1) != 0, result * square, result)
        square, rest = square * square, rest >> 1
    vanishes = (exponent < 0) & (base != 1) & (_is_minus_one(base) == 0)
    return tl.where(vanishes, 0, result).to(base.dtype)


@triton.jit
def shift_left(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    fits = (count >= 0) & (count < a.dtype.primitive_bitwidth)
    return tl.where(fits, a << tl.where(fits, count, 0).to(a.dtype), 0).to(a.dtype)


@triton.jit
def shift_right(a: tl.tensor, count: tl.tensor) -> tl.tensor:
    fits = (count >= 0) & (count < a.dtype.primitive_bitwidth)
    shifted = a >> tl.where(fits, count, a.dtype.primitive_bitwidth - 1).to(a.dtype)
    return tl.where(fits, shifted, shifted >> 1)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _FIRST_MIXER
    bits = (bits ^ (bits >> 13)) * _SECOND_MIXER
    return bits ^ (bits >> 16)


@triton.jit
def random_bits(counter: tl.tensor, first_key: tl.tensor, second_key: tl.tensor) -> tl.tensor:
    bits = _mix((counter + first_key).to(tl.uint32))
    return _mix(bits ^ second_key.to(tl.uint32)).to(tl.int32)
