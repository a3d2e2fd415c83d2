"""Which executor claims a CUDA trace, and what Triton's compiler makes of the kernels. No GPU is needed."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from fusion_cases import fusions
from random_programs import build_trace, claim, compare, opaque
from triton_support import compile_all, moved

import tracecomp
from tracecomp.executors import registry
from tracecomp.executors.base import ClaimLog
from tracecomp.executors.triton import build, measure, triton_executor
from tracecomp.executors.triton.interpreter import Interpreter, InterpretingExecutor
from tracecomp.ops import lang
from tracecomp.transforms.flatten import to_primitives

ROOT = Path(__file__).parents[1]
CUDA = torch.device("cuda", 0)


def planned(fn, *tensors):
    executor = measure.PlanningExecutor()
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


def test_triton_claims_a_cuda_trace_and_leaves_the_products_to_torch(monkeypatch):
    monkeypatch.setattr(registry, "_CUDA_DEFAULTS", {"triton": "triton"})
    monkeypatch.setattr(triton_executor, "device", lambda device: Interpreter())
    jitted = tracecomp.jit(lambda x, w: F.gelu(x.softmax(-1) @ w), executors=["torch"])
    jitted(torch.randn(8, 16), torch.randn(16, 32))
    recorded = tracecomp.last_traces(jitted)[0]
    trace, log = recorded.replace(bound_symbols=to_primitives(recorded.bound_symbols)), ClaimLog()
    assert not fusions(triton_executor.claim(trace, log))
    assert {refusal.reason for refusal in log.refusals} == {"a tensor is on cpu, not cuda"}

    trace = moved(trace, CUDA)
    for executor in registry.resolve_executors(None, {"cuda", "cpu"}):
        trace = executor.claim(trace, log)
    assert [bsym.sym.executor for bsym in fusions(trace)] == [triton_executor] * 2
    assert all("@triton.jit" in bsym.sym.source for bsym in fusions(trace))
    assert [bsym.sym.name for bsym in trace.bound_symbols if bsym.sym.executor is None] == ["mm"]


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
    assert [build.compile_launch(each, measure.GPUTarget("cuda", 90, 32)).built for each in found] == [
        True,
        False,
    ]


def test_only_aligned_pointers_get_wide_loads():
    (launch,) = planned(lambda a, b: a + b, torch.randn(1 << 16), torch.randn(1 << 16))
    for misaligned, widths in ((frozenset(), {128}), (frozenset([1]), {32, 128})):
        kernel = build.compile_launch(launch, measure.GPUTarget("cuda", 90, 32), misaligned).kernel
        assert set(measure.usage(launch, kernel).contiguous_load_bits) == widths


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
    executor, ids = measure.PlanningExecutor(), torch.randint(1000, (4, 64))
    jitted = tracecomp.jit(model.bfloat16(), executors=[executor], fallback="error", rng="fused")
    jitted(ids, labels=ids.clone()).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert len(executor.launched) > 20
    compile_all(executor.launched, architectures=[80, 90])


def test_the_kernel_report_holds_its_bounds_and_can_fail(monkeypatch, capsys, request):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    import gpu_kernels

    assert gpu_kernels.main(["residual_layer_norm"]) == 0
    monkeypatch.setitem(gpu_kernels.MOST_LAUNCHES, "backward", 1)
    assert gpu_kernels.main(["residual_layer_norm"]) == 1
    assert "MISSED: residual_layer_norm backward takes 2 launches" in capsys.readouterr().out


def test_launches_reach_the_driver_with_their_device_stream_and_alignment(tmp_path):
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        pytest.skip("Triton's launcher needs Python's headers")
    folder = Path(__file__).with_name("triton_driver")
    library = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(["cc", *library, folder / "mock_cuda.c"], check=True)
    (tmp_path / "libcuda.so").symlink_to("libcuda.so.1")
    paths = dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"), str(tmp_path))
    environment = os.environ | paths | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-W", "error:tracecomp", folder / "launch.py"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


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
