"""PyTorch's operator database on CUDA tensors, forward and backward, through the default executors.

By default a slice of it runs. With TRACECOMP_OPINFO=all every entry does; `--stepwise` resumes a run.
"""

import re

import pytest
import torch
from cuda_support import count_syncs, simulator
from opinfo_support import EVERYTHING, compare, eager_answers, entries, observe, ran_eagerly, samples

pytestmark = pytest.mark.filterwarnings("ignore", "error:tracecomp. the .* executor could not build")

DTYPES = [torch.float32, torch.bfloat16]
SAMPLES = 3 if EVERYTHING else 1
# The slice has every 30th entry, and these, for which CUDA has operators or saved outputs of its own.
ALWAYS = {
    f"nn.functional.{name}"
    for name in (
        *("batch_norm", "instance_norm", "layer_norm", "group_norm", "rms_norm", "logsigmoid", "dropout"),
        *("scaled_dot_product_attention", "cross_entropy", "embedding", "max_pool2d"),
    )
}
# Eager mode itself cannot run these on the simulator. The keys are patterns for the tests' ids.
NOT_SIMULATED = {
    r"jiterator_": "it launches a kernel that NVRTC built, and only Triton's are interpreted",
    r"sparse\.|to_sparse": "sparse tensors are not simulated",
    r"torch.ops.aten._(efficient|flash)_attention_forward": "only the operators above it have values",
    r"(stft|fft\.(i?fft|rfft[2n]?|ihfft[2n]?))-torch.bfloat16": "cuFFT's stand-in has no bfloat16",
}
CPU_ONLY = {"torch.ops.aten._scaled_dot_product_flash_attention_for_cpu"}
# They run eagerly on the CPU too.
EAGER = {"resize_", "resize_as_", "nn.functional.upsample_bilinear", "nn.functional.upsample_nearest"}


def cases():
    for place, dtype in enumerate(DTYPES):
        for number, op in enumerate(entries(dtype, "cuda")):
            if (EVERYTHING or op.name in ALWAYS or number % 30 == 15 * place) and op.name not in CPU_ONLY:
                name = f"{op.full_name}-{dtype}"
                reasons = [why for start, why in NOT_SIMULATED.items() if simulator and re.match(start, name)]
                yield pytest.param(
                    op, dtype, id=name, marks=[pytest.mark.skip(reason=why) for why in reasons]
                )


@pytest.mark.parametrize(("op", "dtype"), list(cases()))
def test_entry(op, dtype):
    checked, failure = 0, None
    for sample in samples(op, dtype, None, "cuda"):
        try:
            wanted = eager_answers(op, sample)
        except Exception as error:  # Scaling spoils some samples, and some have no backward.
            failure = error
            continue
        jitted = compare(op, sample, wanted, None)
        assert op.name in EAGER or not ran_eagerly(jitted)
        if simulator:
            ours, eager = (count_syncs(lambda: observe(fn, sample, 1.0)) for fn in (jitted, op.op))
            assert ours <= eager, "it waits for the device more often than eager mode"
        if (checked := checked + 1) == SAMPLES:
            return
    assert checked, f"eager mode has no answer for any sample: {failure!r}"
