"""A spec for vLLM's OffloadingConnector whose CPU tier is a packed pool, one for each rank."""

import contextlib
from collections import deque
from typing import Any, NamedTuple

from kvferry._arguments import choice
from kvferry._context import Context
from kvferry._errors import Error, logger
from kvferry._native import Ticket
from kvferry._types import PACKINGS, Packing, Plane
from kvferry.compat._engines import require_vllm

require_vllm()

import numpy as np  # noqa: E402
import torch  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult  # noqa: E402
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec  # noqa: E402
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups  # noqa: E402

__all__ = ["KvferryPackedSpec"]


class _Job(NamedTuple):
    id: int
    tickets: list[Ticket]
    accepted: bool
    start: Any
    end: Any


def _runs(numbers: set[int]) -> list[range]:
    starts = sorted(n for n in numbers if n - 1 not in numbers)
    ends = sorted(n + 1 for n in numbers if n + 1 not in numbers)
    return list(map(range, starts, ends))


class _Worker(OffloadingWorker):  # type: ignore[misc]
    def __init__(self, caches: Any, chunk_blocks: int, chunks: int, packed: Packing) -> None:
        tensors = [cache.tensor for cache in caches.tensors]
        # A packed page has one size, so layers that share a tensor all move the largest of theirs.
        sizes = [1] * len(tensors)
        for ref in (ref for refs in caches.group_data_refs for ref in refs):
            sizes[ref.tensor_idx] = max(sizes[ref.tensor_idx], ref.page_size_bytes)
        self._planes = [
            Plane(base=tensor.data_ptr(), item_stride=tensor.stride(0), segment_bytes=size)
            for tensor, size in zip(tensors, sizes, strict=True)
        ]
        self._groups = [[ref.tensor_idx for ref in refs] for refs in caches.group_data_refs]
        self._chunk_blocks = chunk_blocks
        self._context = Context()
        blocks = min(map(len, tensors))
        self._cache = self._context.raw_pool(
            self._planes, place="device", items=blocks, keep=tensors
        )
        self._host = self._context.host_pool(
            self._cache,
            max(chunks * chunk_blocks, 1),
            device=self._cache.info().device,
            packed=packed,
        )
        kinds = ("store", "load", "expedited")
        self._streams = {kind: current_platform.Stream() for kind in kinds}
        self._jobs: dict[str, deque[_Job]] = {kind: deque() for kind in kinds}

    def _enqueue(self, kind: str, pointers: Any, chunks: Any, tickets: list[Ticket]) -> None:
        for group in iter_pointer_groups(pointers, self._chunk_blocks):
            own, chunks = chunks[: group.n_chunks].astype(np.int64), chunks[group.n_chunks :]
            slots = (own[:, None] * self._chunk_blocks + np.arange(self._chunk_blocks)).ravel()
            tensors = self._groups[group.group_idx]
            if not tensors:
                continue
            first = self._planes[tensors[0]]
            addresses = pointers.ptrs[group.dev_ptr_offset :][: group.group_size].astype(np.int64)
            host = (self._host, slots[group.skip :][: group.group_size])
            cache = (self._cache, (addresses - first.base) // first.item_stride)
            dst, src = (host, cache) if kind == "store" else (cache, host)
            for planes in _runs(set(tensors)):
                tickets.append(
                    self._context.copy(*dst, *src, planes=planes, stream=self._streams[kind])
                )

    def _submit(self, job_id: int, kind: str, pointers: Any, spec: Any) -> bool:
        stream = self._streams[kind]
        stream.wait_stream(current_platform.current_stream())
        job = _Job(job_id, [], True, *(torch.Event(enable_timing=True) for _ in range(2)))
        job.start.record(stream)
        try:
            self._enqueue(kind, pointers, spec.block_ids, job.tickets)
        except Error as error:
            logger.error("vLLM's %s job %d was refused: %s", kind, job_id, error)
            job = job._replace(accepted=False)
        job.end.record(stream)
        self._jobs[kind].append(job)
        return True

    def submit_store(self, job_id: int, device_ptrs: Any, dst_spec: Any) -> bool:
        return self._submit(job_id, "store", device_ptrs, dst_spec)

    def submit_load(
        self, job_id: int, src_spec: Any, device_ptrs: Any, expedited: bool = False
    ) -> bool:
        return self._submit(job_id, "expedited" if expedited else "load", device_ptrs, src_spec)

    @staticmethod
    def _finish(job: _Job) -> Any:
        succeeded = 0
        for ticket in job.tickets:
            with contextlib.suppress(Error):  # the library has logged it
                ticket.wait()
                succeeded += 1
        if not job.accepted or succeeded < len(job.tickets):
            return TransferResult(job.id, False)
        job.end.synchronize()
        seconds = job.start.elapsed_time(job.end) / 1e3
        return TransferResult(job.id, True, sum(ticket.bytes for ticket in job.tickets), seconds)

    def get_finished(self) -> list[Any]:
        results = []
        for jobs in self._jobs.values():
            while jobs and all(ticket.done for ticket in jobs[0].tickets):
                results.append(self._finish(jobs.popleft()))
        return results

    def wait(self, job_ids: set[int]) -> None:
        for job in (job for jobs in self._jobs.values() for job in jobs if job.id in job_ids):
            self._finish(job)

    def shutdown(self) -> None:
        self._context.close()


class KvferryPackedSpec(CPUOffloadingSpec):  # type: ignore[misc]
    def _uses_shared_region(self) -> bool:
        return False

    def create_worker(self, kv_caches: Any) -> Any:
        packed = PACKINGS[choice("packed", self.extra_config.get("packed", "bf16"), PACKINGS)]
        return _Worker(kv_caches, self.blocks_per_chunk, self.num_chunks, packed)
