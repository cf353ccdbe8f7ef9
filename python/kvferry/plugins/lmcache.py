"""The device plug-in that LMCACHE_DEVICE_BACKEND=kvferry selects.

LMCache imports this in the middle of its own import, selected or not.
"""

import functools
import importlib
import os
import sys
import types
from typing import Any

from kvferry.compat._engines import rebind, require_version
from kvferry.compat._kernels import kernels_should_load
from kvferry.plugins._lmcache_imports import AfterImport, fit_adapter_to_vllm

__all__ = ["KvferryDeviceSpec"]

_NAME = "kvferry"

try:
    _cuda: Any = importlib.import_module("lmcache.v1.platform.devices.cuda")
except ModuleNotFoundError:  # before 0.5.6
    _cuda = importlib.import_module("lmcache.v1.platform.cuda")


@functools.cache
def _operators_class(theirs: Any) -> type:
    from kvferry.compat.lmcache._install import OPERATORS, REPLACEMENTS

    class KvferryDeviceOps(theirs):  # type: ignore[misc]
        def ensure_native(self) -> None:
            super().ensure_native()  # first, because what it binds hides methods
            self.bind_native(types.SimpleNamespace(**OPERATORS))

    # The modules that hold the slab and the helpers cannot be imported before the operators.
    actions = {name: functools.partial(rebind, name, new) for name, new in REPLACEMENTS.items()}
    sys.meta_path.insert(0, AfterImport(actions))
    return KvferryDeviceOps


class KvferryDeviceSpec(_cuda.CudaDeviceSpec):  # type: ignore[misc]
    @property
    def backend_name(self) -> str:
        return _NAME

    @property
    def ops_cls(self) -> type:
        fit_adapter_to_vllm()
        theirs: type = super().ops_cls
        return _operators_class(theirs) if kernels_should_load() else theirs

    def is_available(self) -> bool:
        """LMCache does not start with two back ends for cuda, so only when selected."""
        if os.environ.get("LMCACHE_DEVICE_BACKEND", "").strip().lower() != _NAME:
            return False
        from kvferry.compat.lmcache._install import VERSIONS

        require_version("lmcache", *VERSIONS)  # here, where LMCache lets the error through
        return bool(super().is_available())
