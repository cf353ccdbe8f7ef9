"""Runs the tests of device memory against the fake driver, which must be there at start-up."""

import os
from pathlib import Path

import pytest

from support import HERE, ROOT, run_python

FAKE = Path(os.environ.get("KVF_FAKE_CUDA_DIR", ROOT / "build" / "fake_cuda")).resolve()


@pytest.mark.fake_driver
@pytest.mark.parametrize("aliases", ["0", "1"])
def test_the_device_tests_pass_against_the_fake_driver(aliases):
    assert (FAKE / "libcuda.so.1").exists(), "build the fake driver, or set KVF_FAKE_CUDA_DIR"
    environment = {"LD_LIBRARY_PATH": str(FAKE), "KVF_FAKE_ABORT": "1", "KVF_FAKE_ALIASES": aliases}
    probe = "import kvferry; print(kvferry.Context().info().no_kernels or '')"
    if no_kernels := run_python("-c", probe, **environment).stdout.strip():
        pytest.skip(no_kernels)
    result = run_python("-m", "pytest", "-q", "-s", HERE / "test_device.py", **environment)
    assert " passed" in result.stdout
    assert "skipped" not in result.stdout
