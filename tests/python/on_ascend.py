"""Run by test_fake_ascend.py against the fake CANN runtime, with a stand-in for torch_npu."""

import ctypes
import sys
import types

import pytest
import torch

import kvferry
from kvferry import compat
from kvferry.compat import vllm_ascend

ACL = ctypes.CDLL("libacl_rt.so")
ACL.kvf_fake_reach.restype = ctypes.c_void_p


class OnNpu(torch.Tensor):
    """Computes on the fake's bytes, and shows the device address, which the CPU cannot touch."""

    is_cpu, device, shift = False, types.SimpleNamespace(type="npu"), 0

    def data_ptr(self):
        return self.untyped_storage().data_ptr() + self.storage_offset() + self.shift

    def get_device(self):
        return 0


@pytest.fixture
def cache():
    """Eight blocks of 256 bytes on the device, and a plain view of the same bytes."""
    with compat.context().device_pool([256], 8) as pool:
        address = pool.planes[0].base
        start = ACL.kvf_fake_reach(0, ctypes.c_uint64(address), ctypes.c_uint64(2048))
        plain = torch.frombuffer((ctypes.c_char * 2048).from_address(start), dtype=torch.uint8)
        OnNpu.shift = address - start
        yield plain.view(8, 256).as_subclass(OnNpu), plain.view(8, 256).random_()


@pytest.fixture
def held_stream(cache, monkeypatch):
    """Makes a stream current that stands still until the returned call."""
    stream, word = ctypes.c_void_p(), ctypes.c_uint32(0)
    assert ACL.aclrtCreateStream(ctypes.byref(stream)) == 0
    assert ACL.kvf_fake_hold_stream(stream, ctypes.byref(word), 1) == 0
    npu = types.SimpleNamespace(
        is_initialized=lambda: True,
        current_stream=lambda device=None: types.SimpleNamespace(npu_stream=stream.value),
    )
    monkeypatch.setitem(sys.modules, "torch_npu.npu", npu)
    monkeypatch.setattr(torch, "npu", npu, raising=False)

    def release():
        word.value = 1
        assert ACL.aclrtSynchronizeStream(stream) == 0

    yield release
    release()


def test_the_context_finds_it():
    info = compat.context().info()
    assert (info.accelerator, info.device_count) == ("ascend", 2)
    with (
        kvferry.Context(accelerator="ascend") as ctx,
        pytest.raises(kvferry.InvalidError, match="CUDA"),
    ):
        ctx.device_pool([8], 1).view()


def test_tensors_reach_a_file_in_the_order_of_the_current_stream(cache, held_stream, tmp_path):
    ctx, (tensor, plain) = compat.context(), cache
    pool = ctx.pool(tensor)
    ticket = ctx.copy(ctx.file_pool(tmp_path / "kv", pool, 2), [1, 0], pool, [6, 3])
    with pytest.raises(kvferry.WaitTimeoutError):
        ticket.wait(0.05)
    plain.random_()
    held_stream()
    ticket.wait(5)
    assert (tmp_path / "kv").read_bytes() == plain[[3, 6]].numpy().tobytes()


@pytest.mark.parametrize("direction", [vllm_ascend.DIRECTION_H2D, vllm_ascend.DIRECTION_D2H])
def test_the_drop_in_for_vllm_ascend(cache, held_stream, direction):
    tensor, plain = cache
    host = torch.from_dlpack(compat.context().host_pool([256], 8).view()).random_()
    step = 1 if direction == vllm_ascend.DIRECTION_H2D else -1
    (src, dst), (source, target) = (host, tensor)[::step], (host, plain)[::step]
    expected = target.clone()
    params = vllm_ascend.build_params({"k": src}, {"k": dst}, direction)
    vllm_ascend.copy_blocks([5, 0, 7, 2, 4], [1, 6, 3, 0, 5], params)
    assert torch.equal(target, expected)
    held_stream()
    expected[[1, 6, 3, 0, 5]] = source[[5, 0, 7, 2, 4]]
    assert torch.equal(target, expected)
