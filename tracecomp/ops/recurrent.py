"""The gates of LSTM and GRU cells, which are one operator each on CUDA. The CPU spells them out itself."""

from collections.abc import Sequence
from typing import Any

from tracecomp.ir import Proxy
from tracecomp.ops import lang, prims
from tracecomp.ops.aten import aten, completed, composite


def _gates(count: int, from_input: Proxy, from_hidden: Proxy, biases: Sequence[Any]) -> list[Sequence[Proxy]]:
    """Each gate's share of the two products, with their biases added."""
    pairs = zip((from_input, from_hidden), completed(biases, None, None))
    totals = [lang.widen(x) if bias is None else lang.widen(x) + lang.widen(bias) for x, bias in pairs]
    return [lang.pieces(total, 1, [total.shape[1] // count] * count) for total in totals]


def _rounded(like: Proxy, *values: Proxy) -> tuple[Proxy, ...]:
    return tuple(lang.convert(value, like.dtype) for value in values)


@composite(aten._thnn_fused_lstm_cell.default)
def _lstm_cell(from_input: Proxy, from_hidden: Proxy, cell: Proxy, *biases: Any) -> tuple[Proxy, ...]:
    """The last result is what torch's own backward would read."""
    sums = [a + b for a, b in zip(*_gates(4, from_input, from_hidden, biases))]
    enter, forget, leave = (prims.sigmoid(sums[place]) for place in (0, 1, 3))
    new = prims.tanh(sums[2])
    state = forget * lang.widen(cell) + enter * new
    return _rounded(cell, leave * prims.tanh(state), state, lang.cat([enter, forget, new, leave], 1))


@composite(aten._thnn_fused_gru_cell.default)
def _gru_cell(from_input: Proxy, from_hidden: Proxy, hidden: Proxy, *biases: Any) -> tuple[Proxy, ...]:
    given, kept = _gates(3, from_input, from_hidden, biases)
    reset, keep = (prims.sigmoid(given[place] + kept[place]) for place in (0, 1))
    new, old = prims.tanh(given[2] + reset * kept[2]), lang.widen(hidden)
    return _rounded(hidden, new + keep * (old - new), lang.cat([reset, keep, new, old, kept[2]], 1))
