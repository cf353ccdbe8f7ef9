"""Runs vLLM's transfer jobs as kvferry tickets, on streams beside the model's."""

import abc
import contextlib
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult

from kvferry._context import Context
from kvferry._errors import Error, logger
from kvferry._native import Ticket
from kvferry._pool import Pool

Kind: TypeAlias = Literal["store", "load", "expedited load"]
_KINDS: tuple[Kind, ...] = ("store", "load", "expedited load")
_HIGH_PRIORITY = -1


def wrap_cache(context: Context, caches: Any) -> Pool:
    """A plane for each of vLLM's tensors, without the padding of its pages."""
    # A plane has one item size, so layers that share a tensor all move the largest of their pages.
    sizes = [1] * len(caches.tensors)
    for ref in (ref for refs in caches.group_data_refs for ref in refs):
        sizes[ref.tensor_idx] = max(sizes[ref.tensor_idx], ref.page_size_bytes)
    blocks = min(len(cache.tensor) for cache in caches.tensors)
    pages = zip(caches.tensors, sizes, strict=True)
    return context.pool([cache.tensor[:blocks, :size] for cache, size in pages])


def block_ids(cache: Pool, plane: int, addresses: Any) -> Any:
    """vLLM gives a worker the addresses of pages, and a pool wants their numbers."""
    layout = cache.planes[plane]
    return (addresses.astype(np.int64) - layout.base) // layout.item_stride


def _timing_event() -> Any:
    return torch.Event(enable_timing=True)


@dataclass(slots=True)
class _Job:
    start: Any = field(default_factory=_timing_event)
    end: Any = field(default_factory=_timing_event)
    tickets: list[Ticket] = field(default_factory=list)
    refused: bool = False
    # Set once the job has outlived its end event: a get from a lower tier joins its stream late.
    late_since: float | None = None

    def is_over(self) -> bool:
        if not self.end.query():
            return False
        if all(ticket.done for ticket in self.tickets):
            return True
        self.late_since = self.late_since or time.monotonic()
        return False

    def seconds(self) -> float:
        late = time.monotonic() - self.late_since if self.late_since else 0
        return float(self.start.elapsed_time(self.end)) / 1e3 + late


class Worker(OffloadingWorker):  # type: ignore[misc]
    """It owns the context. A subclass says which copies a job is."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.jobs: dict[int, _Job] = {}
        self._streams = {kind: torch.cuda.Stream(priority=_HIGH_PRIORITY) for kind in _KINDS}
        self._before_forward: Any = None

    @abc.abstractmethod
    def enqueue(self, kind: Kind, pointers: Any, spec: Any, stream: Any) -> Iterator[Ticket]: ...

    def mark_forward(self, has_loads: bool) -> None:
        """This step's forward pass never uses the blocks of its loads, so they can run together."""
        self._before_forward = torch.cuda.current_stream().record_event() if has_loads else None

    def _submit(self, job_id: int, kind: Kind, pointers: Any, spec: Any) -> bool:
        stream = self._streams[kind]
        if kind == "load" and self._before_forward is not None:
            stream.wait_event(self._before_forward)
        else:
            stream.wait_stream(torch.cuda.current_stream())
        job = self.jobs[job_id] = _Job()
        job.start.record(stream)
        try:
            for ticket in self.enqueue(kind, pointers, spec, stream):
                job.tickets.append(ticket)
        except Error as error:
            logger.error("vLLM's %s job %d was refused: %s", kind, job_id, error)
            job.refused = True
        job.end.record(stream)
        # Even a refused job may have begun to write, so it too ends through get_finished.
        return True

    def submit_store(self, job_id: int, device_ptrs: Any, dst_spec: Any) -> bool:
        return self._submit(job_id, "store", device_ptrs, dst_spec)

    def submit_load(
        self, job_id: int, src_spec: Any, device_ptrs: Any, expedited: bool = False
    ) -> bool:
        kind: Kind = "expedited load" if expedited else "load"
        return self._submit(job_id, kind, device_ptrs, src_spec)

    def get_finished(self) -> list[Any]:
        over = [job_id for job_id, job in self.jobs.items() if job.is_over()]
        return [self._result(job_id, self.jobs.pop(job_id)) for job_id in over]

    @staticmethod
    def _result(job_id: int, job: _Job) -> Any:
        try:
            for ticket in job.tickets:
                ticket.wait()
        except Error as error:
            logger.warning("vLLM's job %d failed: %s", job_id, error)
            return TransferResult(job_id, False)
        size = sum(ticket.bytes for ticket in job.tickets)
        return TransferResult(job_id, not job.refused, size, job.seconds())

    def _known(self, job_ids: Iterable[int]) -> list[_Job]:
        return [self.jobs[job_id] for job_id in job_ids if job_id in self.jobs]

    def wait(self, job_ids: Iterable[int]) -> None:
        for job in self._known(job_ids):
            job.end.synchronize()
            for ticket in job.tickets:
                with contextlib.suppress(Error):  # get_finished reports it
                    ticket.wait()

    def make_compute_wait(self, job_ids: Iterable[int]) -> None:
        """This leaves out what a load still awaits from a lower tier. vLLM keeps the blocks of a
        load until it is reported, so nothing can use them sooner."""
        for job in self._known(job_ids):
            torch.cuda.current_stream().wait_event(job.end)

    def shutdown(self) -> None:
        self.jobs.clear()
        with contextlib.suppress(Error):  # the library has logged it
            self.context.close()
