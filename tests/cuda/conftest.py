"""These tests take CUDA tensors. `make test-cuda` runs them on a GPU, or else with `-p simulator`."""

import pytest
import torch

pytest.register_assert_rewrite("cuda_support")


def pytest_configure():
    if not torch.cuda.is_available():
        raise pytest.UsageError("tests/cuda needs a GPU or `-p simulator`. Run `make test-cuda`.")


def pytest_report_header():
    return f"device: {torch.cuda.get_device_name()}, torch {torch.__version__}"
