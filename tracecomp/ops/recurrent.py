"""The gates of LSTM and GRU cells, which are one operator each on CUDA. The CPU spells them out itself."""

from tracecomp.ir import Proxy
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import aten, composite


def _gates(product: Proxy, bias: Proxy | None, count: int) -> list[Proxy]:
    total, width = lang.widen(product), product.shape[1] // count
    total = total if bias is None else total + lang.widen(bias)
    return [lang.narrow(total, 1, place * width, width) for place in range(count)]


def _rounded(like: Proxy, *values: Proxy) -> tuple[Proxy, ...]:
    return tuple(lang.convert(value, like.dtype) for value in values)


@composite(aten._thnn_fused_lstm_cell.default)
def _lstm_cell(
    from_input: Proxy,
    from_hidden: Proxy,
    cell: Proxy,
    input_bias: Proxy | None = None,
    hidden_bias: Proxy | None = None,
) -> tuple[Proxy, ...]:
    """The last result is what torch's own backward would read."""
    sums = [a + b for a, b in zip(_gates(from_input, input_bias, 4), _gates(from_hidden, hidden_bias, 4))]
    enter, forget, leave = (prims.sigmoid(sums[place]) for place in (0, 1, 3))
    new = prims.tanh(sums[2])
    state = forget * lang.widen(cell) + enter * new
    return _rounded(cell, leave * prims.tanh(state), state, lang.cat([enter, forget, new, leave], 1))


@composite(aten._thnn_fused_gru_cell.default)
def _gru_cell(
    from_input: Proxy,
    from_hidden: Proxy,
    hidden: Proxy,
    input_bias: Proxy | None = None,
    hidden_bias: Proxy | None = None,
) -> tuple[Proxy, ...]:
    given, kept = _gates(from_input, input_bias, 3), _gates(from_hidden, hidden_bias, 3)
    reset, keep = (prims.sigmoid(given[place] + kept[place]) for place in (0, 1))
    new, old = prims.tanh(given[2] + reset * kept[2]), lang.widen(hidden)
    return _rounded(hidden, new + keep * (old - new), lang.cat([reset, keep, new, old, kept[2]], 1))
