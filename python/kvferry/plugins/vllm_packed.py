"""A spec for vLLM's OffloadingConnector whose CPU tier is a packed pool, one for each rank."""

import dataclasses
from typing import Any

from kvferry._arguments import packing
from kvferry.plugins._vllm.cpu_tier import PoolSpec

__all__ = ["KvferryPackedSpec"]


class KvferryPackedSpec(PoolSpec):
    extra_config_keys = PoolSpec.extra_config_keys | {"packed"}

    def __init__(self, config: Any) -> None:
        super().__init__(dataclasses.replace(config, replicated_layout=False))
        self.packed = packing("packed", self.extra_config.get("packed") or "bf16")
