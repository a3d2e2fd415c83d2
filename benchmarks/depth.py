"""Shows how the first call's time and memory grow with a model's depth.

python benchmarks/depth.py [LAYERS ...]
"""

import multiprocessing
import sys
import time

import torch
import transformers
from worker import resident_bytes

import tracecomp


def first_step(layers: int) -> None:
    """The model is narrow, so that compiling is nearly all of the work."""
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers, use_cache=False)
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(64, (2, 8))
    model(ids, labels=ids).loss.backward()
    start, before = time.perf_counter(), resident_bytes("VmRSS") or 0
    tracecomp.jit(model, fallback="error")(ids, labels=ids.clone()).loss.backward()
    seconds, grown = time.perf_counter() - start, (resident_bytes("VmHWM") or 0) - before
    print(f"{layers} layers: {seconds:.1f} s, {grown / 1e6:.0f} MB")


if __name__ == "__main__":
    for layers in map(int, sys.argv[1:] or (12, 120)):
        process = multiprocessing.get_context("spawn").Process(target=first_step, args=(layers,))
        process.start()
        process.join()
