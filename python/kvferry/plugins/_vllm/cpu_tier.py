"""vLLM's own CPU tier, with its index and eviction, over one of kvferry's host pools."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups

from kvferry._context import Context
from kvferry._native import Ticket
from kvferry._types import Packing
from kvferry.plugins._vllm.worker import Kind, Worker, block_ids, wrap_cache


def _runs(numbers: set[int]) -> list[range]:
    starts = sorted(n for n in numbers if n - 1 not in numbers)
    ends = sorted(n + 1 for n in numbers if n + 1 not in numbers)
    return list(map(range, starts, ends))


class _PoolWorker(Worker):
    def __init__(self, caches: Any, chunk_blocks: int, chunks: int, packed: Packing | None) -> None:
        super().__init__(Context())
        self._groups = [[ref.tensor_idx for ref in refs] for refs in caches.group_data_refs]
        self._chunk_blocks = chunk_blocks
        self._cache = wrap_cache(self.context, caches)
        slots, device = max(chunks * chunk_blocks, 1), self._cache.info().device
        self._host = self.context.host_pool(self._cache, slots, device=device, packed=packed)

    def enqueue(self, kind: Kind, pointers: Any, spec: Any, stream: Any) -> Iterator[Ticket]:
        chunks = spec.block_ids
        for group in iter_pointer_groups(pointers, self._chunk_blocks):
            own, chunks = chunks[: group.n_chunks].astype(np.int64), chunks[group.n_chunks :]
            slots = (own[:, None] * self._chunk_blocks + np.arange(self._chunk_blocks)).ravel()
            tensors = self._groups[group.group_idx]
            if not tensors:
                continue
            addresses = pointers.ptrs[group.dev_ptr_offset :][: group.group_size]
            host = (self._host, slots[group.skip :][: group.group_size])
            cache = (self._cache, block_ids(self._cache, tensors[0], addresses))
            dst, src = (host, cache) if kind == "store" else (cache, host)
            for planes in _runs(set(tensors)):
                yield self.context.copy(*dst, *src, planes=planes, stream=stream)


class PoolSpec(CPUOffloadingSpec):  # type: ignore[misc]
    """Each rank has a pool of its own, which is pinned at start-up."""

    packed: Packing | None = None

    def create_worker(self, kv_caches: Any) -> Any:
        return _PoolWorker(kv_caches, self.blocks_per_chunk, self.num_chunks, self.packed)
