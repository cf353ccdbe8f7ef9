"""Putting the drop-in in place of LMCache's own calls."""

import importlib
import sys
from collections.abc import Callable

from kvferry.compat._engines import rebind, require_version
from kvferry.compat._kernels import kernels_should_load
from kvferry.compat.lmcache._blocks import multi_layer_block_kv_transfer
from kvferry.compat.lmcache._objects import (
    build_staging_copies,
    lmcache_memcpy_async_d2h,
    lmcache_memcpy_async_h2d,
)
from kvferry.compat.lmcache._plans import (
    BatchStep,
    DirectCopyGroupSpec,
    DirectCopyObject,
    KernelGroupSpec,
    LaunchVar,
    StagingCopy,
    batch_memcpy_supported,
    direct_copy_format_supported,
    execute_direct_copy_transfer,
    execute_object_group_transfer,
    lmcache_memcpy_async,
)
from kvferry.compat.lmcache._slab import GDSContext
from kvferry.compat.lmcache._tokens import (
    multi_layer_kv_transfer,
    multi_layer_kv_transfer_unilateral,
    single_layer_kv_transfer,
    single_layer_kv_transfer_sgl,
)

VERSIONS = "0.5.2", "0.5.7"


def _by_name(*values: Callable[..., object]) -> dict[str, object]:
    return {value.__name__: value for value in values}


# LMCache's own plan classes cannot be read from Python, so they change with their executors.
OPERATORS = _by_name(
    lmcache_memcpy_async,
    multi_layer_kv_transfer,
    multi_layer_kv_transfer_unilateral,
    single_layer_kv_transfer,
    single_layer_kv_transfer_sgl,
    multi_layer_block_kv_transfer,
    execute_object_group_transfer,
    StagingCopy,
    LaunchVar,
    BatchStep,
    KernelGroupSpec,
    execute_direct_copy_transfer,
    DirectCopyGroupSpec,
    DirectCopyObject,
    batch_memcpy_supported,
    direct_copy_format_supported,
)

_SLAB_MODULE = "lmcache.v1.gpu_connector.gds_context"
REPLACEMENTS = {
    _SLAB_MODULE: _by_name(GDSContext),
    "lmcache.v1.gpu_connector.gpu_ops": _by_name(
        lmcache_memcpy_async_h2d, lmcache_memcpy_async_d2h, build_staging_copies
    ),
}


def _operator_tables() -> list[dict[str, object]]:
    """Where the installed version looks its operators up."""
    lmcache = importlib.import_module("lmcache")
    if lmcache.torch_device_type != "cuda":
        raise RuntimeError(f"LMCache runs on {lmcache.torch_device_type}; this drop-in is for cuda")
    holders = [getattr(lmcache, name, None) for name in ("device_ops", "c_ops")]
    holders.append(sys.modules.get("lmcache.c_ops"))
    return [vars(holder) for holder in holders if holder is not None]


def install() -> Callable[[], None]:
    """Put these calls in place of LMCache's, and return the call that undoes it.

    Call it in each process, before LMCache's engine or server is made.
    """
    require_version("lmcache", *VERSIONS)
    tables = _operator_tables()
    if not kernels_should_load():
        raise RuntimeError("kvferry's kernels cannot run here, so nothing was replaced")
    slabs = importlib.import_module(_SLAB_MODULE)
    if slabs.get_gds_context().initialized or getattr(slabs, "_owner_contexts", None):
        raise RuntimeError("LMCache has opened its slab already, so nothing was replaced")
    undos = [rebind(module, names) for module, names in REPLACEMENTS.items()]
    slabs.get_gds_context.cache_clear()
    saved = [{name: table[name] for name in OPERATORS if name in table} for table in tables]
    for table in tables:
        table.update(OPERATORS)

    def undo() -> None:
        for table, theirs in zip(tables, saved, strict=True):
            for name in OPERATORS:
                table.pop(name, None)
            table.update(theirs)
        for undo_one in undos:
            undo_one()
        slabs.get_gds_context.cache_clear()

    return undo
