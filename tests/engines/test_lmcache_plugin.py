import re

import pytest

from checks import HERE, check_inside, run_inside

TODAY = "lmcache==0.5.7.post1"
WITH_A_GPU = "import torch; torch.cuda.is_available = lambda: True\n"
SHOW = WITH_A_GPU + (
    "import lmcache; print('from', lmcache.device_ops.lmcache_memcpy_async.__module__)"
)


def test_the_device_plugin_copies_for_the_connector_the_server_and_the_slab():
    check_inside([TODAY], "inside_lmcache.py", LMCACHE_DEVICE_BACKEND="kvferry")


@pytest.mark.parametrize("release", ["lmcache==0.5.2", "lmcache==0.5.3", TODAY])
def test_install_does_the_same(release):
    check_inside([release], "inside_lmcache.py")


@pytest.mark.parametrize("release", ["lmcache==0.5.4", TODAY])
def test_the_device_plugin_is_off_unless_selected(release):
    output = run_inside([release], "-c", SHOW)
    assert "from lmcache." in output
    assert "Failed to load" not in output
    assert "from kvferry." in run_inside([release], "-c", SHOW, LMCACHE_DEVICE_BACKEND="kvferry")


def test_current_vllm_loads_the_connector_of_the_manuals_first_command():
    page = (HERE.parents[1] / "docs/engines/lmcache.md").read_text()
    script = """
import inspect, json, sys
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
connector = KVConnectorFactory.get_connector_class(KVTransferConfig(**json.loads(sys.argv[1])))
assert not inspect.isabstract(connector)
"""
    config = re.search(r"--kv-transfer-config '([^']+)'", page)[1]
    arguments = "-c", WITH_A_GPU + script + SHOW, config
    output = run_inside([TODAY, "vllm==0.36.0"], *arguments, LMCACHE_DEVICE_BACKEND="kvferry")
    assert "from kvferry." in output


def test_a_gpu_too_old_for_the_kernels_keeps_lmcaches_operators():
    variables = {"LMCACHE_DEVICE_BACKEND": "kvferry", "KVF_FAKE_ARCHITECTURE": "75"}
    output = run_inside([TODAY], "-c", SHOW, **variables)
    assert "from lmcache." in output
    assert "the GPU is sm_75" in output


def test_another_version_stops_the_import_and_names_both():
    pose = "import importlib.metadata as m; real = m.version\n"
    pose += "m.version = lambda name: '0.6.0' if name == 'lmcache' else real(name)\n"
    with pytest.raises(AssertionError, match=r"0\.5\.2 to 0\.5\.7, but lmcache 0\.6\.0"):
        run_inside([TODAY], "-c", pose + SHOW, LMCACHE_DEVICE_BACKEND="kvferry")
