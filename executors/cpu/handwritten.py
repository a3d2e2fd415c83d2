"""Calls the hand-written kernels that stand in for torch's. products.h has their side of it."""

import ctypes
import struct
from collections.abc import Sequence

from torch import Tensor

from tracecomp.executors.cpu import build
from tracecomp.ir import Symbol

_RANK = 4


class Handwritten:
    """The function `kernel` of a C file. It takes one struct, of tensors and then 8-byte numbers."""

    def __init__(self, filename: str) -> None:
        self.start_build = build.builder_of(filename)

    def serving(self, sym: Symbol) -> Symbol:
        """Starts the build, for a symbol that is about to be used."""
        self.start_build()
        return sym

    def succeeds(self, tensors: Sequence[Tensor | None], *numbers: float) -> bool:
        """If not, torch has to do the work. So infinities and NaN spread just as they do in eager mode."""
        built = self.start_build().result()
        if isinstance(built, build.BuildError):
            return False
        fields = [field for tensor in tensors for field in _fields(tensor)]
        layout = "q" * len(fields) + "".join("d" if type(number) is float else "q" for number in numbers)
        return not built.handle.kernel(ctypes.c_char_p(struct.pack(layout, *fields, *numbers)))


def _fields(tensor: Tensor | None) -> Sequence[int]:
    if tensor is None:
        return [0] * (1 + 2 * _RANK)
    missing = [0] * (_RANK - tensor.ndim)
    return [tensor.data_ptr(), *tensor.shape, *missing, *tensor.stride(), *missing]
