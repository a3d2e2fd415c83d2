"""The default order of executors, and what Triton's compiler makes of the kernels. No GPU is needed."""

import kernel_counts
import pytest
import torch
from fusion_cases import fusions
from random_programs import build_trace, claim, compare, opaque
from triton_support import compile_all

import tracecomp
from tracecomp.executors import registry
from tracecomp.executors.triton import build
from tracecomp.executors.triton.interpreter import InterpretingExecutor
from tracecomp.ops import lang


def planned(fn, *tensors):
    executor = kernel_counts.PlanningExecutor()
    claim(executor, build_trace(fn, *tensors)).python_callable()(*tensors)
    return executor.launched


@pytest.mark.parametrize(
    ("installed", "devices", "expected"),
    [
        ({"triton", "nvfuser_direct"}, {"cuda"}, ["nvfuser", "triton"]),
        ({"triton"}, {"cuda", "cpu"}, ["triton", "cpu"]),
        ({"triton"}, {"cpu"}, ["cpu"]),
        (set(), {"cuda"}, []),
    ],
)
def test_the_default_order(installed, devices, expected, monkeypatch):
    monkeypatch.setattr(registry.importlib.util, "find_spec", lambda name: name in installed)
    assert registry._default_names(devices) == expected


@pytest.mark.parametrize("fails_in", ["start", "the background"])
def test_a_failed_build_runs_through_torch_with_one_warning(fails_in, monkeypatch):
    def fail(*_):
        raise RuntimeError("ptxas is missing")

    executor, x = InterpretingExecutor(), torch.randn(5)
    monkeypatch.setattr(executor.interpreter, "start", fail if fails_in == "start" else lambda _: fail)
    trace = build_trace(lambda x: opaque(x + 1) * 3, x)
    with pytest.warns(UserWarning, match="triton executor could not build.*ptxas is missing") as caught:
        claimed = claim(executor, trace)
    assert len(caught) == 1 and not fusions(claimed)
    compare(claimed, trace, [x])


def test_batch_sizes_share_one_build(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    found = [planned(lambda x: x - lang.mean(x, [1]), torch.randn(rows, 100))[0] for rows in (701, 903)]
    assert [build.compile_launch(each, kernel_counts.GPUTarget("cuda", 90, 32)).built for each in found] == [
        True,
        False,
    ]


def test_only_aligned_pointers_get_wide_loads():
    (launch,) = planned(lambda a, b: a + b, torch.randn(1 << 16), torch.randn(1 << 16))
    for misaligned, widths in ((frozenset(), {128}), (frozenset([1]), {32, 128})):
        kernel = build.compile_launch(launch, kernel_counts.GPUTarget("cuda", 90, 32), misaligned).kernel
        assert set(kernel_counts.usage(launch, kernel).contiguous_load_bits) == widths


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_every_kernel_of_a_training_step_compiles(name):
    hf = pytest.importorskip("transformers")
    shared = {"vocab_size": 1000, "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 128}
    if name == "gpt2":
        model = hf.GPT2LMHeadModel(hf.GPT2Config(**shared, attn_pdrop=0, use_cache=False))
        model.loss_type = "ForCausalLM"  # Unset, it logs a warning on the first call.
    else:
        sizes = {"intermediate_size": 352, "num_key_value_heads": 2}
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**shared, **sizes, use_cache=False))
    executor, ids = kernel_counts.PlanningExecutor(), torch.randint(1000, (4, 64))
    jitted = tracecomp.jit(model.bfloat16(), executors=[executor], fallback="error", rng="fused")
    jitted(ids, labels=ids.clone()).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert len(executor.launched) > 20
    compile_all(executor.launched, architectures=[80, 90])


def test_the_kernel_report_holds_its_bounds_and_can_fail(monkeypatch, capsys, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    import gpu_kernels

    assert gpu_kernels.main(["residual_layer_norm"]) == 0
    monkeypatch.setitem(gpu_kernels.MOST_LAUNCHES, "backward", 1)
    assert gpu_kernels.main(["residual_layer_norm"]) == 1
    assert "MISSED: residual_layer_norm backward takes 2 launches" in capsys.readouterr().out


def test_a_build_that_another_thread_interrupted_is_tried_again(monkeypatch):
    executor, real = InterpretingExecutor(), build.triton.compile
    tracecomp.jit(lambda x: x * 3, executors=[executor])(torch.ones(4))
    failures = [
        SystemError("recursion depth mismatch"),
        build.CompilationError(None, None, "the same, wrapped"),
    ]

    def flaky(*args, **options):
        if failures:
            raise failures.pop()
        return real(*args, **options)

    monkeypatch.setattr(build.triton, "compile", flaky)
    compile_all(executor.interpreter.launches, architectures=[90])
    assert not failures
