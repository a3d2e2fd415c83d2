"""Seeded programs whose sizes, numbers and Python state change between calls, from values that coincide.

Each runs in two copies of one small world: eagerly, and through `jit(verify=...)` on the CPU's kernels.
A long run: python tests/fuzz_state.py --count 20000
"""

import argparse
import collections
import contextlib
import io
import os
import random
import sys
import time
import types
import unittest.mock
import warnings

import torch
from fuzz import agree

import tracecomp

# Every number starts at 2 or at 0.5, which is its own complement, and the sizes at 2 or 4.
WORLD = """
import collections, contextvars, dataclasses, functools, math, os, random, threading, types
import numpy as np, torch, torch.nn.functional as F
from torch import nn

class Base:
    level = 2
    def method(self): return 2

class Config(Base):
    def __init__(self): self.depth, self.rate, self.mode, self.inner = 2, 0.5, "a", types.SimpleNamespace(n=2)
    @property
    def derived(self): return self.depth

class Doubling(list):
    def append(self, item): self += [item, item]

class Slotted: __slots__ = ("n",)

@dataclasses.dataclass
class Result:
    value: object
    count: int

def enclose():
    held = 2
    def read(): return held
    def write(value):
        nonlocal held
        held = value
    return read, write

def helper(value=2, *, named=2): return max(value, named)
def in_another_module(fn): return types.FunctionType(fn.__code__, dict(GAIN=3))
def three(value=2, *, named=2): return 3

@functools.cache
def settings(): return {"n": 2}

GAIN, config, slotted, local = 2, Config(), Slotted(), threading.local()
slotted.n = local.n = settings()["n"] = 2
read_cell, write_cell = enclose()
table, items, pair, names = {"a": 2, "b": 2}, [2, 2], (2, 0.5), {"a", "b"}
left, right, log, recent = [2], [2], [], collections.deque(maxlen=2)
variable, array = contextvars.ContextVar("variable", default=2), np.array([2, 2])
flags = types.ModuleType("flags")
flags.n, root, bound = 2, math.sqrt, functools.partial(max, 2)
count, total, weight = torch.tensor(2), torch.zeros(()), nn.Parameter(torch.tensor(2.0))
net = nn.Sequential(nn.Identity(), nn.Dropout(0.5))
rows, columns, n, p, label, options = 4, 2, 2, 0.5, "a", {"n": 2, "shape": (2, 2)}
dtype, layout, history, second, mode, environ = torch.float32, "plain", "none", "other", "grad", "2"
"""

# A line of the program, and then the changes that it has to follow. {n} and {p} are new numbers, and a change
# that starts with ^ is made before the first call.
READS = """
n = GAIN | GAIN = {n} | GAIN = 2.0 | GAIN = True
n = config.depth | config.depth = {n} | config = Config()
p = config.rate | config.rate = {p}
n = config.derived | config.depth = {n} | Config.derived = {n}
n = config.inner.n | config.inner.n = {n} | config.inner = types.SimpleNamespace(n={n})
n = config.level | Base.level = {n} | Config.level = {n} | config.level = {n}
n = config.level | Config.level = {n}
n = config.method() | Base.method = lambda self: {n} | config.method = lambda: {n}
n = 3 if type(config) is Config else 2 | config.__class__ = type("Other", (Config,), dict())
n = getattr(config, "dep" + "th") | config.depth = {n}
n = getattr(config, "absent", 2) | config.absent = {n}
n = len(vars(config)) - 2 | config.more = 1
n = 2 if config.mode == "a" else 3 | config.mode = "b" | config.mode = "a"
n = slotted.n | slotted.n = {n}
n = local.n | local.n = {n}
n = read_cell() | write_cell({n})
n = helper() | helper.__defaults__ = ({n},) | helper.__kwdefaults__["named"] = {n} | helper = three
n = helper(n) | helper.__code__ = three.__code__
n = abs(n) | abs = lambda value: 3
n = bound(1) | bound = functools.partial(max, {n})
n = settings()["n"] | settings()["n"] = {n}
n = table["a"] | table["a"] = {n}
n = table.get("c", 2) | table["c"] = {n}
n = len(table) | table["c"] = 2 | table.pop("b", None)
n = 2 if next(iter(table)) == "a" else 3 | table["a"] = table.pop("a")
n = items[-1] | items[-1] = {n} | items.append({n})
n = len(items) | items.append(2) | del items[2:]
n, p = pair | pair = ({n}, pair[1]) | pair = (pair[0], {p})
n = 2 if "c" not in names else 3 | names.add("c") | names.discard("c")
n = 2 if left is not right else 3 | right = left | right = [2]
n = 2 if left is right else 3 | ^right = left | right = [2]
n = options["f"]() | ^options["f"] = lambda: 2 | options["f"] = lambda: 3
n = options["f"]() | ^options["f"] = lambda: GAIN | options["f"] = in_another_module(options["f"])
x = options["f"](x) | ^options["f"] = F.relu | options["f"] = F.silu
p = root(0.25) | root = math.tanh
n = 2 if x.is_neg() else 3 | layout = "negated"
n = 2 if count.is_conj() else 3 | ^count = torch.tensor(1j) | count = count.conj()
n = 2 if total.is_sparse else 3 | total = total.to_sparse()
n = x.shape[0] | columns = 6 | rows = 8
n = 2 if (x + 1).is_inference() else 3 | ^mode = "no_grad" | mode = "inference"
x = x * weight | ^mode = "no_grad" | mode = "grad"
n = getattr(options["o"], "n", 2) | ^options["o"] = Base() | options["o"].n = {n}
n = getattr(options["o"], "n", 2) | ^options["o"] = Config() | options["o"].n = {n}
n = getattr(net, "n", 2) | net.n = {n}
n = settings()["n"] | settings.cache_clear() | settings()["n"] = {n}
n = 2 if id(count) == known else 3 | ^known = id(count) | kept, count = count, count.clone()
n = 2 if torch.equal(count, torch.tensor(2)) else 3 | count.fill_({n})
n = len(torch.stack([count, count * count - 2]).unique()) + 1 | count.fill_({n})
n = 2 if count.is_cpu else 3 | count = count.to("meta")
n = 2 if count.is_inference() else 3 | with torch.inference_mode(): count = count + 0
n = variable.get() | variable.set({n})
n = int(array[0]) | array[0] = {n}
n = flags.n | flags.n = {n}
n = int(os.environ["TRACECOMP_FUZZ"]) | environ = "{n}"
n = options["n"] | options["n"] = {n} | options = dict(options, n={n})
n = options["shape"][1] | options["shape"] = (2, {n})
n = len(label) + 1 | label = "ab" | label = "a"
n = int(count) | count.fill_({n}) | count = torch.tensor({n})
n = count.item() | count.fill_({n})
n = 2 if count > 2 else 3 | count.fill_({n})
p = 1 / count.item() | count.fill_({n})
n = 2 if weight.grad is None else 3 | weight.grad = torch.ones(()) | weight.grad = None
n = 2 if x is not y else 3 | second = "same" | second = "other"
n = 2 if x is y else 3 | ^second = "same" | second = "other"
n = 2 if x.is_leaf else 3 | history = "leaf" | history = "computed"
n = 2 if x.requires_grad else 3 | history = "leaf" | history = "none"
n = 2 if x.is_contiguous() else 3 | layout = "transposed" | layout = "plain"
n = 2 + x.storage_offset() % 2 | layout = "offset" | layout = "plain"
n = x.element_size() // 2 | dtype = torch.float64
n = 2 if torch.is_grad_enabled() else 3 | mode = "no_grad" | mode = "grad"
n = 2 if torch.is_inference_mode_enabled() else 3 | mode = "inference" | mode = "no_grad"
n = torch.ones(1).element_size() // 2 | mode = "float64" | mode = "grad"
n = 2 if torch.are_deterministic_algorithms_enabled() else 3 | mode = "deterministic" | mode = "grad"
n = x.shape[1] | columns = {size}
n = x.shape[0] // 2 | rows = {size}
n = len(x) // 2 | rows = {size}
n = 2 if x.shape[0] > 4 else 3 | rows = {size}
n = min(x.shape) | rows = {size} | columns = {size}
n = 2 if type(n) is int else 3 | n = 2.0 | n = {n}
p = n // 2 / 2 + isinstance(n, float) / 4 | n = 3 | n = 4.0
n = len(range(n)) | n = {n}
n = [2, 2, 4, 3, 2][n] | n = {n}
n = int(p * 4) + 1 | p = {p}
n = n if p > 0.3 else 3 | p = {p}
p = 1 - p | p = {p}
p = 1 / n | n = {n}
p = math.sqrt(p / 2) | p = {p}
p = math.copysign(0.5, p) + 0.5 | p = 0.0 | p = -0.0
p = 0.5 if random.random() < p else 0.25 | p = {p}
x = net(x) | net.eval() | net.train() | net[1].p = {p} | net[0] = nn.ReLU() | net.append(nn.ReLU())
x = net[0](x) | net[0].register_forward_hook(lambda module, args, out: -out)
x = x * weight | weight.data.fill_({n}) | weight.requires_grad_(False) | weight = torch.tensor(3.0)
x = x.t() | rows = {size} | layout = "negated"
x = x + 1 | rows = 6 | layout = "transposed"
x = x + total | total = torch._efficientzerotensor(()) | total = torch.ones(()).to_sparse()
x = x @ torch.eye(x.shape[1], dtype=x.dtype) | mode = "autocast" | mode = "grad"
"""
EFFECTS = """
config.depth = 2 | config.depth = {n}
config.depth = n | config.depth = {n}
config.depth = config.depth % 3 + 2 | config.depth = {n}
config.last = x.detach() + 1 | vars(config).pop("last", None)
slotted.n = x.shape[1] | slotted.n = {n}
write_cell(2) | write_cell({n})
table["a"] = 2 | table["a"] = {n} | table["b"] = {n}
table.setdefault("c", n) | table.pop("c", None)
table.pop("b", None) | table["b"] = {n}
items[0] = 2 | items[0] = {n} | items.append({n})
left[0] = 3 | right = left | left[0] = 2
names.add("a") | names.discard("a")
log.append((n, p)) | log.clear() | log = Doubling()
log.append(n), right.append(p) | ^right = log | right = []
recent.append(x.shape[0]) | recent.clear()
total.add_(p) | total.zero_() | total = torch.zeros(()) | with torch.inference_mode(): total = total + 0
y.detach().mul_(2) | second = "overlapping" | second = "same" | second = "other"
y.detach().mul_(2) | ^second = "overlapping" | second = "shifted"
print(n, p, x.shape[0]) | n = {n} | p = {p}
"""
# Eager max_pool1d overlooks a lazy negation, so it gets a product.
RESULTS = """
x * n + p | x * n + y.sum() | x / x.shape[0] - n | x.lerp(x.exp(), p) | torch.add(x, 2, alpha=n) | x ** n
F.dropout(x, p) | F.alpha_dropout(x, p, training=True) | x.clamp(max=p, min=-0.5) | F.leaky_relu(x, p)
x.unflatten(0, (2, -1)) | x.unflatten(1, (-1, n)) | x.view(n, -1) | x.reshape(-1, 2) * 2 | x.view_as(y)
x.chunk(2, 0) | x.chunk(n, 1) | x.split(n) | x.tensor_split(n, 1) | x.narrow(length=2, start=n - 2, dim=0)
x[-n:, : x.shape[1] // 2] | x[n] | x[::n] | x.roll((n, 2), (0, 1)) | torch.fft.fftshift(x) | x.triu(n - 2)
F.pad(x, (n, 2), value=p * 4) | F.pad(x[None], (n - 1, 1), mode="circular") | x.repeat(n, 2) | x.sum(n - 2)
x.repeat_interleave(n, 0) | F.glu(x, 1) | F.group_norm(x[None], 2, eps=p) | F.normalize(x, p=2, eps=p)
F.interpolate(x[None], scale_factor=n) | F.interpolate(x[None], size=n * 2, mode="linear") | x.topk(n, 0)[0]
F.avg_pool1d(x[None], n, 2) | F.max_pool1d(x.t()[None] * 1, 2, n) | F.adaptive_avg_pool1d(x[None], n)
F.cross_entropy(x, x.argmax(1), label_smoothing=p) | F.scaled_dot_product_attention(*[x[None]] * 3, scale=p)
torch.arange(2, x.shape[0] * 4, n) * p | x.new_full((n, 2), p) | x.long() // (n - 3) | x[x > p] | x.cumsum(0)
torch.linspace(0, n, x.shape[0]) | x.unfold(0, n, 2) | x.logcumsumexp(0) | x.diagonal(n - 2) | x.median(0)[0]
x.var(0)
"""
ALWAYS = ["rows = {size}", "columns = {size}", "n = {n}", "p = {p}", "rows = columns = {size}"]
SELDOM = ["dtype = torch.float64", "layout = 'transposed'", "history = 'leaf'", "n = 1", "n = 0", "rows = 1"]
_MODES = {
    "grad": torch.enable_grad,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "float64": lambda: _setting(torch.set_default_dtype, torch.float64, torch.float32),
    "deterministic": lambda: _setting(torch._C._set_deterministic_algorithms, True, False),
}


def _rows(table):
    return [line.split(" | ") for line in table.strip().splitlines()]


_LINES = _rows(READS) + _rows(EFFECTS)
_RESULTS = [text for row in _rows(RESULTS) for text in row]
QUICK_SEEDS = range(len(_LINES) + len(_RESULTS))


@contextlib.contextmanager
def _setting(set_it, inside, outside):
    set_it(inside)
    try:
        yield
    finally:
        set_it(outside)


class Program:
    """The first seeds take each line alone, with a result that cannot raise. The next take each result."""

    def __init__(self, seed):
        self.seed, rng, is_alone = seed, random.Random(seed), seed < len(_LINES)
        subject = _LINES[seed % len(_LINES)]
        before = rng.sample(_LINES, 0 if seed in QUICK_SEEDS else rng.randint(0, 2))
        chosen = [*before, subject]
        setup = [change[1:] for row in chosen for change in row if change[0] == "^"]
        before, own = (
            [c for row in before for c in row[1:] if c[0] != "^"],
            [c for c in subject[1:] if c[0] != "^"],
        )
        result = "x * 2" if is_alone else _RESULTS[seed % len(_RESULTS)]
        lines = [row[0] for row in chosen] + [f"return Result({result}, n), p"]
        self.source = "\n    ".join(["def program(x, y, n, p, label, options):", *lines])
        # A size or a number changes twice, so that the trace in which it is a variable is used again.
        twice, other = [rng.choice(ALWAYS)] * 2, [rng.choice([*before * 2, *ALWAYS, *SELDOM])]
        changes = rng.choice([own + other, own[:1] + twice])
        if seed in QUICK_SEEDS:
            changes = own if is_alone else twice + other
        # The second trace is the first with variables, so it also has to be made where values coincide.
        start = rng.choice(["", "", "rows = columns = 2", "history = 'leaf'", "n, p, rows = 3, 0.25, 6"])
        start = "" if is_alone else start
        if start.startswith("n"):
            changes.insert(0, "n, p, rows = 2, 0.5, 4")
        self.changes = ["\n".join([start, *setup])] + [
            change.format(n=rng.choice([3, 4]), p=rng.choice([0.25, 0.75]), size=rng.choice([3, 4, 6, 8]))
            for change in changes
        ]

    def run(self, jit):
        """What a user could tell after each call, and the function."""
        world = types.ModuleType("world")
        with unittest.mock.patch.dict(os.environ), _registered(world):
            exec(_WORLD, vars(world))
            exec(self.source, vars(world))
            fn, seen = jit(world.program), []
            for call, change in enumerate(self.changes):
                with contextlib.suppress(RuntimeError):  # An earlier change may rule it out.
                    exec(change, vars(world))
                seen.append(_observe(fn, world, self.seed * 16 + call))
            return seen, fn


_WORLD = compile(WORLD, "world", "exec")


@contextlib.contextmanager
def _registered(world):
    sys.modules["world"] = world
    try:
        yield
    finally:
        del sys.modules["world"]


def _arguments(world):
    """Quarters make ties, and keep sums and products exact."""
    count = world.rows * world.columns
    data = (torch.randperm(2 * count + 2) - count).to(world.dtype) / 4
    data.requires_grad_(world.history == "computed")
    starts = int(world.layout == "offset"), count
    x, y = ((data * 1)[start : start + count].view(world.rows, world.columns) for start in starts)
    if world.second in ("overlapping", "shifted"):
        x, y = data.detach().unfold(0, count, 1 + (world.second == "shifted"))[:2].unflatten(1, x.shape)
    if world.layout == "transposed":
        x = x.t().contiguous().t()
    x = torch._neg_view(x) if world.layout == "negated" else x
    x = x.detach().requires_grad_() if world.history == "leaf" else x
    return x, x if world.second == "same" else y, data if world.history == "computed" else x


def _observe(fn, world, seed):
    torch.manual_seed(seed), random.seed(seed)
    os.environ["TRACECOMP_FUZZ"] = world.environ
    x, y, leaf = _arguments(world)
    with _MODES[world.mode](), contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            result, p = fn(x, y, world.n, world.p, world.label, world.options)
            values = list(result.value) if isinstance(result.value, tuple) else [result.value]
            seen = {"error": None, "numbers": repr((result.count, p)), "pieces": len(values)}
        except tracecomp.VerifyFailed as failure:
            return {"error": str(failure)}
        except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError) as error:
            seen, values = {"error": type(error).__name__}, []
    seen |= {"printed": printed.getvalue(), "draws": (torch.rand(()).item(), random.random())}
    last = vars(world.config).get("last")
    for at, tensor in enumerate([*values, x, y, world.total.to_dense(), *([] if last is None else [last])]):
        seen[f"tensor {at}"], seen[f"tensor {at} requires grad"] = (
            tensor.detach().clone(),
            tensor.requires_grad,
        )
    state = [getattr(world, name) for name in ("table", "items", "left", "right", "log", "recent")]
    seen["state"] = repr((state, sorted(world.names), world.config.depth, world.slotted.n, world.read_cell()))
    roots = [value for value in values if value.requires_grad]
    if roots and leaf.requires_grad:
        try:
            (seen["gradient"],) = torch.autograd.grad(
                sum(r.square().sum() for r in roots), leaf, allow_unused=True
            )
        except RuntimeError:
            seen["gradient"] = "raises"
    return seen


def check(seed, verify=10, executor="cpu"):
    """Gives the first difference from eager mode or None, and the jitted function."""
    program = Program(seed)
    with warnings.catch_warnings(record=True, action="always") as caught:
        wanted, _ = program.run(lambda fn: fn)
        observed, fast = program.run(lambda fn: tracecomp.jit(fn, executors=[executor], verify=verify))
    # Torch stands in for a kernel that does not build, and eager mode for a trace that the net has caught.
    hidden = [text for w in caught if "could not build" in (text := str(w.message)) or "rehearsal" in text]
    found = [f"it warned: {text}" for text in hidden]
    for call, (want, got) in enumerate(zip(wanted, observed)):
        rough = any(getattr(value, "dtype", None) is torch.bfloat16 for value in want.values())
        found += [
            f"in call {call}, {name} is {got.get(name, 'missing')}, but in eager mode {value}"
            for name, value in want.items()
            if not agree(got.get(name, "nothing"), value, rough)
        ]
    return f"seed {seed}: {found[0][:500]}\n{program.source}\n{program.changes}" if found else None, fast


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--executor", default="cpu", choices=["cpu", "torch"])
    options = parser.parse_args()
    counts, reasons, start = collections.Counter(), collections.Counter(), time.process_time()
    for seed in range(options.first, options.first + options.count):
        difference, fast = check(seed, executor=options.executor)
        stats = tracecomp.stats(fast)
        counts.update(programs=1, differ=bool(difference), calls=stats.calls, eager_calls=stats.eager_calls)
        counts.update(cache_hits=stats.cache_hits, kernels_built=stats.kernels_built)
        reasons.update({fallback.reason[:160] for fallback in fast.fallbacks})
        if difference:
            print(difference, end="\n\n", flush=True)
    for reason, count in reasons.most_common():
        print(f"{count} ran eagerly: {reason}")
    print(dict(counts), f"in {time.process_time() - start:.0f} s")
    return 1 if counts["differ"] else 0


if __name__ == "__main__":
    sys.exit(main())
