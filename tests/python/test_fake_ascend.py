import pytest

from support import HERE, run_python
from test_fake_driver import FAKE


@pytest.mark.fake_driver
def test_the_package_works_against_the_fake_cann_runtime():
    folder = FAKE.parent / "fake_ascend"
    environment = {
        "LD_LIBRARY_PATH": str(folder),
        "KVF_FAKE_ABORT": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    result = run_python("-m", "pytest", "-qs", HERE / "on_ascend.py", **environment)
    assert "4 passed" in result.stdout
