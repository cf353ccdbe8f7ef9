"""SGLang's JIT hicache calls. The destination comes first, except in the staged pair."""

import math

from kvferry.compat._kernels import kernels_load
from kvferry.compat._runtime import drop_in
from kvferry.compat._sglang_layouts import (
    by_width,
    page_first_by_shape,
    require_whole_pages,
    tables,
)
from kvferry.compat._tensors import Tensor, copy_items


def can_use_hicache_jit_kernel(
    *,
    element_size: int,
    unroll: int | None = None,
    block_quota: int | None = None,
    page_size: int | None = None,
) -> bool:
    """Rows of any size work, and nothing needs compiling."""
    return element_size > 0 and kernels_load()


def can_use_write_back_jit_kernel(
    *, element_size: int, unroll: int | None = None, block_quota: int | None = None
) -> bool:
    return element_size > 0 and kernels_load()


def _row_bytes(element_size: int | None, dst_stride: int, src_stride: int) -> int:
    if element_size is None and dst_stride != src_stride:
        raise AssertionError(f"the strides differ ({src_stride}, {dst_stride}): give element_size")
    return dst_stride if element_size is None else element_size


@drop_in
def transfer_hicache_one_layer(
    k_cache_dst: Tensor,
    v_cache_dst: Tensor,
    indices_dst: Tensor,
    k_cache_src: Tensor,
    v_cache_src: Tensor,
    indices_src: Tensor,
    *,
    element_dim: int | None = None,
    unroll: int | None = None,
    block_quota: int | None = None,
    page_size: int | None = None,
) -> None:
    width = (element_dim or k_cache_dst.size(-1),)
    copy_items(
        (by_width, (k_cache_dst, v_cache_dst), width),
        indices_dst,
        (by_width, (k_cache_src, v_cache_src), width),
        indices_src,
        block_quota,
    )


@drop_in
def transfer_hicache_one_layer_mla(
    cache_dst: Tensor,
    indices_dst: Tensor,
    cache_src: Tensor,
    indices_src: Tensor,
    *,
    element_dim: int | None = None,
    unroll: int | None = None,
    block_quota: int | None = None,
    page_size: int | None = None,
) -> None:
    width = (element_dim or cache_dst.size(-1),)
    copy_items(
        (by_width, (cache_dst,), width),
        indices_dst,
        (by_width, (cache_src,), width),
        indices_src,
        block_quota,
    )


@drop_in
def transfer_hicache_all_layer(
    k_ptr_dst: Tensor,
    v_ptr_dst: Tensor,
    indices_dst: Tensor,
    k_ptr_src: Tensor,
    v_ptr_src: Tensor,
    indices_src: Tensor,
    *,
    kv_cache_src_stride_bytes: int,
    kv_cache_dst_stride_bytes: int,
    element_size: int | None = None,
    unroll: int | None = None,
    block_quota: int | None = None,
    page_size: int | None = None,
) -> None:
    layers = k_ptr_src.numel()
    size = _row_bytes(element_size, kv_cache_dst_stride_bytes, kv_cache_src_stride_bytes)
    copy_items(
        (tables, (k_ptr_dst, v_ptr_dst), (layers, size, kv_cache_dst_stride_bytes, False)),
        indices_dst,
        (tables, (k_ptr_src, v_ptr_src), (layers, size, kv_cache_src_stride_bytes, True)),
        indices_src,
        block_quota,
    )


@drop_in
def transfer_hicache_all_layer_mla(
    ptr_dst: Tensor,
    indices_dst: Tensor,
    ptr_src: Tensor,
    indices_src: Tensor,
    *,
    cache_src_stride_bytes: int,
    cache_dst_stride_bytes: int,
    element_size: int | None = None,
    unroll: int | None = None,
    block_quota: int | None = None,
    page_size: int | None = None,
) -> None:
    layers = ptr_src.numel()
    size = _row_bytes(element_size, cache_dst_stride_bytes, cache_src_stride_bytes)
    copy_items(
        (tables, (ptr_dst,), (layers, size, cache_dst_stride_bytes, False)),
        indices_dst,
        (tables, (ptr_src,), (layers, size, cache_src_stride_bytes, True)),
        indices_src,
        block_quota,
    )


@drop_in
def transfer_hicache_all_layer_staged_lf_pf(
    k_ptr_src: Tensor,
    v_ptr_src: Tensor,
    src_indices: Tensor,
    dst_indices: Tensor,
    staging_k: Tensor,
    staging_v: Tensor,
    dst_k: Tensor,
    dst_v: Tensor,
    *,
    page_size: int,
    element_size: int | None = None,
    unroll: int | None = None,
    block_quota: int | None = None,
) -> None:
    """The staging tensors are left alone: kvferry has a ring of its own."""
    require_whole_pages(src_indices, page_size)
    layers = k_ptr_src.numel()
    size = element_size or math.prod(dst_k.shape[2:]) * dst_k.element_size()
    copy_items(
        (page_first_by_shape, (dst_k, dst_v), (layers, size)),
        dst_indices,
        (tables, (k_ptr_src, v_ptr_src), (layers, size, size, True)),
        src_indices,
        block_quota,
    )


@drop_in
def transfer_hicache_all_layer_mla_staged_lf_pf(
    ptr_src: Tensor,
    src_indices: Tensor,
    dst_indices: Tensor,
    staging: Tensor,
    dst: Tensor,
    *,
    page_size: int,
    element_size: int | None = None,
    unroll: int | None = None,
    block_quota: int | None = None,
) -> None:
    require_whole_pages(src_indices, page_size)
    layers = ptr_src.numel()
    size = element_size or math.prod(dst.shape[2:]) * dst.element_size()
    copy_items(
        (page_first_by_shape, (dst,), (layers, size)),
        dst_indices,
        (tables, (ptr_src,), (layers, size, size, True)),
        src_indices,
        block_quota,
    )
