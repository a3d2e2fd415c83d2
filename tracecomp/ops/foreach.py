"""The operators on lists of tensors that optimizers call. Each is its plain operator on every tensor."""

from typing import Any

from tracecomp.ops.aten import HostNumbers, aten, register, symbol_for


def _register(name: str, variants: str, plain: Any, keyword: str = "", place: int = 0) -> None:
    """`plain` takes the argument at `place` under the name `keyword`."""

    def decomposition(*args: Any, **kwargs: Any) -> Any:
        count = next(len(arg) for arg in args if isinstance(arg, (list, tuple)))
        results = []
        for row in zip(*[arg if isinstance(arg, (list, tuple)) else [arg] * count for arg in args]):
            given = (row[:place], {keyword: row[place]}) if keyword and len(row) > place else (row, kwargs)
            results.append(symbol_for(plain).expand(*given))
        return tuple(results)

    overloads = [getattr(getattr(aten, f"_foreach_{name}"), variant) for variant in variants.split()]
    register(*overloads, decomposition=decomposition, host_numbers=HostNumbers.AS_GIVEN)


for _name in (
    *("abs", "neg", "sign", "ceil", "floor", "round", "trunc", "frac", "reciprocal", "sqrt", "rsqrt", "max"),
    *("exp", "expm1", "log", "log10", "log1p", "log2", "erf", "erfc", "sigmoid", "zero_", "copy_"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
):
    _register(_name, "default", getattr(aten, _name).default)
for _name in ("add", "mul", "div"):
    _register(_name, "Scalar List ScalarList Tensor", getattr(aten, _name).Tensor)
_register("sub", "Scalar List ScalarList", aten.sub.Tensor)
for _name in ("maximum", "minimum", "clamp_min", "clamp_max"):
    _register(_name, "Scalar List ScalarList", getattr(aten, _name).default)
for _name in ("addcmul", "addcdiv"):
    _register(_name, "Scalar ScalarList", getattr(aten, _name).default, "value", 3)
_register("lerp", "Scalar ScalarList", aten.lerp.Scalar)
_register("lerp", "List", aten.lerp.Tensor)
_register("pow", "Scalar ScalarList", aten.pow.Tensor_Scalar)
_register("pow", "List", aten.pow.Tensor_Tensor)
_register("pow", "ScalarAndTensor", aten.pow.Scalar)
_register("norm", "Scalar", aten.linalg_vector_norm.default, "dtype", 2)
