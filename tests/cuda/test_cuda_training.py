"""Whole models on CUDA tensors: they train and generate as in eager mode, on a few traces."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from cuda_support import jit
from torch.testing import assert_close

import tracecomp

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"
VOCABULARY = 50


def test_the_demo_trains_under_autocast_through_fused_kernels(monkeypatch, capsys):
    options = "--steps=10", "--layers=1", "--width=32", "--batch=2", "--context=16"
    monkeypatch.setattr(sys, "argv", ["demo.py", *options])
    runpy.run_path(str(DEMO), run_name="__main__")
    output = capsys.readouterr().out
    rows = re.findall(r"^ +\d+ +([\d.]+) +([\d.]+) ", output, re.MULTILINE)
    eager, compiled = torch.tensor([[float(loss) for loss in row] for row in rows]).T
    assert len(rows) == 10 and compiled[-3:].mean() < compiled[0] - 0.3
    assert_close(compiled, eager, rtol=0, atol=0.02)
    assert "on cuda under bfloat16 autocast" in output and "ran eagerly: 0 of 10" in output
    assert re.search(r"= triton\..*bf16", output)


def llama():
    widths = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, vocab_size=VOCABULARY, **widths)).cuda()


def gpt2():
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_head=2, n_embd=32, **tokens))
    model.loss_type = "ForCausalLM"  # Unset, it logs a warning on the first call.
    return model.cuda()


def loss_and_gradients(model, ids):
    torch.manual_seed(0)  # GPT-2 has dropout.
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("make", [gpt2, llama])
def test_new_lengths_in_training_need_no_new_trace(make):
    model = make().train()
    jitted = jit(model, executors=["torch"])
    for length in (6, 9, 10, 16, 35):
        ids = torch.randint(VOCABULARY, (2, length), device="cuda")
        assert_close(loss_and_gradients(jitted, ids), loss_and_gradients(model, ids), rtol=5e-2, atol=2e-2)
    assert tracecomp.stats(jitted).cache_misses <= 3


def test_a_growing_cache_needs_no_new_trace():
    model, prompt = llama().bfloat16().eval(), torch.randint(3, VOCABULARY, (1, 4), device="cuda")
    jitted, options = jit(model, executors=["torch"]), {"min_new_tokens": 8, "max_new_tokens": 8}
    assert_close(jitted.generate(prompt, **options), model.generate(prompt, **options))
    assert tracecomp.stats(jitted).cache_misses <= 4
