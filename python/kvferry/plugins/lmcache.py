"""The device plug-in that LMCACHE_DEVICE_BACKEND=kvferry selects.

LMCache imports this in the middle of its own import, selected or not.
"""

import functools
import importlib
import importlib.abc
import importlib.machinery
import os
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

from kvferry.compat._engines import rebind, require_version
from kvferry.compat._kernels import kernels_should_load

__all__ = ["KvferryDeviceSpec"]

_NAME = "kvferry"

try:
    _cuda: Any = importlib.import_module("lmcache.v1.platform.devices.cuda")
except ModuleNotFoundError:  # before 0.5.6
    _cuda = importlib.import_module("lmcache.v1.platform.cuda")


class _RebindOnImport(importlib.abc.MetaPathFinder):
    """The modules that hold the slab and the helpers cannot be imported before the operators."""

    def __init__(self, replacements: Mapping[str, Mapping[str, object]]) -> None:
        self._replacements = replacements

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._replacements:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_rebind(module: types.ModuleType) -> None:
            execute(module)
            rebind(name, self._replacements[name])

        spec.loader.exec_module = execute_and_rebind
        return spec  # type: ignore[no-any-return]


@functools.cache
def _operators_class(theirs: Any) -> type:
    from kvferry.compat.lmcache._install import OPERATORS, REPLACEMENTS

    class KvferryDeviceOps(theirs):  # type: ignore[misc]
        def ensure_native(self) -> None:
            super().ensure_native()  # first, because what it binds hides methods
            self.bind_native(types.SimpleNamespace(**OPERATORS))

    sys.meta_path.insert(0, _RebindOnImport(REPLACEMENTS))
    return KvferryDeviceOps


class KvferryDeviceSpec(_cuda.CudaDeviceSpec):  # type: ignore[misc]
    @property
    def backend_name(self) -> str:
        return _NAME

    @property
    def ops_cls(self) -> type:
        theirs: type = super().ops_cls
        return _operators_class(theirs) if kernels_should_load() else theirs

    def is_available(self) -> bool:
        """LMCache does not start with two back ends for cuda, so only when selected."""
        if os.environ.get("LMCACHE_DEVICE_BACKEND", "").strip().lower() != _NAME:
            return False
        from kvferry.compat.lmcache._install import VERSIONS

        require_version("lmcache", *VERSIONS)  # here, where LMCache lets the error through
        return bool(super().is_available())
