"""Exported models and int8 weights, on pretrained models from Hugging Face.

python benchmarks/serving.py export FOLDER    writes the MiniLM encoder there
python benchmarks/serving.py start FOLDER     the first result in a new process, and then speed beside jit
python benchmarks/serving.py int8             the time of a step, beside float32
python benchmarks/serving.py perplexity       on the prose of Python's own reference, with the weights' bytes
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import tracecomp
from tracecomp.exporting.loader import load

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_FIRST_RESULT = """
import sys, time, torch
start = time.perf_counter()
sys.path.insert(0, sys.argv[1])
ids = torch.randint(1000, (8, 32))
mask = torch.ones_like(ids).tril(24)
__import__(sys.argv[2]).load()(input_ids=ids, attention_mask=mask)
print(f"first result {time.perf_counter() - start:.2f} s after import torch")
"""


def best_times(steps: Sequence[Callable[[], Any]], seconds: float) -> list[float]:
    """In milliseconds. The steps take turns, after one call each. One thread is timed by its own clock."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    best = [float("inf") for step in steps if step() is not None]
    stop = clock() + seconds
    while clock() < stop:
        for place, step in enumerate(steps):
            start = clock()
            step()
            best[place] = min(best[place], (clock() - start) * 1e3)
    return best


def sentences(batch: int, length: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(1000, (batch, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids).tril(length * 3 // 4)}


def encoder() -> Any:
    return tracecomp.jit(AutoModel.from_pretrained(ENCODER).eval(), dynamic=True, fallback="error")


def export(folder: Path) -> None:
    start = time.perf_counter()
    tracecomp.export(encoder(), **sentences(8, 32)).save(folder)
    print(f"exported in {time.perf_counter() - start:.0f} s")


def start(folder: Path) -> None:
    for _ in range(2):
        subprocess.run(
            [sys.executable, "-c", _FIRST_RESULT, folder.resolve().parent, folder.name], check=True
        )
    models = encoder(), load(folder)
    for size in ((8, 32), (32, 64), (1, 16)):
        inputs = sentences(*size)
        jitted, exported = best_times([lambda m=m, given=inputs: m(**given) for m in models], seconds=1)
        print(f"{size[0]} x {size[1]} tokens: jit {jitted:.2f} ms, exported {exported:.2f} ms")


def decoders() -> tuple[Any, list[Any]]:
    model = AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32).eval()

    def logits(ids: torch.Tensor) -> torch.Tensor:
        return model(ids, use_cache=False).logits

    choices = [], [tracecomp.Int8Weights()]
    return model, [
        tracecomp.jit(logits, transforms=each, dynamic=False, fallback="error") for each in choices
    ]


def int8(rows: Sequence[int]) -> None:
    """One token for each row, with no cache of keys and values."""
    _, models = decoders()
    for count in rows:
        ids = torch.randint(1000, (count, 1))
        floats, codes = best_times([lambda m=m, ids=ids: m(ids) for m in models], seconds=3)
        print(
            f"{count} rows: float32 {floats:.1f} ms, int8 {codes:.1f} ms, {floats / codes:.2f}x", flush=True
        )


def perplexity() -> None:
    model, (_, rounded) = decoders()
    text = " ".join(" ".join(topics[name] for name in ("naming", "objects", "exceptions")).split())
    windows = (
        AutoTokenizer.from_pretrained(DECODER)(text, return_tensors="pt").input_ids[0].unfold(0, 512, 512)
    )
    for name, logits in (("float32", lambda ids: model(ids).logits), ("int8", rounded)):
        losses = [
            torch.nn.functional.cross_entropy(logits(ids[None])[0, :-1], ids[1:]) for ids in windows[:4]
        ]
        print(f"{name}: perplexity {torch.stack(losses).mean().exp():.3f} on {len(losses) * 511} tokens")
    trace = tracecomp.last_traces(rounded)[-1]
    steps = [bsym for bsym in trace.bound_symbols if bsym.sym.name == "quantized"]
    before = sum(parameter.nbytes for parameter in model.parameters())
    after = before + sum(sum(p.nbytes for p in step.outputs) - step.inputs[0].nbytes for step in steps)
    print(f"weights: float32 {before / 1e6:.0f} MB, int8 {after / 1e6:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["export", "start", "int8", "perplexity"])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("minilm"))
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 4, 16, 128])
    given = parser.parse_args()
    torch.set_grad_enabled(False)
    {
        "export": lambda: export(given.folder),
        "start": lambda: start(given.folder),
        "int8": lambda: int8(given.rows),
        "perplexity": perplexity,
    }[given.what]()
