"""vLLM's two CPU offloads, and vllm-ascend's calls on the same device: scattered blocks."""

import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import torch

import kvferry
from frame import DEVICE, Call, Case, import_peer, noise
from kvferry import compat
from kvferry.compat import vllm, vllm_ascend

# The layers, and the bytes of K and V of 16 tokens of one layer.
MODELS = {"Llama-3.1-8B": (32, 64 << 10), "Llama-3.1-70B TP8": (80, 8 << 10)}
TRITON_BELOW_BYTES, TRITON_FROM_ENTRIES = 28 << 10, 16


class Request:
    def __init__(self, model: str, host: Any, device: Any, blocks: int, loads: bool) -> None:
        """`host` and `device` are [layers, blocks, bytes]."""
        self.loads, self.block_bytes = loads, host.shape[2]
        self.src, self.dst = (host, device) if loads else (device, host)
        self.src_ids, self.dst_ids = (torch.randperm(host.shape[1])[:blocks].tolist() for _ in "sd")
        self.bytes = len(host) * blocks * self.block_bytes
        layers = f"{len(host)} layer{'s' if len(host) > 1 else ''}"
        self.name = f"{model}, {'load' if loads else 'store'}, {blocks} x {layers}"

    def clear(self) -> None:
        self.dst[:, self.dst_ids] = 0

    def is_right(self) -> bool:
        sent, received = self.src[:, self.src_ids], self.dst[:, self.dst_ids]
        return bool(torch.equal(sent.to(DEVICE), received.to(DEVICE)))

    def case(self, call: str, ours: Call, peers: dict[str, Call], native: Call) -> Case:
        return Case(call, self.name, self.bytes, ours, peers, self.clear, self.is_right, native)


def copy_blocks(r: Request) -> Iterator[Case]:
    src, dst = ({str(i): layer for i, layer in enumerate(side)} for side in (r.src, r.dst))
    stream = torch.cuda.current_stream() if DEVICE == "cuda" else None

    def through(module: Any, *setting: object) -> Call:
        # Built on first use, so that a peer which fails here fails alone.
        params = functools.cache(lambda: module.build_params(src, dst, *setting))
        return lambda: module.copy_blocks(r.src_ids, r.dst_ids, params())

    order = 3 if r.loads else 1
    peer = import_peer("vllm.v1.simple_kv_offload.cuda_mem_ops")
    peers = {"vLLM": through(peer, stream, order)} if peer else batch_baseline(r)
    ctx = compat.context()
    to, of = ctx.pool(dst.values()), ctx.pool(src.values())
    native = functools.partial(ctx.copy, to, r.dst_ids, of, r.src_ids)
    yield r.case("copy_blocks", through(vllm, stream, order), peers, native)
    if r.loads:
        ours = through(vllm_ascend, vllm_ascend.DIRECTION_H2D)
        yield r.case("vllm_ascend.copy_blocks", ours, batch_baseline(r), native)


def entries(r: Request) -> list[Any]:
    """Source addresses, destination addresses and sizes, a layer at a time as vLLM lists them."""
    lists = [
        torch.cat([layer.data_ptr() + torch.tensor(ids) * layer.stride(0) for layer in side])
        for side, ids in ((r.src, r.src_ids), (r.dst, r.dst_ids))
    ]
    lists.append(torch.full_like(lists[0], r.block_bytes))
    return [values.pin_memory() if DEVICE == "cuda" else values for values in lists]


def batch_baseline(r: Request) -> dict[str, Call]:
    """The one driver call that vLLM's operator makes, with its arguments ready."""
    if DEVICE != "cuda":
        return {}
    address = ctypes.c_void_p()
    ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2(
        b"cuMemcpyBatchAsync", ctypes.byref(address), 12080, ctypes.c_uint64(0), None
    )
    if not address.value:
        return {}
    batch = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 9)(address.value)
    src, dst, sizes = entries(r)
    attributes = (ctypes.c_uint * 6)(3 if r.loads else 1)
    first, failed = ((ctypes.c_size_t * 1)() for _ in range(2))
    stream = torch.cuda.current_stream().cuda_stream

    def call() -> None:
        lists = (dst.data_ptr(), src.data_ptr(), sizes.data_ptr(), sizes.numel())
        if error := batch(*lists, attributes, first, 1, failed, stream):
            raise RuntimeError(f"cuMemcpyBatchAsync returned {error}")

    return {"baseline: cuMemcpyBatchAsync": call}


def swap_blocks_batch(r: Request) -> Case:
    lists = src, dst, sizes = entries(r)
    peers = batch_baseline(r)
    operators = import_peer("vllm._custom_ops")
    if operators and hasattr(torch.ops._C_cache_ops, "swap_blocks_batch"):
        peers = {"vLLM": functools.partial(operators.swap_blocks_batch, *lists, r.loads)}
    triton = import_peer("vllm.v1.kv_offload.cpu.platforms.cuda")
    if triton and r.loads and len(sizes) >= TRITON_FROM_ENTRIES:
        chunk = min(r.block_bytes, 8192)
        label = "vLLM's Triton" + ("" if r.block_bytes < TRITON_BELOW_BYTES else ", forced")
        peers[label] = functools.partial(triton.swap_blocks_batch, *lists, bytes_per_chunk=chunk)
    spans = (kvferry.Spans(None, dst), kvferry.Spans(None, src))
    native = functools.partial(compat.context().copy_spans, *spans, sizes)
    ours = functools.partial(vllm.swap_blocks_batch, src, dst, sizes, r.loads)
    return r.case("swap_blocks_batch", ours, peers, native)


def cases(large_bytes: int) -> Iterator[Case]:
    for model, (layers, block_bytes) in MODELS.items():
        large = max(1, large_bytes // (layers * block_bytes))
        host, device = (noise(layers, 2 * large, block_bytes, device=d) for d in ("cpu", DEVICE))
        for count, blocks in ((1, 1), (layers, 1), (layers, large)):
            for loads in (True, False):
                request = Request(model, host[:count], device[:count], blocks, loads)
                yield from copy_blocks(request)
                yield swap_blocks_batch(request)
