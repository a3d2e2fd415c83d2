"""The one analysis of where each value is made and read."""

from collections.abc import Callable, Iterable, Sequence

from tracecomp.ir.proxy import Proxy
from tracecomp.ir.symbol import BoundSymbol


class Uses:
    """Positions count `bsyms`. The values in `results` are read at `end`, after the last of them.

    With `resolve`, reading some values counts as reading others, such as the bases of views.
    """

    def __init__(
        self,
        bsyms: Sequence[BoundSymbol],
        results: Iterable[Proxy] = (),
        resolve: Callable[[Iterable[Proxy]], Iterable[Proxy]] = iter,
    ) -> None:
        self.end = len(bsyms)
        self.made_at = {proxy: place for place, bsym in enumerate(bsyms) for proxy in bsym.outputs}
        self.read_at: dict[Proxy, list[int]] = {}  # in order, once for each operand
        for place, proxies in enumerate([*(bsym.inputs for bsym in bsyms), results]):
            for proxy in resolve(proxies):
                self.read_at.setdefault(proxy, []).append(place)

    def last(self, proxy: Proxy) -> int:
        """Where `proxy` dies. One that nothing reads dies where it is made, and such an argument at -1."""
        places = self.read_at.get(proxy)
        return places[-1] if places else self.made_at.get(proxy, -1)
