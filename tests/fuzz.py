"""Seeded random torch programs, compared through `jit` with eager mode, forward and backward.

A long run: python tests/fuzz.py --first 0 --count 20000 --executor torch
"""

import argparse
import collections
import random
import sys
import time
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import tracecomp

# In a template, {x}, {y} and {z} are tensors, {d} and {e} dimensions of {x}, and {k} a small integer.
VIEWS = """
{x}.transpose({d}, {e}) | {x}.unsqueeze({d}) | {x}.squeeze({d}) | {x}.flatten() | {x}.select({d}, -1)
{x}.reshape(-1, {x}.shape[{d}]) | {x}.view(-1) | {x}[1:] | {x}[..., ::2] | {x}[..., :-1] | {x}[{k}:{k} + 2]
{x}.narrow({d}, 1, {x}.shape[{d}] // 2) | {x}.chunk(2, {d})[-1] | {x}.split(2, {d})[0] | {x}.detach()
{x}.movedim({d}, 0) | {x}.expand(2, *{x}.shape) | {x}.expand_as({y}) | {x}.diagonal(0, {d}, {e}) | {x}[0]
{x}.contiguous() | {x}.unbind({d})[0] | {x}.unfold({d}, 2, 2) | {x}.view_as({y}) | {x}[:, None] | {x}.mT
"""
EXACT = """
{x} + {y} | {x} - {y} | {x} * {y} | -{x} | {x} * 0.5 | {x} + {k} | 1 - {x} | {x}.clone() | {x} * 1
{x}.float() | {x}.double() | {x}.to({y}.dtype) | {x}.flip({d}) | {x}.roll({k}, {d}) | {x}.tril({k} - 1)
torch.cat([{x}, {y}], {d}) | torch.stack([{x}, {y}], {d}) | F.pad({x}, (1, {k}))
torch.where({z}, {x}, {y}) | {x}.masked_fill({z}, 2) | torch.zeros_like({x}) | {x}.new_ones({x}.shape[{d}])
{x} + torch.arange({x}.shape[-1]) | {x} * {x}.shape[{d}] | {x}.repeat(2, *[1] * {x}.dim())
{x}.index_select({d}, torch.arange({x}.shape[{d}]) // 2) | {x}[torch.arange({x}.shape[0]).flip(0)]
{x} + torch.rand_like({x}) | F.dropout({x}, 0.5) | {x} & {y} | ~{x} | {x}.repeat_interleave(2, {d})
"""
# A last bit of difference in an operand would change these, or their gradients, by a lot.
JUMPS = """
{x} > {y} | {x} == {y} | {x} <= 0 | {x}.relu() | {x}.abs() | {x}.sign() | {x}.floor() | {x}.round()
{x}.clamp(-1, 0.5) | torch.maximum({x}, {y}) | {x}.amax({d}) | {x}.amin({d}, keepdim=True) | {x}.max()
{x}.max({d}).values | {x}.argmax({d}) | {x}.long() | {x}.int() | {x}.bool() | {x}.any({d}) | {x} % 3
{x}.sort(dim={d}, stable=True).values | {x}.gather({d}, {x}.argsort(dim={d}, stable=True)) | {x} // 2
{x}[{x} > 0] | {x} * 2 if {x}.max() > 1 else {x} - 1 | F.leaky_relu({x}) | {x}.clamp(min={y})
"""
ROUNDED = """
{x}.sum({d}) | {x}.sum() | {x}.sum(({d}, {e}), keepdim=True) | {x}.mean({d}, keepdim=True) | {x}.mean()
{x}.var({d}, correction=0) | {x}.cumsum({d}) | {x}.logsumexp({d}) | {x}.softmax({d}) | {x}.log_softmax({d})
{x}.tanh() | {x}.sigmoid() | {x}.tanh().exp() | F.gelu({x}) | F.silu({x}) | ({x} * {x} + 1).rsqrt() | {x} / 3
{x} / ({y} * {y} + 1) | {x} @ {y}.mT | {x} @ {y} | F.layer_norm({x}, {x}.shape[-1:], eps=0.1) | {x} ** 2
F.mse_loss({x}, {y}.expand_as({x})) | torch.add({x}, {y}, alpha=3) | {x} / {x}.numel() | F.softplus({x})
"""
WRITES = """
{x}.add_({y}) | {x}.mul_(2) | {x}.sub_({k}) | {x}.copy_({y}) | {x}.zero_() | {x}.fill_({k}) | {x}.neg_()
{x}.mul_({y}) | {x}.masked_fill_({z}, 1) | {x}[0] = {k} | {x}[..., 1:] = {y}[..., :-1] | {x}[-1] += {y}[0]
{x}[{z}] = 3 | {x}[..., ::2] *= 2 | {x}.diagonal(0, {d}, {e}).add_(1) | torch.add({y}, 1, out={x})
with torch.no_grad(): {x}.add_(1)
"""


def _templates(table):
    return [text for line in table.strip().splitlines() for text in line.split(" | ")]


KINDS = {table: _templates(table) for table in (VIEWS, EXACT, JUMPS, ROUNDED, WRITES)}
DTYPES = [torch.float32] * 6 + [torch.float64] * 2 + [torch.int64, torch.int32, torch.bool, torch.bfloat16]
SHAPES = ["ab"] * 5 + ["abc", "abc", "b", "a1", "1b", "ba", "bb", "bc", ""]
SIZES = [1, 2, 3, 3, 4, 5, 5, 6, 7, 7, 8, 9, 16, 17, 33]
MOST_ELEMENTS = 50_000


@dataclass
class Input:
    shape: str  # a letter for each size
    dtype: torch.dtype
    layout: str
    history: str

    def make(self, sizes, generator):
        """The argument, and the leaf behind it. Quarters make ties, and keep sums and products exact."""
        shape = [sizes.get(letter, 1) for letter in self.shape]
        padded = [size + 1 for size in shape] if self.layout == "sliced" else shape
        data = torch.randint(-8, 9, padded, generator=generator)
        data = (data / 4 if self.dtype.is_floating_point else data // 4).to(self.dtype)
        if self.layout == "transposed" and len(shape) > 1:
            data = data.mT.contiguous().mT
        if self.layout == "sliced":
            data = data[(*(slice(1, None) for _ in shape), ...)]
        leaf = data.detach().requires_grad_(self.dtype.is_floating_point and self.history != "none")
        return leaf.clone() if self.history == "computed" else leaf, leaf


class Program:
    """Each candidate line is tried in eager mode, and kept if it runs."""

    def __init__(self, seed):
        self.seed, self.rng = seed, (rng := random.Random(seed))
        layouts, histories = ["plain"] * 4 + ["transposed", "sliced"], ["none", "leaf", "leaf", "computed"]
        choices = (SHAPES, DTYPES, layouts, histories)
        self.inputs = [Input(*map(rng.choice, choices)) for _ in range(rng.randint(1, 4))]
        first = {letter: rng.choice(SIZES) for letter in "abc"}
        varying = rng.sample("abc", rng.randint(0, 3))
        later = [first | {letter: rng.choice([0, *SIZES * 2]) for letter in varying} for _ in range(2)]
        self.calls = [first, *later, later[-1]] if varying else [first, first]
        self.parameters = [f"x{place}" for place in range(len(self.inputs))]
        self.lines, self.rounded = [], set()
        self._replay()
        length = rng.randint(2, 12)
        for _ in range(10 * length):
            if len(self.lines) < length:
                self._try_line()
        names = list(self.values)
        outputs = [names[-1], *rng.sample(names, rng.randint(0, min(3, len(names))))]
        lines = [f"def program({', '.join(self.parameters)}):", *self.lines, f"return [{', '.join(outputs)}]"]
        self.source = "\n    ".join(lines)
        self.rough = any(tensor.dtype is torch.bfloat16 for tensor in self.values.values())

    def arguments(self, call):
        generator = torch.Generator().manual_seed(self.seed * 8 + call)
        return zip(*(each.make(self.calls[call], generator) for each in self.inputs))

    def function(self):
        namespace = {"torch": torch, "F": F}
        exec(self.source, namespace)
        return namespace["program"]

    def _replay(self):
        torch.manual_seed(self.seed)
        self.values = dict(zip(self.parameters, next(self.arguments(0))))
        exec("\n".join(self.lines), {"torch": torch, "F": F}, self.values)

    def _memory(self, name):
        return self.values[name].untyped_storage().data_ptr()

    def _try_line(self):
        rng, names = self.rng, list(self.values)
        (kind,) = rng.choices(list(KINDS), [4, 4, 2, 3, 3])
        template = rng.choice(KINDS[kind])
        x, y = rng.choice(names[-3:] + names), rng.choice(names)
        masks = [f"({name} > 0)" for name in names if name not in self.rounded] or ["torch.tensor(True)"]
        rounded = x in self.rounded or ("{y}" in template and y in self.rounded)
        overlaps = kind is WRITES and "{y}" in template and self._memory(x) == self._memory(y)
        if kind is JUMPS and rounded:
            return
        rank, name = max(1, self.values[x].dim()), f"v{len(self.lines)}"
        d, e = (rng.randrange(-rank, rank) for _ in range(2))
        source = f"{y}.clone()" if overlaps else y  # Eager mode's own result is undefined otherwise.
        line = template.format(x=x, y=source, z=rng.choice(masks), d=d, e=e, k=rng.randint(0, 2))
        line = line if kind is WRITES else f"{name} = {line}"
        try:
            exec(line, {"torch": torch, "F": F}, self.values)
            result = self.values[x if kind is WRITES else name]
            truncates = rounded and not result.is_floating_point()
            usable = result.numel() <= MOST_ELEMENTS and not (
                truncates or (result.double().abs() > 1e3).any()
            )
        except (RuntimeError, IndexError, TypeError, ValueError):
            usable = False
        if not usable or (kind is WRITES and 0 in result.stride()):
            return self._replay()
        self.lines.append(line)
        if rounded or kind is ROUNDED:
            written = self._memory(x if kind is WRITES else name)
            self.rounded.update(other for other in self.values if self._memory(other) == written)


def observe(fn, program, call):
    """What a user could tell from one call and its backward, by name."""
    args, leaves = program.arguments(call)
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    rng = random.Random(program.seed * 8 + call // 2)
    torch.manual_seed(call)
    try:
        outputs = fn(*args)
    except (RuntimeError, IndexError, ValueError) as error:
        return {"error": type(error).__name__}
    seen, tensors = {"error": None, "next draw": torch.rand(()).item()}, [*outputs, *args]
    memory = [t.untyped_storage().data_ptr() if t.numel() else None for t in tensors]
    seen["shared memory"] = [memory.index(address) for address in memory]
    seen["identity"] = [[id(t) for t in tensors].index(id(tensor)) for tensor in tensors]
    for place, tensor in enumerate(tensors):
        strides = [step for size, step in zip(tensor.shape, tensor.stride()) if size > 1 and tensor.numel()]
        seen[f"type of tensor {place}"] = (tuple(tensor.shape), strides, tensor.dtype, tensor.requires_grad)
        seen[f"tensor {place}"] = tensor.detach().clone()
    roots = [tensor for tensor in tensors if tensor.requires_grad and rng.random() < 0.7]
    if roots and wanted:
        cotangents = [torch.randint(-4, 5, root.shape).to(root.dtype) / 4 for root in roots]
        try:
            gradients = torch.autograd.grad(roots, wanted, cotangents, allow_unused=True)
        except RuntimeError:
            return seen | {"backward raises": True}
        seen |= {f"gradient {place}": gradient for place, gradient in enumerate(gradients)}
    return seen | {"backward raises": False}


def agree(got, want, rough):
    if not (isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)):
        return type(got) is type(want) and got == want
    if (got.shape, got.dtype) != (want.shape, want.dtype) or not want.is_floating_point() or not want.numel():
        return got.dtype is want.dtype and torch.equal(got, want)
    scale = max(1.0, want.nan_to_num(0, 0, 0).abs().max().item())
    return torch.allclose(got, want, rtol=0, atol=scale * (0.1 if rough else 5e-4), equal_nan=True)


def check(seed, executor):
    """Gives the first difference from eager mode or None, and the jitted function."""
    program = Program(seed)
    eager = program.function()
    if executor == "triton":
        from tracecomp.executors.triton.interpreter import InterpretingExecutor

        executor = InterpretingExecutor()
    fast = tracecomp.jit(eager, executors=[executor])
    for call, sizes in enumerate(program.calls):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            want, got = observe(eager, program, call), observe(fast, program, call)
        # Torch stands in for a kernel that does not build, and would agree with itself.
        want["build failures"] = []
        got["build failures"] = [str(w.message) for w in caught if "could not build" in str(w.message)]
        for name, value in want.items():
            if not agree(got.get(name, "nothing"), value, program.rough):
                found = f"{name} is {got.get(name, 'missing')}, but in eager mode {value}"
                return f"seed {seed}, {sizes}: {found[:600]}\n{program.inputs}\n{program.source}", fast
    return None, fast


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--executor", default="cpu", choices=["cpu", "torch", "triton"])
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop early after this long")
    options = parser.parse_args()
    counts, reasons, start = collections.Counter(), collections.Counter(), time.monotonic()
    warnings.simplefilter("ignore")
    for seed in range(options.first, options.first + options.count):
        if time.monotonic() - start > options.seconds:
            break
        difference, fast = check(seed, options.executor)
        stats = tracecomp.stats(fast)
        counts.update(programs=1, differ=bool(difference), calls=stats.calls, eager_calls=stats.eager_calls)
        reasons.update({fallback.reason[:160] for fallback in fast.fallbacks})
        if difference:
            print(difference, end="\n\n", flush=True)
    for reason, count in reasons.most_common():
        print(f"{count} ran eagerly: {reason}")
    print(dict(counts))
    return 1 if counts["differ"] else 0


if __name__ == "__main__":
    sys.exit(main())
