"""The operators on lists of tensors that optimizers call. Each is its plain operator on every tensor."""

from collections.abc import Sequence
from typing import Any

from tracecomp.ir import Proxy
from tracecomp.ops.aten import aten, composite, symbol_for


def _register(plain: Any, *overloads: Any, keyword: str | None = None) -> None:
    """`keyword` is the name under which `plain` takes the fourth argument."""

    @composite(*overloads)
    def decomposition(tensors: Sequence[Proxy], *others: Any, **kwargs: Any) -> Any:
        columns = [other if isinstance(other, (list, tuple)) else [other] * len(tensors) for other in others]
        results = []
        for row in zip(tensors, *columns):
            args, options = (row[:3], {keyword: row[3]}) if keyword and len(row) > 3 else (row, kwargs)
            results.append(symbol_for(plain).decompose(args, options))
        return NotImplemented if any(result is NotImplemented for result in results) else tuple(results)


def _variants(name: str, *variants: str) -> list[Any]:
    return [getattr(getattr(aten, f"_foreach_{name}"), variant) for variant in variants]


for _name in ("abs", "exp", "log", "neg", "reciprocal", "rsqrt", "sigmoid", "sign", "sqrt", "tanh"):
    _register(getattr(aten, _name).default, *_variants(_name, "default"))
for _name in ("add", "sub", "mul", "div"):
    _register(getattr(aten, _name).Tensor, *_variants(_name, "Scalar", "List", "ScalarList"))
for _name in ("add", "mul", "div"):
    _register(getattr(aten, _name).Tensor, *_variants(_name, "Tensor"))
for _name in ("maximum", "minimum", "clamp_min", "clamp_max"):
    _register(getattr(aten, _name).default, *_variants(_name, "Scalar", "List", "ScalarList"))
for _name in ("addcmul", "addcdiv"):
    _register(getattr(aten, _name).default, *_variants(_name, "Scalar", "ScalarList"), keyword="value")
_register(aten.lerp.Scalar, *_variants("lerp", "Scalar", "ScalarList"))
_register(aten.lerp.Tensor, *_variants("lerp", "List"))
_register(aten.pow.Tensor_Scalar, *_variants("pow", "Scalar", "ScalarList"))
_register(aten.zero_.default, *_variants("zero_", "default"))
_register(aten.copy_.default, *_variants("copy_", "default"))
