"""Generates text with a pretrained, unmodified model through `jit`, and prints its speed beside eager mode's.

The prompts differ in length and the cache grows with every token, yet a handful of traces serves them all.
Needs `transformers`.
"""

import argparse
import time
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import tracecomp

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
PROMPTS = (
    "A compiler is a program that",
    "Here is a short recipe for bread, with the steps in order:",
    "The three largest planets of the solar system are",
)


def load(names: tuple[str, ...]) -> tuple[Any, Any]:
    for name in names:
        try:
            return AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(
                name, dtype="float32"
            )
        except OSError as error:
            print(f"{name} is not available: {str(error).splitlines()[0]}")
    raise SystemExit("No model could be loaded.")


def generate(model: Any, prompts: list[Tensor], tokens: int) -> tuple[list[Tensor], float]:
    """The continued prompts, and the tokens per second."""
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
    start = time.perf_counter()
    texts = [model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].cpu() for ids in prompts]
    return texts, len(prompts) * tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"a name or a folder (default: {MODELS[0]})")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--torch-compile", action="store_true", help="measure torch.compile as well")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer, model = load((args.model,) if args.model else MODELS)
    model = model.to(device).eval()
    prompts = [tokenizer(prompt, return_tensors="pt").input_ids.to(device) for prompt in PROMPTS]
    runners = {"eager": model, "tracecomp": tracecomp.jit(model)}
    if args.torch_compile:
        runners["torch.compile"] = other = load((model.name_or_path,))[1].to(device).eval()
        other.forward = torch.compile(other.forward)

    # Warms up, torch.compile first: it patches `nn.Module`, and tracecomp's guards would notice and retrace.
    texts = {name: generate(runners[name], prompts, args.tokens)[0] for name in reversed(runners)}
    rounds = [
        {name: generate(each, prompts, args.tokens)[1] for name, each in runners.items()} for _ in range(2)
    ]
    for ids in texts["tracecomp"]:
        print(tokenizer.decode(ids), end="\n\n")
    speeds = {name: max(each[name] for each in rounds) for name in runners}
    for name, speed in speeds.items():
        same = all(map(torch.equal, texts[name], texts["eager"]))
        verdict = "the same tokens" if same else "OTHER TOKENS"
        print(f"{name:14}{speed:7.1f} tokens/s  {speed / speeds['eager']:5.2f}x  {verdict}")
    print(tracecomp.stats(runners["tracecomp"]))


if __name__ == "__main__":
    main()
