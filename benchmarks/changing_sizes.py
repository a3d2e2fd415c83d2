"""Trains a small Llama on batches of many sizes and lengths, and times its symbolic trace beside static ones.

    python benchmarks/changing_sizes.py

Every batch's loss and gradients are compared with eager mode's.
"""

import functools
import random
import sys
from collections.abc import Callable

import torch
import transformers
from compare import take_turns
from torch import Tensor
from worker import seconds_per_call

import tracecomp

BATCHES = 50
VOCABULARY = 4096
TIMED_SHAPES = ((2, 40), (5, 97), (4, 256))
TOLERANCE = 1e-3


def main() -> int:
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes, use_cache=False)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    symbolic, static = tracecomp.jit(model), tracecomp.jit(model, dynamic=False)

    def step(fn: Callable[..., Tensor], ids: Tensor) -> list[Tensor]:
        optimizer.zero_grad()
        loss = fn(ids, labels=ids.clone()).loss
        loss.backward()
        return [loss.detach(), *(parameter.grad for parameter in model.parameters())]

    shapes = random.Random(0).sample([(b, n) for b in range(2, 7) for n in range(8, 160)], BATCHES)
    worst = 0.0
    for shape in shapes:
        ids = torch.randint(VOCABULARY, shape)
        for want, got in zip(step(model, ids), step(symbolic, ids)):
            worst = max(worst, ((got - want).norm() / want.norm()).item())
        optimizer.step()
    stats = tracecomp.stats(symbolic)
    print(f"{BATCHES} batches: {stats.cache_misses} traces, {stats.eager_calls} eager calls")
    print(f"largest relative difference from eager mode: {worst:.1e}")

    for shape in TIMED_SHAPES:
        ids = torch.randint(VOCABULARY, shape)
        steps = {"eager": model, "static": static, "symbolic": symbolic}
        steps = {name: functools.partial(step, fn, ids) for name, fn in steps.items()}
        for each in steps.values():
            each()
        timers = {name: functools.partial(seconds_per_call, fn, device="cpu") for name, fn in steps.items()}
        times = take_turns(timers, rounds=11)
        figures = ", ".join(f"{name} {ms:.1f} ms" for name, ms in times.items())
        print(f"{shape}: {figures}; symbolic / static {times['symbolic'] / times['static']:.2f}")
    return int(stats.eager_calls > 0 or not worst <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
