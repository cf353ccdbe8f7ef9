"""The connector's settings, from kv_connector_extra_config."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vllm.utils.cpu_resource_utils import get_available_memory

from kvferry._arguments import refuse_unknown, size, switch
from kvferry._errors import InvalidError
from kvferry._store import Store

FOR_VLLM = frozenset({"access_mode", "offload_prompt_only"})
_FOR_STORE = frozenset(
    name
    for name, parameter in inspect.signature(Store.__init__).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
)
_KNOWN = sorted(FOR_VLLM | _FOR_STORE | {"cpu_bytes_to_use"})


class Settings(NamedTuple):
    for_store: dict[str, Any]
    for_vllm: dict[str, Any]


def parse(given: Mapping[str, Any]) -> Settings:
    """The store checks the rest of its settings when it opens."""
    refuse_unknown("KvferryConnector", given, _KNOWN)
    for_store = {name: value for name, value in given.items() if name in _FOR_STORE}
    for_vllm = {name: value for name, value in given.items() if name in FOR_VLLM}
    sizes = [name for name in ("host_bytes", "cpu_bytes_to_use") if name in given]
    if len(sizes) > 1:
        raise InvalidError("host_bytes and cpu_bytes_to_use are one setting, so give only one")
    for name in sizes:
        for_store["host_bytes"] = size(name, given[name])
        if not for_store["host_bytes"]:
            raise InvalidError(f"{name} is 0, but every block passes through host memory")
    if "offload_prompt_only" in given:
        for_vllm["offload_prompt_only"] = switch(
            "offload_prompt_only", given["offload_prompt_only"]
        )
    return Settings(for_store, for_vllm)


def _count_gpus() -> int:
    """Also those that CUDA_VISIBLE_DEVICES hides."""
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def default_host_bytes() -> int:
    """Half of the free memory, split among the GPUs, since each may start an engine right now."""
    return int(get_available_memory()) // (2 * max(_count_gpus(), 2))
