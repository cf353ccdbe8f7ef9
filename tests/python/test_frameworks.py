"""PyTorch and CuPy on a real GPU."""

import pytest
import torch

import kvferry
from support import OnlyDlpack

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU"),
]

SPIN_CYCLES = 50_000_000


def random_bytes(*shape, device="cuda"):
    return torch.randint(0, 256, shape, dtype=torch.uint8, device=device)


def on_device(ids):
    return torch.tensor(ids, device="cuda")


@pytest.mark.parametrize(
    "form",
    [
        list,
        on_device,
        lambda ids: on_device(ids).int(),
        lambda ids: on_device(ids).repeat_interleave(2)[::2],
        lambda ids: OnlyDlpack(on_device(ids)),
        lambda ids: torch.tensor(ids).pin_memory(),
    ],
)
def test_head_slices_to_a_pinned_tensor_and_back(gpu, form):
    layers = random_bytes(2, 8, 16, 4, 256)
    host = torch.zeros(2, 3, 16, 2, 256, dtype=torch.uint8, pin_memory=True)
    expected = layers.clone()
    expected[:, [0, 2, 4], :, 1:3] = layers[:, [7, 1, 5], :, 1:3]
    cache = gpu.pool(list(layers.view(torch.bfloat16)[:, :, :, 1:3]))
    pinned = gpu.pool(list(host.view(torch.float8_e4m3fn)))
    gpu.copy(pinned, form([2, 0, 1]), cache, form([7, 1, 5]))
    gpu.copy(cache, form([0, 2, 4]), pinned, form([2, 0, 1]))
    assert torch.equal(layers, expected)
    assert gpu.counters()["fallback_pageable"] == 0


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("make_stream", [torch.cuda.Stream, torch.cuda.default_stream])
def test_device_to_host_to_file_follows_the_stream(gpu, tmp_path, make_stream, given):
    tensor, stream = random_bytes(8, 4096), make_stream()
    cache = gpu.pool(tensor)
    host = gpu.host_pool(like=cache, items=8)
    disk = gpu.file_pool(tmp_path / "kv.bin", like=cache, items=8)
    wide = torch.zeros(16, dtype=torch.int64, device="cuda")
    ordered = torch.arange(16, device="cuda") // 2
    options = {"stream": stream} if given else {}
    for byte in (0x11, 0x22):  # the first round loads kernels, which waits for the device
        wide.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(SPIN_CYCLES)
            tensor.fill_(byte)
            wide.copy_(ordered)
        with torch.cuda.stream(None if given else stream):
            gpu.copy(host, range(8), cache, wide[::2], **options)
            gpu.copy(disk, range(8), host, range(8), **options)
        stream.synchronize()
        assert (tmp_path / "kv.bin").read_bytes() == bytes([byte]) * tensor.numel()


def test_a_view_of_a_device_pool(gpu):
    src, pool = random_bytes(4, 64), gpu.device_pool([32, 64], 4)
    gpu.copy(pool, range(4), gpu.pool(src), range(4), dst_planes=1)
    view = torch.from_dlpack(pool.view(1))
    gpu.close()
    assert torch.equal(view, src)


def test_a_capture_survives_a_refused_copy(gpu):
    tensor = torch.zeros(2, 64, device="cuda").add_(1)
    pool, graph = gpu.pool(tensor), torch.cuda.CUDAGraph()
    gpu.copy(pool, [0], pool, [1])
    with torch.cuda.graph(graph):
        tensor.add_(1)
        with pytest.raises(kvferry.CaptureError):
            gpu.copy(pool, [0], pool, [1])
    graph.replay()
    assert (tensor == 2).all()


def test_the_streams_of_torch_accelerator(gpu):
    src, stream = torch.zeros(8, 256, dtype=torch.uint8, device="cuda"), torch.Stream()
    cache, fresh = gpu.pool(src), random_bytes(8, 256)
    host = gpu.host_pool(like=cache, items=2)
    torch.cuda.synchronize()
    with stream:
        torch.cuda._sleep(SPIN_CYCLES)
        src.copy_(fresh)
    gpu.copy(host, range(2), cache, [6, 1], stream=stream).wait()
    assert torch.equal(torch.from_dlpack(host.view()), fresh[[6, 1]].cpu())


def test_cupy_arrays_and_its_current_stream(gpu):
    cupy = pytest.importorskip("cupy")
    src, stream = torch.zeros(8, 256, dtype=torch.uint8, device="cuda"), torch.cuda.Stream()
    cache, ids = gpu.pool(cupy.from_dlpack(src)), cupy.from_dlpack(on_device([6, 1]))
    host = gpu.host_pool(like=cache, items=2)
    for _ in range(2):
        fresh = random_bytes(8, 256)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(SPIN_CYCLES)
            src.copy_(fresh)
        with cupy.cuda.ExternalStream(stream.cuda_stream):
            gpu.copy(host, range(2), cache, ids).wait()
        assert torch.equal(torch.from_dlpack(host.view()), fresh[[6, 1]].cpu())
