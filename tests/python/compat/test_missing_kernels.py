"""Where kvferry's kernels cannot run, an engine learns of it at start-up and keeps its own."""

import pytest

from support import run_python
from test_fake_driver import FAKE

pytestmark = pytest.mark.fake_driver

REFUSE_MODULES = """
import ctypes
fail = ctypes.CDLL("libcuda.so.1").kvf_fake_fail
fail(b"cuModuleLoadData", ctypes.c_int64(1), ctypes.c_int64(100), 209)
"""
ASK_SGLANG = """
from kvferry.compat import sglang
from kvferry.plugins.sglang import _hook
gates = sglang.can_use_hicache_jit_kernel, sglang.can_use_write_back_jit_kernel
print(*[gate(element_size=256) for gate in gates], _hook(lambda: "ours")(lambda: "theirs"))
"""


def on_fake_driver(script, **variables):
    return run_python("-c", script, LD_LIBRARY_PATH=str(FAKE), KVF_FAKE_ABORT="1", **variables)


@pytest.mark.parametrize("driver", ["12000", "12080", "13000"])
def test_sglang_gets_our_calls_on_every_driver(driver):
    assert on_fake_driver(ASK_SGLANG, KVF_FAKE_VERSION=driver).stdout == "True True ours\n"


def test_sglang_keeps_its_calls_if_the_kernels_do_not_load():
    done = on_fake_driver(REFUSE_MODULES + ASK_SGLANG)
    assert done.stdout == "False False theirs\n"
    assert "the engine keeps its own: the kernels do not load on device 0" in done.stderr


@pytest.mark.parametrize(("architecture", "answer"), [("80", "True"), ("75", "False")])
def test_a_process_that_may_fork_asks_without_starting_the_driver(architecture, answer):
    script = """
import ctypes, sys, types
sys.modules["torch"] = types.SimpleNamespace(cuda=types.SimpleNamespace(is_initialized=bool))
from kvferry.compat._kernels import kernels_should_load
print(kernels_should_load(), ctypes.CDLL("libcuda.so.1").kvf_fake_calls(None))
"""
    assert on_fake_driver(script, KVF_FAKE_ARCHITECTURE=architecture).stdout == f"{answer} 0\n"
