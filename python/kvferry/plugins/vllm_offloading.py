"""A spec for vLLM's OffloadingConnector: its CPU tier, with kvferry's copies."""

from typing import Any

from kvferry.plugins._vllm.cpu_tier import PoolSpec

__all__ = ["KvferryOffloadingSpec"]


class KvferryOffloadingSpec(PoolSpec):
    def create_worker(self, kv_caches: Any) -> Any:
        if self.replicated_layout or self.async_init:
            # Only vLLM's own memory is shared by ranks, or set up in the background.
            return super(PoolSpec, self).create_worker(kv_caches)
        return super().create_worker(kv_caches)
