"""PyTorch's own operator database (OpInfo), forward and backward, against eager mode.

By default a slice of it runs. With TRACECOMP_OPINFO=all, every entry runs through the default executors.
"""

import pytest
import torch
from opinfo_support import EVERYTHING, check, entries, is_fusible, ran_eagerly, samples

SHARDS = 8
DTYPES = [torch.float32, torch.bfloat16, torch.int64]

pytestmark = pytest.mark.filterwarnings("ignore")


def sweep(ops, dtype, executors, count):
    """Checks each entry. Returns, by name, the jitted functions of its samples."""
    failures, checked = [], {}
    for op in ops:
        try:
            results = [check(op, sample, executors) for sample in samples(op, dtype, count)]
            checked[op.full_name] = [jitted for jitted in results if jitted is not None]
        except Exception as error:
            failures.append(f"{op.full_name}: {type(error).__name__}: {error}")
    assert not failures, "\n".join(failures)
    return checked


def test_nearly_all_entries_compile_and_hundreds_lower_to_primitives():
    checked = sweep(entries(torch.float32), torch.float32, ["torch"], 3 if EVERYTHING else 1)
    eager = [name for name, calls in checked.items() if any(map(ran_eagerly, calls))]
    fusible = [name for name, calls in checked.items() if calls and all(map(is_fusible, calls))]
    print(f"{len(checked)} entries: {len(fusible)} lower wholly to primitives, {len(eager)} ran eagerly")
    assert len(eager) <= 0.02 * len(checked), eager
    assert len(fusible) >= 200


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_other_dtypes_through_torch(dtype):
    sweep(entries(dtype)[:: 1 if EVERYTHING else 5], dtype, ["torch"], 3 if EVERYTHING else 1)


@pytest.mark.parametrize("shard", range(SHARDS if EVERYTHING else 1))
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_generated_kernels(dtype, shard):
    ops = entries(dtype)[shard::SHARDS] if EVERYTHING else entries(dtype)[DTYPES.index(dtype) :: 45]
    sweep(ops, dtype, None, 3 if EVERYTHING else 1)
