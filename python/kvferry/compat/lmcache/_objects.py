"""LMCache's three helpers for memory objects: ordinary, lazily pinned, or in the slab."""

from collections.abc import Sequence
from typing import Any

from kvferry.compat._runtime import drop_in
from kvferry.compat.lmcache._plans import StagingCopy, copy_plain
from kvferry.compat.lmcache._slab import GDSContext, SlabDirection, get_gds_context


def _bytes_of(memory_obj: Any, gpu_buffer: Any) -> tuple[Any, int]:
    """The object's tensor and its size, once both sides are known to be that many plain bytes."""
    tensor = memory_obj.raw_tensor
    if tensor is None:
        raise ValueError("memory_obj.raw_tensor is None: the object is not allocated")
    size = memory_obj.get_size()
    if size != gpu_buffer.nbytes or size > tensor.nbytes:
        raise ValueError(
            f"Size mismatch: the object has {size} bytes, its tensor {tensor.nbytes}, and "
            f"gpu_buffer {gpu_buffer.nbytes}"
        )
    if not (gpu_buffer.is_contiguous() and tensor.is_contiguous()):
        raise ValueError(
            f"both sides must be contiguous, and the strides are {tensor.stride()} for the object "
            f"and {gpu_buffer.stride()} for gpu_buffer"
        )
    return tensor, size


def _transfer(memory_obj: Any, gpu_buffer: Any, to_engine: bool) -> None:
    if hasattr(memory_obj, "slab_offset"):
        direction = SlabDirection.READ if to_engine else SlabDirection.WRITE
        (GDSContext._active or get_gds_context()).transfer_async(memory_obj, gpu_buffer, direction)
        return
    tensor, size = _bytes_of(memory_obj, gpu_buffer)
    dst, src = (gpu_buffer, tensor) if to_engine else (tensor, gpu_buffer)
    copy_plain((dst.data_ptr(),), (src.data_ptr(),), (size,), keep=(dst, src))


@drop_in
def lmcache_memcpy_async_h2d(memory_obj: Any, gpu_buffer: Any) -> None:
    _transfer(memory_obj, gpu_buffer, to_engine=True)


@drop_in
def lmcache_memcpy_async_d2h(gpu_buffer: Any, memory_obj: Any) -> None:
    _transfer(memory_obj, gpu_buffer, to_engine=False)


def build_staging_copies(
    memory_objs: Sequence[Any], gpu_buffers: Sequence[Any], is_h2d: bool
) -> list[StagingCopy]:
    """One copy for each object, for `execute_object_group_transfer`."""
    if len(memory_objs) != len(gpu_buffers):
        raise ValueError(f"there are {len(memory_objs)} objects and {len(gpu_buffers)} buffers")
    copies = []
    for memory_obj, gpu_buffer in zip(memory_objs, gpu_buffers, strict=True):
        tensor, size = _bytes_of(memory_obj, gpu_buffer)
        ours, theirs = tensor.data_ptr(), gpu_buffer.data_ptr()
        dest, src = (theirs, ours) if is_h2d else (ours, theirs)
        copies.append(StagingCopy(dest, src, size, memory_obj.meta.address))
    return copies
