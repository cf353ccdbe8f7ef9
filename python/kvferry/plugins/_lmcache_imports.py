"""Changes to LMCache's modules that have to wait until those are imported."""

import functools
import importlib
import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

# Where vLLM looks for LMCache's adapter, and where LMCache has had it since 0.5.7.
_ADAPTER = "lmcache.integration.vllm.vllm_v1_adapter"
_MOVED_ADAPTER = "lmcache.inprocess.integration.vllm.vllm_v1_adapter"


class AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, actions: Mapping[str, Callable[[], object]]) -> None:
        self._actions = actions

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._actions:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: types.ModuleType) -> None:
            execute(module)
            self._actions[name]()

        spec.loader.exec_module = execute_and_act
        return spec  # type: ignore[no-any-return]


class _MovedAdapter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name == _ADAPTER else None

    def exec_module(self, module: types.ModuleType) -> None:
        sys.modules[_ADAPTER] = importlib.import_module(_MOVED_ADAPTER)


def _list_no_request_as_resumed() -> None:
    """The adapter raises unless vLLM lists them, but 0.36 sends a resumed request as a new one."""
    requests = importlib.import_module("vllm.v1.core.sched.output").CachedRequestData
    if not {"resumed_req_ids", "resumed_from_preemption"} & requests.__dataclass_fields__.keys():
        requests.resumed_req_ids = frozenset()


@functools.cache
def fit_adapter_to_vllm() -> None:
    """No release of LMCache runs in vLLM 0.36 by itself."""
    actions = dict.fromkeys((_ADAPTER, _MOVED_ADAPTER), _list_no_request_as_resumed)
    sys.meta_path.insert(0, AfterImport(actions))
    sys.meta_path.append(_MovedAdapter())  # last, so only where the old module is gone
