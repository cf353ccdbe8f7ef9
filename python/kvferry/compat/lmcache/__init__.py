"""LMCache's transfer operators, memory-object helpers and slab, with its names and units."""

from kvferry.compat.lmcache._blocks import multi_layer_block_kv_transfer
from kvferry.compat.lmcache._formats import EngineKVFormat, PageBufferShapeDesc, TransferDirection
from kvferry.compat.lmcache._install import install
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
from kvferry.compat.lmcache._slab import GDSContext, SlabDirection, get_gds_context
from kvferry.compat.lmcache._tokens import (
    multi_layer_kv_transfer,
    multi_layer_kv_transfer_unilateral,
    single_layer_kv_transfer,
    single_layer_kv_transfer_sgl,
)

GPUKVFormat = EngineKVFormat

__all__ = [
    "BatchStep",
    "DirectCopyGroupSpec",
    "DirectCopyObject",
    "EngineKVFormat",
    "GDSContext",
    "GPUKVFormat",
    "KernelGroupSpec",
    "LaunchVar",
    "PageBufferShapeDesc",
    "SlabDirection",
    "StagingCopy",
    "TransferDirection",
    "batch_memcpy_supported",
    "build_staging_copies",
    "direct_copy_format_supported",
    "execute_direct_copy_transfer",
    "execute_object_group_transfer",
    "get_gds_context",
    "install",
    "lmcache_memcpy_async",
    "lmcache_memcpy_async_d2h",
    "lmcache_memcpy_async_h2d",
    "multi_layer_block_kv_transfer",
    "multi_layer_kv_transfer",
    "multi_layer_kv_transfer_unilateral",
    "single_layer_kv_transfer",
    "single_layer_kv_transfer_sgl",
]
