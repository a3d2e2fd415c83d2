"""Trains a jitted Llama under the stock Hugging Face Trainer, then reloads and resumes its checkpoint.

Needs `transformers` and `accelerate`.
"""

import argparse
import pydoc_data.topics
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import tracecomp

LENGTH = 64
BATCH = 8


def load_examples() -> list[dict[str, Tensor]]:
    """Python's language reference, with one token for each character."""
    text = "\n".join(pydoc_data.topics.topics.values()).encode("ascii", errors="ignore")
    rows = torch.tensor(list(text)).unfold(0, LENGTH, LENGTH)
    return [{"input_ids": row, "labels": row} for row in rows]


def new_model(layers: int) -> nn.Module:
    sizes = dict(vocab_size=128, hidden_size=64, intermediate_size=176, num_attention_heads=4)
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=layers))


def make_trainer(model: nn.Module, folder: Path, steps: int) -> Trainer:
    examples = load_examples()
    arguments = TrainingArguments(
        output_dir=str(folder),
        max_steps=steps,
        save_steps=steps // 2,
        logging_steps=max(1, steps // 5),
        learning_rate=3e-3,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        dataloader_pin_memory=torch.cuda.is_available(),
        disable_tqdm=True,
        report_to="none",
    )
    return Trainer(model, arguments, train_dataset=examples[4 * BATCH :], eval_dataset=examples[: 4 * BATCH])


def run(folder: Path, steps: int, layers: int) -> None:
    torch.manual_seed(0)
    model = tracecomp.jit(new_model(layers))  # The only line that differs from eager training.
    trainer = make_trainer(model, folder, steps)
    losses = {"before training": trainer.evaluate()["eval_loss"]}
    trainer.train()
    losses["after training"] = trainer.evaluate()["eval_loss"]

    # A checkpoint holds an ordinary model, which loads and runs without tracecomp.
    reloaded = LlamaForCausalLM.from_pretrained(folder / f"checkpoint-{steps}")
    losses["reloaded in eager mode"] = make_trainer(reloaded, folder, steps).evaluate()["eval_loss"]

    resumed = tracecomp.jit(new_model(layers))
    trainer = make_trainer(resumed, folder / "resumed", steps)
    trainer.train(resume_from_checkpoint=str(folder / f"checkpoint-{steps // 2}"))
    losses["resumed from halfway"] = trainer.evaluate()["eval_loss"]

    print()
    for when, loss in losses.items():
        print(f"Evaluation loss {when}: {loss:.4f}")
    counts = [tracecomp.stats(jitted) for jitted in (model, resumed)]
    print(f"Calls that ran eagerly: {sum(c.eager_calls for c in counts)} of {sum(c.calls for c in counts)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--output", type=Path, help="keep the checkpoints in this folder")
    args = parser.parse_args()
    if args.steps < 2 or args.layers < 1:
        parser.error("--steps must be at least 2, and --layers at least 1")
    with tempfile.TemporaryDirectory() as temporary:
        run(args.output or Path(temporary), args.steps, args.layers)


if __name__ == "__main__":
    main()
