import pytest

from checks import HERE, check_inside, run_inside
from released import VLLM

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


@pytest.mark.parametrize("layout", ["LBNHC", "LBHNC"])
def test_the_first_command_of_the_manual_runs_in_current_vllm(layout, tmp_path):
    output = run_inside(
        [TODAY, VLLM],
        HERE / "inside_lmcache_vllm.py",
        tmp_path,
        LMCACHE_DEVICE_BACKEND="kvferry",
        KVF_FAKE_LATENCY_US="2000",
        LMCACHE_CHUNK_SIZE="32",
        LMCACHE_MAX_LOCAL_CPU_SIZE="0.05",
        LMCACHE_TRACK_USAGE="false",
        VLLM_CACHE_ROOT=str(tmp_path),
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_KV_CACHE_LAYOUT=layout,
        VLLM_NO_USAGE_STATS="1",
    )
    assert f"Using {layout} KV cache layout" in output
    assert "the prompts came back whole" in output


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
