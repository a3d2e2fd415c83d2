"""Prints the loop IR's values and memory accesses as C, in the vocabulary of vector.h."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch

from tracecomp.executors.cpu.rounding import rounded
from tracecomp.executors.fusion.loop_ir import Axis, Buffer, Index, Role, Store, Value
from tracecomp.ir.sizes import is_symbolic
from tracecomp.ops.dtypes import HALVES, computed_in

MAX_LANES = 16  # Every target's LANES divides this.
UNPACK_SIZES = "/* sizes */"  # Stands for a declaration until the symbolic sizes are all known.

_TYPE_NAMES = {
    **{torch.float32: "f32", torch.float64: "f64", torch.bfloat16: "bf16", torch.float16: "f16"},
    **{torch.int8: "i8", torch.uint8: "u8", torch.int16: "i16", torch.int32: "i32", torch.int64: "i64"},
    torch.bool: "bool",
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_SMALL_INDEX = 1 << 30
# Any other primitive is a function of the same name in vector.h.
_OPERATORS = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "neg": "-{}"},
    **{"bitwise_and": "{} & {}", "bitwise_or": "{} | {}", "bitwise_xor": "{} ^ {}", "bitwise_not": "~{}"},
}


def _is_small_index(value: Value) -> bool:
    return value.op == "index" and not value.operands and value.index.last < _SMALL_INDEX


def stored(dtype: torch.dtype) -> str:
    return _TYPE_NAMES[dtype]


def computed(dtype: torch.dtype) -> str:
    return _TYPE_NAMES[computed_in(dtype)]


def element_type(dtype: torch.dtype) -> str:
    return "boolean" if dtype is torch.bool else stored(dtype)


def constant(number: float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        number = number if is_symbolic(number) else int(number)
        text = "-0x7fffffffffffffff - 1" if number == -(2**63) else str(number)
    elif math.isfinite(number):
        text = repr(float(number)) if dtype is torch.float64 else f"{float(f'{number:.9g}')!r}f"
    else:
        text = ("-" if math.copysign(1, number) < 0 else "") + ("NAN" if math.isnan(number) else "INFINITY")
    return f"splat_{computed(dtype)}({text})"


def operation(op: str, dtype: torch.dtype, *operands: str) -> str:
    """The pointwise primitive `op`, on operands of `dtype`."""
    if op in _OPERATORS:
        return _OPERATORS[op].format(*operands)
    if op == "div" and dtype.is_floating_point:
        return " / ".join(operands)
    return f"{'select' if op == 'where' else op}_{computed(dtype)}({', '.join(operands)})"


def conversion(text: str, source: torch.dtype, target: torch.dtype) -> str:
    """Leaves half precision unrounded, as a store takes it."""
    same = computed(source) == computed(target)
    return text if same else f"{computed(target)}_from_{computed(source)}({text})"


def is_register(buffer: Buffer) -> bool:
    """Whether the buffer is a C variable, with its one element in every lane."""
    return buffer.role is Role.LOCAL and buffer.size == 1


class Code:
    """Indented lines."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 0

    def add(self, *lines: str) -> None:
        self.lines += ["  " * self._depth + line if line else "" for line in lines]

    @contextlib.contextmanager
    def block(self, head: str = "", end: str = "}") -> Iterator[None]:
        self.add(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.add(end)


@dataclass
class Lanes:
    """What a vector stands for at some place in the code: neighbouring points of `axis`, or one point."""

    names: Mapping[Axis, str]  # the C variable of each loop
    axis: Axis | None = None
    count: str = ""  # how many lanes are in use, if not all
    values: dict[Value, str] = field(default_factory=dict)
    parity: str = ""  # "_even" or "_odd", if it holds only those of twice as many points

    def varies(self, value: Value) -> bool:
        return self.axis in value.axes

    def offset(self, index: Index) -> str:
        """The index of lane 0, without what is read from data lane by lane."""
        terms = []
        for axis, stride in index.terms:
            if axis.value is None or not self.varies(axis.value):
                name = self.names[axis] if axis.value is None else f"{self.values[axis.value]}[0]"
                terms.append(name if stride == 1 else f"{name} * {stride}")
        return " + ".join(terms + [str(index.offset)] * bool(index.offset or not terms))

    def _spread(self, index: Index) -> list[str]:
        """Vectors that add up to each lane's distance from `offset(index)`."""
        vectors = [
            (self.values[a.value], stride) for a, stride in index.terms if a.value and self.varies(a.value)
        ]
        vectors += [("iota_i64()", stride) for axis, stride in index.terms if axis is self.axis]
        return [name if stride == 1 else f"{name} * {stride}" for name, stride in vectors]

    def address(self, array: str, index: Index) -> str:
        offset = self.offset(index)
        return array if offset == "0" else f"{array} + {offset}"

    def _access(self, verb: str, array: str, dtype: torch.dtype, index: Index, *value: str) -> str:
        stride = index.stride(self.axis) if self.axis else 0
        if any(axis.value and self.varies(axis.value) for axis in index.axes):
            form, how = "_indexed", [" + ".join(self._spread(index))]
        elif stride:
            form, how = (self.parity, []) if stride == 1 else ("_strided", [str(stride)])
        else:
            form = "_first" if value else "_splat"
            return f"{verb}_{stored(dtype)}{form}({', '.join([self.address(array, index), *value])})"
        arguments = [self.address(array, index), *how, *value, *([self.count] if self.count else [])]
        return f"{verb}_{stored(dtype)}{form}{'_n' if self.count else ''}({', '.join(arguments)})"

    def load(self, array: str, dtype: torch.dtype, index: Index) -> str:
        return self._access("load", array, dtype, index)

    def store(self, array: str, dtype: torch.dtype, index: Index, value: str) -> str:
        return self._access("store", array, dtype, index, value) + ";"

    def store_pairs(self, even: Lanes, store: Store) -> str:
        halves = f"{even.values[store.value]}, {self.values[store.value]}"
        return f"store_bf16_pairs({self.address(store.buffer.name, store.index)}, {halves});"

    def assign(self, buffer: Buffer, index: Index, value: str) -> str:
        if is_register(buffer):
            return f"{buffer.name} = {value};"
        return self.store(buffer.name, buffer.dtype, index, value)

    def or_else(self, value: str, dtype: torch.dtype, filler: str) -> str:
        """`value`, with `filler` in the lanes that are not in use."""
        return operation("where", dtype, f"first_lanes({self.count})", value, filler) if self.count else value

    def define(self, value: Value, name: str, code: Code) -> None:
        text = self._expression(value)
        if value.op == "constant" or text.isidentifier():
            self.values[value] = text
        else:
            self.values[value] = name
            code.add(f"v{computed(value.dtype)} {name} = {text};")

    def for_store(self, value: Value, buffer: Buffer) -> str:
        """A store rounds to half precision, so the value need not be rounded first."""
        if value.op == "convert" and value.dtype in HALVES and not is_register(buffer):
            return conversion(self.values[value.operands[0]], value.operands[0].dtype, value.dtype)
        return self.values[value]

    def _as_i32(self, value: Value) -> str:
        """Text that compares with any small index as `value` does, or none."""
        if _is_small_index(value):
            stride = value.index.stride(self.axis) if self.axis else 0
            return f"splat_i32({self.offset(value.index)})" + (f" + iota_i32() * {stride}" if stride else "")
        if self.varies(value) or self.axis is None:
            return ""
        return f"splat_i32(GREATER(-1, LESSER({self.values[value]}[0], {_SMALL_INDEX})))"

    def _expression(self, value: Value) -> str:
        if value.op == "constant":
            return constant(value.number, value.dtype)
        if value.op == "index":
            return " + ".join([f"splat_i64({self.offset(value.index)})", *self._spread(value.index)])
        if value.buffer is not None:
            buffer = value.buffer
            return buffer.name if is_register(buffer) else self.load(buffer.name, buffer.dtype, value.index)
        if value.op in _COMPARISONS and any(map(_is_small_index, value.operands)):
            narrowed = [self._as_i32(operand) for operand in value.operands]
            if all(narrowed):  # Masks are common, and 64-bit lanes take twice the instructions.
                return operation(value.op, torch.int32, *narrowed)
        operands = [self.values[operand] for operand in value.operands]
        if value.op == "convert":
            text = conversion(operands[0], value.operands[0].dtype, value.dtype)
            return rounded(text, value.operands[0], value.dtype)
        return operation(value.op, value.operands[-1].dtype, *operands)
