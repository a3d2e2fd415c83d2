"""Trains a small GPT on Python's own source code, compiled and eagerly, side by side."""

import argparse
import copy
import statistics
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tracecomp

VOCABULARY = 128  # A token is an ASCII character.
TEXT_BYTES = 2_000_000
TRACE_LINES = 24


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        qkv = self.qkv(self.attention_norm(x)).view(batch, length, 3, self.heads, -1)
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).reshape(batch, length, width))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, context: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads=4) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Training:
    """An ordinary training loop's state. If `compiled`, the whole of `update` is one trace."""

    def __init__(self, model: nn.Module, bfloat16: bool, compiled: bool) -> None:
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)

        def update(ids: Tensor, targets: Tensor) -> Tensor:
            with torch.autocast(ids.device.type, torch.bfloat16, enabled=bfloat16):
                loss = model(ids, targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        self.update = tracecomp.jit(update) if compiled else update
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, ids: Tensor, targets: Tensor) -> None:
        start = time.perf_counter()
        self.losses.append(self.update(ids, targets).item())  # Also waits for the GPU.
        self.seconds.append(time.perf_counter() - start)

    def milliseconds(self, last: int) -> float:
        return statistics.median(self.seconds[-last:]) * 1e3


def read_text() -> Tensor:
    folder, text = Path(sysconfig.get_path("stdlib")), bytearray()
    for path in sorted(folder.glob("*.py")):
        text += path.read_text("ascii", errors="ignore").encode()
        if len(text) >= TEXT_BYTES:
            break
    if not text:
        raise SystemExit(f"There are no Python sources to train on in {folder}.")
    return torch.frombuffer(text, dtype=torch.uint8).long()


def draw_batch(text: Tensor, size: int, context: int, device: str) -> tuple[Tensor, Tensor]:
    places = torch.randint(len(text) - context, (size, 1)) + torch.arange(context)
    return text[places].to(device), text[places + 1].to(device)


def show_trace(update: Callable[..., Tensor]) -> None:
    """Prints the start of the function that runs a step."""
    lines = str(tracecomp.last_traces(update)[-1]).splitlines()
    start = next(place for place, line in enumerate(lines) if line.startswith("def "))
    body = [line for line in lines[start:] if not line.lstrip().startswith(("del ", "#"))]
    print("\nThe compiled step (forward, backward and AdamW) begins:\n")
    for line in body[:TRACE_LINES]:
        print("    " + (line if len(line) <= 112 else line[:109] + "..."))
    print(f"    ... and {max(0, len(body) - TRACE_LINES)} more lines\n")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in dict(steps=200, batch=16, context=64, layers=3, width=128).items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2, since the first step compiles")
    if args.width % 4:
        parser.error("--width must be a multiple of 4, the number of attention heads")
    return args


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    text = read_text()
    model = GPT(args.layers, args.width, args.context).to(args.device)
    bfloat16 = args.device.startswith("cuda") and torch.cuda.get_device_capability(args.device) >= (8, 0)
    eager, compiled = Training(copy.deepcopy(model), bfloat16, False), Training(model, bfloat16, True)

    weights = sum(parameter.numel() for parameter in model.parameters())
    where = f"{args.device} under bfloat16 autocast" if bfloat16 else args.device
    print(f"Training a GPT of {weights:,} weights on {len(text):,} characters of Python, on {where}.")
    print("The first step is recorded, and its kernels are built...", flush=True)
    report_every = max(1, args.steps // 10)
    for step in range(1, args.steps + 1):
        batch = draw_batch(text, args.batch, args.context, args.device)
        eager.step(*batch)
        compiled.step(*batch)
        if step == 1:
            built = tracecomp.stats(compiled.update).kernels_built
            print(f"That took {compiled.seconds[0]:.1f} s and built {built} kernels; later runs reuse them.")
            show_trace(compiled.update)
            print(f"{'step':>6}{'eager loss':>13}{'tracecomp loss':>17}{'eager ms':>11}{'tracecomp ms':>15}")
        if step == 1 or step % report_every == 0:
            losses = f"{eager.losses[-1]:13.4f}{compiled.losses[-1]:17.4f}"
            times = f"{eager.milliseconds(report_every):11.1f}{compiled.milliseconds(report_every):15.1f}"
            print(f"{step:6}{losses}{times}", flush=True)

    theirs, ours = (training.milliseconds(args.steps - 1) for training in (eager, compiled))
    print(f"\nMedian step: {theirs:.1f} ms eagerly, {ours:.1f} ms compiled ({theirs / ours:.2f}x).")
    print(f"Calls that ran eagerly: {tracecomp.stats(compiled.update).eager_calls} of {args.steps}.")


if __name__ == "__main__":
    main()
