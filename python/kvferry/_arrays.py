"""Where a tensor's elements are, and the plane that says so."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvferry import _native
from kvferry._arguments import refusal
from kvferry._errors import Error, InvalidError
from kvferry._types import Plane

DLPACK_CPU, DLPACK_CUDA, DLPACK_PINNED, DLPACK_MANAGED = 1, 2, 3, 13


class Array(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    element_bytes: int
    dtype: str  # as PyTorch and NumPy name their integers
    device: int | None
    read_only: bool
    owner: object


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__array_interface__")


def describe(value: Any, name: str, stream: int = 0) -> Array:
    """With a stream, a DLPack producer makes it wait for the tensor's contents."""
    if not is_array(value):
        raise refusal(name, "a tensor", value)
    try:
        if is_torch(value):
            array = _describe_torch(value)
        elif hasattr(value, "__array_interface__"):
            array = _describe_numpy(value)
        else:
            array = _describe_dlpack(value, stream)
    except (Error, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidError(f"{name} cannot be used: {error}") from error
    if not array.address and all(array.shape):
        raise InvalidError(f"{name} has no memory")
    return array


def _describe_torch(tensor: Any) -> Array:
    on_host = tensor.is_cpu
    if not (on_host or tensor.is_cuda or tensor.device.type == "npu"):
        raise ValueError(f"it is on the device {tensor.device}")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("its memory does not hold its values; resolve the conjugate or negation")
    size = tensor.element_size()
    return Array(
        tensor.data_ptr(),
        tuple(tensor.shape),
        tuple([stride * size for stride in tensor.stride()]),
        size,
        str(tensor.dtype).removeprefix("torch."),
        None if on_host else tensor.get_device(),
        False,
        (tensor, tensor.untyped_storage()),  # `tensor.data = other` would free the storage
    )


def _row_major(shape: Sequence[int], element_bytes: int) -> tuple[int, ...]:
    strides = [element_bytes] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def _describe_numpy(array: Any) -> Array:
    interface = array.__array_interface__
    code, shape = interface["typestr"], interface["shape"]
    if code[1] == "O" or getattr(getattr(array, "dtype", None), "hasobject", False):
        raise ValueError("it holds Python objects")
    size = getattr(array, "itemsize", None) or int(code[2:])
    is_integer = code[1] in "iu" and code[0] != (">" if sys.byteorder == "little" else "<")
    if is_integer:
        dtype = f"{'int' if code[1] == 'i' else 'uint'}{8 * size}"
    else:
        dtype = str(getattr(array, "dtype", code))
    address, read_only = interface["data"]
    strides = interface.get("strides") or _row_major(shape, size)
    return Array(address, shape, strides, size, dtype, None, read_only, array)


def _describe_dlpack(tensor: Any, stream: int) -> Array:
    ordered = stream and tensor.__dlpack_device__()[0] in (DLPACK_CUDA, DLPACK_MANAGED)
    options = {"stream": stream} if ordered else {}
    try:
        capsule = tensor.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        capsule = tensor.__dlpack__(**options)
    address, shape, strides, kind, bits, place, device, read_only = _native.dlpack_read(capsule)
    if place not in (DLPACK_CPU, DLPACK_CUDA, DLPACK_PINNED, DLPACK_MANAGED):
        raise ValueError(f"it is on a device of DLPack type {place}")
    if bits % 8:
        raise ValueError(f"its elements have {bits} bits; view it as bytes")
    size = bits // 8
    return Array(
        address,
        shape,
        tuple(stride * size for stride in strides) or _row_major(shape, size),
        size,
        f"{('int', 'uint')[kind] if kind < 2 else 'non-integer'}{bits}",
        device if place in (DLPACK_CUDA, DLPACK_MANAGED) else None,
        bool(read_only),
        (tensor, capsule),
    )


def _merge(axes: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join the (length, stride) axes that step through memory as one would."""
    merged = [axes[-1]]
    for length, stride in reversed(axes[:-1]):
        inner_length, inner_stride = merged[0]
        if stride == inner_length * inner_stride:
            merged[0] = (length * inner_length, inner_stride)
        elif length != 1:
            merged.insert(0, (length, stride))
    return merged


def plane_of(array: Array, name: str, paged: bool) -> tuple[Plane, int]:
    """The plane whose items are the array's in row-major order, and how many there are."""
    item_axes = 2 if paged else 1
    if len(array.shape) < item_axes:
        raise InvalidError(f"{name} has shape {array.shape}, with too few axes for its items")
    axes = [(n, s if n > 1 else 0) for n, s in zip(array.shape, array.strides, strict=True)]
    if any(stride < 0 for _, stride in axes):
        raise InvalidError(f"{name} has a negative stride; reverse the ids instead")
    *outer, (segment_bytes, _) = _merge([*axes[item_axes:], (array.element_bytes, 1)])
    if len(outer) > 1:
        raise InvalidError(
            f"an item of {name} (shape {array.shape}, byte strides {array.strides}) is not evenly "
            "spaced pieces; permute its axes into memory order, or split it into several planes"
        )
    segments, segment_stride = outer[0] if outer else (1, 0)
    if not segments * segment_bytes:
        raise InvalidError(f"{name} has shape {array.shape}, so its items are empty")
    items, item_stride = axes[item_axes - 1]
    pages, page_stride = axes[0] if paged else (1, 0)
    plane = Plane(
        base=array.address,
        page_items=items if paged else 0,
        page_stride=page_stride,
        item_stride=item_stride if items > 1 else segments * segment_bytes,
        segments=segments,
        segment_bytes=segment_bytes,
        segment_stride=segment_stride,
    )
    return plane, pages * items
