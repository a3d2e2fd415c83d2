"""Every test runs with the verifier on, and with a kernel cache that lasts for one session."""

import os
import shutil
import tempfile

import pytest
import torch

pytest.register_assert_rewrite("oracle", "opinfo_support")
collect_ignore = ["cuda"]  # They need a CUDA build of torch: `make test-cuda`.


def pytest_configure(config):
    os.environ["TRACECOMP_VERIFY"] = "1"
    if kept := os.environ.get("TRACECOMP_TEST_CACHE"):  # Reruns then build no kernel twice.
        os.environ["TRACECOMP_CACHE_DIR"] = kept
    elif not hasattr(config, "workerinput"):  # Workers inherit the environment, and so the directory.
        directory = os.environ["TRACECOMP_CACHE_DIR"] = tempfile.mkdtemp(prefix="tracecomp-tests-")
        config.add_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
