"""vLLM's loader rebinds the calls, and its simple CPU offload then makes them."""

import pytest
import torch
from vllm import _custom_ops
from vllm.plugins import load_general_plugins
from vllm.utils import host_memory
from vllm.v1.kv_offload.cpu.platforms import cuda
from vllm.v1.simple_kv_offload import copy_backend, cuda_mem_ops

import torch_on_fake
from copy_backends import check_backend
from kvferry.compat import vllm as ours
from signatures import assert_takes_the_same

MODULES = {
    _custom_ops: ["swap_blocks", "swap_blocks_batch"],
    host_memory: ["pin_tensor", "unpin_tensor"],
    cuda_mem_ops: ["build_params", "copy_blocks"],
}
THEIRS = {(m, name): getattr(m, name) for m, names in MODULES.items() for name in names}
TRITON_COPY = cuda.swap_blocks_batch
load_general_plugins()
torch_on_fake.enter()


def test_every_call_is_replaced_by_one_with_its_signature():
    for (module, name), theirs in THEIRS.items():
        assert getattr(module, name) is getattr(ours, name)
        assert_takes_the_same(getattr(ours, name), theirs)
    assert cuda.swap_blocks_batch.__module__ == ours.__name__
    assert_takes_the_same(cuda.swap_blocks_batch, TRITON_COPY)


@pytest.mark.parametrize("is_store", [True, False])
def test_the_copy_back_end(is_store, monkeypatch):
    def place_host(values):
        tensor = torch.clone(values)
        host_memory.pin_tensor(tensor)
        return tensor

    monkeypatch.setattr(copy_backend.current_platform, "set_device", lambda device: None)
    check_backend(copy_backend.DmaCopyBackend(), is_store, place_host)
