"""Chooses the hits that are loaded layer by layer, in the step that computes their new tokens.

Such a load holds up the step's other requests, so it must be alone or hidden by the computing.
"""

from typing import Any, NamedTuple

from kvferry.plugins._prefill import PrefillTime

_BYTES_PER_SECOND = 25e9  # of PCIe 4, the slowest link that such a server has


class HostHit(NamedTuple):
    request: Any
    end: int  # the position after its last token
    stored_bytes: float  # on one rank
    is_alone: bool


def is_possible(config: Any, cache_config: Any) -> bool:
    """vLLM recovers from such a load's failure only in a consumer with one cache group. The other
    stages of a pipeline would not learn of it, and a draft model reads its layers too late."""
    parallel = config.parallel_config
    return (
        len(cache_config.kv_cache_groups) == 1
        and config.kv_transfer_config.is_kv_consumer
        and parallel.pipeline_parallel_size == 1
        and not parallel.use_ubatching
        and config.speculative_config is None
    )


class LayerPolicy:
    """One load at a time is unconfirmed, so that its failure says which stores to drop."""

    def __init__(self, config: Any, scheduler: Any, prefill: PrefillTime) -> None:
        self._scheduler, self._prefill = scheduler, prefill
        self._step_tokens = config.scheduler_config.max_num_batched_tokens
        # The ranks of an expert-parallel model step together.
        self._has_neighbours = config.parallel_config.data_parallel_size > 1
        self._asynchronous = scheduler.config
        self._synchronous = scheduler.config._replace(sync_load_budget_bytes=1 << 62)
        self._chosen: Any = None
        self._is_admitted = False
        self._unconfirmed: set[int] = set()

    @property
    def is_loading(self) -> bool:
        return self._is_admitted or bool(self._unconfirmed)

    def consider(self, hit: HostHit) -> None:
        """vLLM has one budget for all hits, which it reads just after it has committed this one."""
        request = hit.request
        if self.is_loading or request.has_failed_kv_load:
            return
        last = min(request.num_tokens, hit.end + self._step_tokens)
        is_hidden = self._prefill.is_known and (
            self._prefill.seconds(hit.end, last) >= hit.stored_bytes / _BYTES_PER_SECOND
        )
        if is_hidden or (hit.is_alone and not self._has_neighbours):
            self._scheduler.config, self._chosen = self._synchronous, request

    def end_lookup(self) -> None:
        self._scheduler.config = self._asynchronous

    def note_admission(self, request: Any) -> None:
        self._is_admitted |= request is self._chosen

    def end_step(self, load_jobs: dict[int, Any]) -> None:
        self._unconfirmed |= {job_id for job_id, job in load_jobs.items() if job.sync}
        self._chosen, self._is_admitted = None, False

    def confirm(self, worker_metadata: Any) -> None:
        if worker_metadata is not None:
            self._unconfirmed -= worker_metadata.completed_jobs.keys()
