"""TensorRT-LLM's copies, on pages at random places. The disk is a file in the page cache."""

import functools
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

import kvferry
from frame import DEVICE, Call, Case, import_peer, noise
from kvferry import compat
from kvferry.compat import trtllm
from vllm_cases import Request, batch_baseline

PEER = "tensorrt_llm.bindings.internal.batch_manager.kv_cache_manager_v2_utils"
# K or V of 32 tokens of Llama-3.1-8B: of one layer, and of all 32.
PAGE_BYTES = (64 << 10, 2 << 20)


def stream() -> int:
    return int(torch.cuda.current_stream().cuda_stream) if DEVICE == "cuda" else 0


def addresses(pages: Any, ids: list[int]) -> list[int]:
    return [pages.data_ptr() + page * pages.stride(0) for page in ids]


def through(module: Any, name: str, size: int, dsts: list[int], srcs: list[int], fd: int) -> Call:
    if "disk" in name:
        places = [module.DiskAddress(fd, position) for position in srcs]
        tasks = list(map(module.DiskToHostTask, dsts, places))
    else:
        tasks = list(map(module.MemToMemTask, dsts, srcs))
    return functools.partial(getattr(module, name), tasks, size, stream())


def case(r: Request, name: str, baselines: dict[str, Call], fd: int = -1) -> Case:
    """With `fd`, the source is that file, which holds the bytes of `r.src`."""
    size, dsts = r.block_bytes, addresses(r.dst[0], r.dst_ids)
    srcs = addresses(r.src[0], r.src_ids) if fd < 0 else [page * size for page in r.src_ids]
    module = import_peer(PEER)
    has_peer = hasattr(module, name)
    peers = {"TensorRT-LLM": through(module, name, size, dsts, srcs, fd)} if has_peer else baselines
    source = kvferry.Spans(None, srcs) if fd < 0 else kvferry.Spans("file", srcs, fd)
    spans = kvferry.Spans(None, dsts), source
    native = functools.partial(compat.context().copy_spans, *spans, [size] * len(dsts))
    r.name = f"{len(dsts)} x {size >> 10:,} KiB"
    return r.case(name, through(trtllm, name, size, dsts, srcs, fd), peers, native)


def one_by_one(r: Request, fd: int) -> dict[str, Call]:
    """What the engine's stream callback does, on the calling thread, and then its second hop."""
    on_host = r.dst.is_cpu
    stage = r.dst[0] if on_host else noise(len(r.src_ids), r.block_bytes, device="cpu")
    rows = [stage[page].numpy() for page in (r.dst_ids if on_host else range(len(stage)))]
    reads = [([row], page * r.block_bytes) for row, page in zip(rows, r.src_ids, strict=True)]
    ids = torch.tensor(r.dst_ids, device=DEVICE)

    def call() -> None:
        for buffers, position in reads:
            os.preadv(fd, buffers, position)
        if not on_host:
            r.dst[0].index_copy_(0, ids, stage.to(DEVICE))

    return {"baseline: serial pread": call}


def cases(large_bytes: int) -> Iterator[Case]:
    for size in PAGE_BYTES:
        large = max(1, large_bytes // size)
        host, other, device = (noise(1, 2 * large, size, device=d) for d in ("cpu", "cpu", DEVICE))
        with tempfile.TemporaryFile() as file:
            file.write(host.numpy())
            file.flush()
            fd = file.fileno()
            for count in (1, large) if size == PAGE_BYTES[0] else (large,):
                r = Request("", host, other, count, True)
                yield case(r, "copy_disk_to_host", one_by_one(r, fd), fd)
                if DEVICE == "cuda":
                    r = Request("", host, device, count, True)
                    yield case(r, "copy_disk_to_device", one_by_one(r, fd), fd)
                    yield case(r, "copy_host_to_device", batch_baseline(r))
                    r = Request("", other, device, count, False)
                    yield case(r, "copy_device_to_host", batch_baseline(r))
