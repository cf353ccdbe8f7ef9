"""A spec for vLLM's OffloadingConnector: its CPU tier, with kvferry's copies."""

from typing import Any

from kvferry.compat._engines import require_vllm
from kvferry.compat.vllm import swap_blocks_batch

# Before the import, which fails less clearly in a version that has moved the class.
require_vllm()

from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec  # noqa: E402

__all__ = ["KvferryOffloadingSpec"]


class KvferryOffloadingSpec(CPUOffloadingSpec):  # type: ignore[misc]
    def create_worker(self, kv_caches: Any) -> Any:
        worker = super().create_worker(kv_caches)
        for handler in (
            worker._store_handler,
            worker._load_handler,
            worker._expedited_load_handler,
        ):
            handler._swap_blocks_batch = swap_blocks_batch
        return worker
