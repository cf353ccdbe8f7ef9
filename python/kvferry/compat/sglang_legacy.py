"""sgl_kernel.kvcacheio of sgl-kernel 0.2: sizes are in elements, and there is io_backend."""

from collections.abc import Callable

from kvferry.compat._engines import rebind, require_version
from kvferry.compat._runtime import drop_in
from kvferry.compat._sglang_layouts import by_shape, require_whole_pages, stacked, stacked_by_offset
from kvferry.compat._tensors import Side, Tensor, copy_items, rows

__all__ = [
    "install",
    "transfer_kv_all_layer",
    "transfer_kv_all_layer_mla",
    "transfer_kv_per_layer",
    "transfer_kv_per_layer_mla",
]


def _is_direct(io_backend: str, indices: Tensor, page_size: int) -> bool:
    """Whether the tensors' shapes give the layout, and not the call's sizes."""
    if io_backend == "direct":
        require_whole_pages(indices, page_size)
    elif io_backend != "kernel":
        raise ValueError(f'io_backend must be "kernel" or "direct", not {io_backend!r}')
    return io_backend == "direct"


def _one_layer(direct: bool, tensors: tuple[Tensor, ...], elements: int) -> Side:
    if direct:
        return by_shape, tensors, ()
    return rows, tensors, (elements * tensors[0].element_size(),)


def _all_layers(
    direct: bool, tensors: tuple[Tensor, ...], layers: int, elements: int, offset: int
) -> Side:
    if direct:
        return stacked, tensors, (layers,)
    return stacked_by_offset, tensors, (layers, elements, offset)


@drop_in
def transfer_kv_per_layer(
    src_k: Tensor,
    dst_k: Tensor,
    src_v: Tensor,
    dst_v: Tensor,
    src_indices: Tensor,
    dst_indices: Tensor,
    io_backend: str,
    page_size: int,
    item_size: int,
    block_quota: int | None = None,
    num_warps_per_block: int = 32,
) -> None:
    direct = _is_direct(io_backend, src_indices, page_size)
    copy_items(
        _one_layer(direct, (dst_k, dst_v), item_size),
        dst_indices,
        _one_layer(direct, (src_k, src_v), item_size),
        src_indices,
        block_quota,
        same_dtype=True,
    )


@drop_in
def transfer_kv_all_layer(
    src_k: Tensor,
    dst_k: Tensor,
    src_v: Tensor,
    dst_v: Tensor,
    src_indices: Tensor,
    dst_indices: Tensor,
    io_backend: str,
    page_size: int,
    item_size: int,
    num_layers: int,
    src_layer_offset: int,
    dst_layer_offset: int,
    block_quota: int | None = None,
    num_warps_per_block: int = 32,
) -> None:
    direct = _is_direct(io_backend, src_indices, page_size)
    copy_items(
        _all_layers(direct, (dst_k, dst_v), num_layers, item_size, dst_layer_offset),
        dst_indices,
        _all_layers(direct, (src_k, src_v), num_layers, item_size, src_layer_offset),
        src_indices,
        block_quota,
        same_dtype=True,
    )


@drop_in
def transfer_kv_per_layer_mla(
    src: Tensor,
    dst: Tensor,
    src_indices: Tensor,
    dst_indices: Tensor,
    io_backend: str,
    page_size: int,
    item_size: int,
    block_quota: int | None = None,
    num_warps_per_block: int = 32,
) -> None:
    direct = _is_direct(io_backend, src_indices, page_size)
    copy_items(
        _one_layer(direct, (dst,), item_size),
        dst_indices,
        _one_layer(direct, (src,), item_size),
        src_indices,
        block_quota,
        same_dtype=True,
    )


@drop_in
def transfer_kv_all_layer_mla(
    src: Tensor,
    dst: Tensor,
    src_indices: Tensor,
    dst_indices: Tensor,
    io_backend: str,
    page_size: int,
    item_size: int,
    num_layers: int,
    src_layer_offset: int,
    dst_layer_offset: int,
    block_quota: int | None = None,
    num_warps_per_block: int = 32,
) -> None:
    direct = _is_direct(io_backend, src_indices, page_size)
    copy_items(
        _all_layers(direct, (dst,), num_layers, item_size, dst_layer_offset),
        dst_indices,
        _all_layers(direct, (src,), num_layers, item_size, src_layer_offset),
        src_indices,
        block_quota,
        same_dtype=True,
    )


def install() -> Callable[[], None]:
    """Put these calls in place of sgl-kernel's in this process. Returns the call that undoes it."""
    require_version("sgl-kernel", "0.2.0", "0.2.6")
    calls = (
        transfer_kv_per_layer,
        transfer_kv_all_layer,
        transfer_kv_per_layer_mla,
        transfer_kv_all_layer_mla,
    )
    return rebind("sgl_kernel.kvcacheio", {call.__name__: call for call in calls}, "sglang")
