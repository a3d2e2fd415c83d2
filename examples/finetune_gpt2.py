"""Fine-tunes a pretrained language model, unmodified, through `jit`, beside the same run in eager mode.

Dropout is on. Under one seed both runs draw the same masks, so their losses differ only by rounding.
Needs `transformers`.
"""

import argparse
import copy
import pydoc_data.topics
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import tracecomp


def train(model: nn.Module, batches: Tensor, learning_rate: float) -> Iterator[tuple[float, float]]:
    """Yields each step's loss and seconds."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate, fused=True)
    model.train()
    for step, ids in enumerate(batches):
        torch.manual_seed(step)  # The two runs take turns, and share torch's generator.
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        yield loss.item(), time.perf_counter() - start


def draw_batches(args: argparse.Namespace) -> Tensor:
    text = args.text.read_text("utf-8") if args.text else "\n".join(pydoc_data.topics.topics.values())
    ids = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    if len(ids) <= args.length:
        raise SystemExit(f"The text has {len(ids)} tokens, and needs more than --length ({args.length}).")
    starts = torch.randint(len(ids) - args.length, (args.steps, args.batch, 1))
    return ids[starts + torch.arange(args.length)].to(args.device)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--text", type=Path, help="a text file; by default, Python's language reference")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=128, help="tokens in each sequence")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if min(args.steps, args.batch) < 1 or args.length < 2:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    if args.text and not args.text.is_file():
        parser.error(f"--text: there is no file {args.text}")
    return args


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(0)
    batches = draw_batches(args)
    eager = AutoModelForCausalLM.from_pretrained(args.model).to(args.device)
    compiled = tracecomp.jit(copy.deepcopy(eager))

    print(f"{'step':>6}{'eager loss':>13}{'tracecomp loss':>17}{'eager s':>10}{'tracecomp s':>14}")
    runs = (train(model, batches, args.learning_rate) for model in (eager, compiled))
    largest_gap = 0.0
    for step, ((eager_loss, eager_seconds), (loss, seconds)) in enumerate(zip(*runs), 1):
        print(f"{step:6}{eager_loss:13.4f}{loss:17.4f}{eager_seconds:10.2f}{seconds:14.2f}", flush=True)
        largest_gap = max(largest_gap, abs(loss - eager_loss))
    print(f"\nThe losses differ by at most {largest_gap:.1e}.")
    print(f"Calls that ran eagerly: {tracecomp.stats(compiled).eager_calls} of {args.steps}.")


if __name__ == "__main__":
    main()
