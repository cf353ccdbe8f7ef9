"""vLLM's factory loads the packed spec, and blocks go through its worker and back."""

import pytest
import torch
from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec
from vllm.v1.kv_offload.pointer_utils import resolve_device_pointers

from inside_vllm_spec import BLOCKS, PADDED, PAGE, make_spec
from tensor_rig import assert_equal, noise, on_device

SELECTION = {"spec_name": "KvferryPackedSpec", "spec_module_path": "kvferry.plugins.vllm_packed"}
GROUPS = [[0, 2], [1, 2]]


@pytest.fixture
def rig(monkeypatch):
    expected = noise(3, BLOCKS, PADDED, dtype=torch.int8)
    device = on_device(expected)
    caches = base.CanonicalKVCaches(
        [base.CanonicalKVCacheTensor(layer, PADDED) for layer in device],
        [[base.CanonicalKVCacheRef(layer, PAGE) for layer in group] for group in GROUPS],
    )
    worker = make_spec(monkeypatch, SELECTION).get_worker(caches)

    def pointers(blocks):
        """Three blocks of the first group, from the middle of a chunk, and one of the second."""
        return resolve_device_pointers(base.GPULoadStoreSpec(blocks, [3, 1], [1, 0]), caches)

    yield worker, pointers, device, expected
    worker.shutdown()


def finish(worker, job):
    worker.wait({job})
    (result,) = worker.get_finished()
    return result.job_id, result.success, result.transfer_size


@pytest.mark.parametrize("expedited", [False, True])
def test_blocks_come_back_in_other_places(rig, expedited):
    worker, pointers, device, expected = rig
    chunks = CPULoadStoreSpec([5, 2, 3])
    assert worker.submit_store(1, pointers([6, 1, 3, 0]), chunks)
    assert finish(worker, 1) == (1, True, 8 * PAGE)
    assert worker.submit_load(2, chunks, pointers([2, 7, 4, 5]), expedited)
    assert finish(worker, 2) == (2, True, 8 * PAGE)
    for group, dst, src in zip(GROUPS, [[2, 7, 4], [5]], [[6, 1, 3], [0]], strict=True):
        for layer in group:
            expected[layer, dst, :PAGE] = expected[layer, src, :PAGE]
    assert_equal(device, expected)


def test_a_load_may_start_elsewhere_in_a_chunk(rig):
    worker, pointers, device, expected = rig
    worker.submit_store(1, pointers([6, 1, 3, 0]), CPULoadStoreSpec([5, 2, 3]))
    finish(worker, 1)
    worker.submit_load(2, CPULoadStoreSpec([2, 5, 3]), pointers([2, 7, 4, 5]))
    finish(worker, 2)
    expected[0, [2, 4], :PAGE] = expected[0, [3, 6], :PAGE]
    expected[0, 7, :PAGE] = 0  # the first half of chunk 5 was never stored
    assert_equal(device[0], expected[0])


def test_a_refused_job_is_reported_as_failed(rig):
    worker, pointers, _, _ = rig
    assert worker.submit_store(1, pointers([6, 1, 3, 0]), CPULoadStoreSpec([5, 2, 1 << 20]))
    assert finish(worker, 1) == (1, False, None)
