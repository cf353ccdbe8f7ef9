"""vLLM's factory loads the spec, and its worker then stores and loads."""

import contextlib

import pytest
import torch
from vllm.platforms import current_platform
from vllm.v1.kv_offload import base, config
from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec
from vllm.v1.kv_offload.factory import OffloadingSpecFactory
from vllm.v1.kv_offload.pointer_utils import resolve_device_pointers

import torch_on_fake
from tensor_rig import assert_equal, noise, on_device

LAYERS, BLOCKS, PADDED, PAGE, PER_CHUNK = 2, 8, 4096, 4000, 2
SELECTION = {
    "spec_name": "KvferryOffloadingSpec",
    "spec_module_path": "kvferry.plugins.vllm_offloading",
}


torch_on_fake.enter()


def make_spec(monkeypatch, selection):
    stand_ins = {"Stream": torch_on_fake.Stream, "current_stream": torch_on_fake.Stream}
    stand_ins |= {"stream": contextlib.nullcontext, "is_cuda_alike": lambda: True}
    stand_ins["is_rocm"] = lambda: True  # the host tier is then tensors, and needs no process group
    settings = config.OffloadingConfig(
        groups=(config.OffloadingGroupConfig(16, ("a", "b"), 0),),
        worker_kv_bytes_per_block=LAYERS * PADDED,
        enable_kv_cache_events=False,
        extra_config={"cpu_bytes_to_use": 1 << 20, **selection},
        engine_id="test",
        model=config.OffloadingModelConfig("model", "int8"),
        cache=config.OffloadingCacheConfig(16, PER_CHUNK),
        parallel=config.OffloadingParallelConfig(0, 1, 1, 1, 1, 1, 1, 0, 1, None, True),
    )
    made = OffloadingSpecFactory.create_spec(settings)
    for name, value in stand_ins.items():
        monkeypatch.setattr(current_platform, name, value, raising=False)
    return made


@pytest.mark.parametrize("job", ["store", "load", "expedited load"])
def test_the_worker_moves_blocks(monkeypatch, job):
    expected_device = noise(LAYERS, BLOCKS, PADDED, dtype=torch.int8)
    device = on_device(expected_device)
    caches = base.CanonicalKVCaches(
        [base.CanonicalKVCacheTensor(layer, PADDED) for layer in device],
        [[base.CanonicalKVCacheRef(layer, PAGE) for layer in range(LAYERS)]],
    )
    worker = make_spec(monkeypatch, SELECTION).get_worker(caches)
    host = list(worker._store_handler.cpu_tensors)
    expected_host = torch.stack([t.copy_(noise(*t.shape, dtype=torch.int8)) for t in host])
    host_blocks = expected_host.view(LAYERS, -1, PADDED)

    blocks, chunks, places = [6, 1, 3], CPULoadStoreSpec([5, 2]), [11, 4, 5]
    pointers = resolve_device_pointers(base.GPULoadStoreSpec(blocks, [3], [1]), caches)
    if job == "store":
        assert worker.submit_store(9, pointers, chunks)
        host_blocks[:, places, :PAGE] = expected_device[:, blocks, :PAGE]
    else:
        assert worker.submit_load(9, chunks, pointers, expedited=job != "load")
        expected_device[:, blocks, :PAGE] = host_blocks[:, places, :PAGE]
    worker.wait({9})
    (result,) = worker.get_finished()
    assert (result.job_id, result.success, result.transfer_size) == (9, True, LAYERS * 3 * PAGE)
    assert_equal(device, expected_device)
    assert_equal(torch.stack(host), expected_host)
    worker.shutdown()
