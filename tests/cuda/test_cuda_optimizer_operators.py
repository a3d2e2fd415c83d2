"""The CPU's tests of the optimizers' operators, on CUDA tensors."""

import pytest
from test_ops_optimizers import *  # noqa: F403


@pytest.fixture
def device():
    return "cuda"
