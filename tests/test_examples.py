"""The examples and the benchmark, run at tiny sizes as a user runs them."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

ROOT = Path(__file__).parent.parent


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a script in this process, which saves importing torch again, and returns what it printed."""

    def run_script(script, *args):
        monkeypatch.setattr(sys, "argv", [script, *map(str, args)])
        monkeypatch.syspath_prepend((ROOT / script).parent)
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def assert_losses_agree_and_fall(output, steps):
    rows = re.findall(r"^ +\d+ +(\d+\.\d{4}) +(\d+\.\d{4}) ", output, re.MULTILINE)
    eager, compiled = ([float(loss) for loss in column] for column in zip(*rows))
    assert compiled == pytest.approx(eager, abs=2e-3)
    assert compiled[-1] < compiled[0]
    assert f"Calls that ran eagerly: 0 of {steps}." in output


def test_demo(run):
    output = run("examples/demo.py", "--steps=8", "--layers=1", "--width=32", "--batch=4", "--device=cpu")
    assert_losses_agree_and_fall(output, steps=8)
    assert re.search(r"def \w+\(.*cpu", output, re.DOTALL)


def test_a_whole_step_settles(run):
    output = run("examples/train_step.py", "--steps=12")
    first, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first and re.search(r"12 steps ran on [1-4] traces", output)


def test_finetuning(run, tmp_path):
    """A model and a tokenizer in a folder stand in for the pretrained ones."""
    words = ["the", "cat", "sat", "on", "a", "mat"]
    tokenizer = Tokenizer(models.WordLevel({word: place for place, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    config = hf.GPT2Config(vocab_size=97, n_embd=32, n_layer=1, n_head=4, bos_token_id=1, eos_token_id=2)
    torch.manual_seed(0)
    hf.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    (text := tmp_path / "text.txt").write_text(" ".join(words * 10))
    sizes = "--steps=4", "--length=9", "--learning-rate=0.01"
    output = run("examples/finetune_gpt2.py", "--model", tmp_path, "--text", text, *sizes)
    assert_losses_agree_and_fall(output, steps=4)


def test_trainer_saves_reloads_and_resumes(run):
    output = run("examples/train_with_trainer.py", "--steps=4", "--layers=1")
    before, after, reloaded, resumed = map(float, re.findall(r"Evaluation loss .*: (\S+)", output))
    assert after < before
    assert [reloaded, resumed] == pytest.approx([after, after], abs=2e-4)
    assert "Calls that ran eagerly: 0 of" in output


def test_benchmark_writes_figures_that_chart_draws(run, tmp_path):
    figures = tmp_path / "latency.json"
    options = ["latency", "-k", "tiny_function", "--without-torch-compile", "--rounds=1", "--json", figures]
    subprocess.run([sys.executable, ROOT / "benchmarks/compare.py", *options], check=True)
    report = json.loads(figures.read_text())
    ours = report["rows"]["tiny_function"]["tracecomp"]
    assert ours["faults"] == []
    assert min(ours["step_ms"], ours["cold_s"], ours["warm_s"]) > 0

    figures.write_text(json.dumps(report | {"hardware": "<b> & co"}))
    run("benchmarks/chart.py", figures)
    labels = "".join(ElementTree.parse(figures.with_suffix(".svg")).getroot().itertext())
    assert "tiny_function" in labels and "<b> & co" in labels
    assert "| tiny_function |" in figures.with_suffix(".md").read_text()


@pytest.fixture
def benchmark_folder(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


@pytest.mark.parametrize("wrong", [[1.0, 2.1], [1.0, float("nan")], [1.0]])
def test_benchmark_marks_wrong_results(benchmark_folder, wrong):
    from compare import faults

    eager, other = ({"whole": True, "samples": {"gradients": values}} for values in ([1.0, 2.0], wrong))
    assert faults(eager, eager, "float32") == []
    assert faults(other, eager, "float32") == ["gradients differ from eager mode's"]


def negate(x):
    x.neg_()


@pytest.mark.parametrize(
    ("fn", "train", "passes"), [(torch.neg, True, 4), (torch.sin, True, 5), (negate, False, 2)]
)
def test_benchmark_counts_the_least_traffic(benchmark_folder, fn, train, passes):
    from worker import Runner
    from workloads import Workload

    x = torch.randn(100, requires_grad=train)
    assert Runner(Workload(fn, (x,), train), "eager").inspect_step()["least_bytes"] == passes * x.nbytes
