"""The lists of ids, addresses and sizes that the binding does not read by itself."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from kvferry import _native
from kvferry._arguments import refusal
from kvferry._arrays import describe, is_array, is_torch
from kvferry._errors import InvalidError
from kvferry._streams import NULL_STREAM


class RawIntegers:
    """int64 values at a bare address, which the caller keeps valid. Slices take no step."""

    __slots__ = ("address", "count", "on_device")

    def __init__(self, address: int, count: int, on_device: bool) -> None:
        self.address, self.count, self.on_device = address, count, on_device

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, part: slice) -> "RawIntegers":
        return RawIntegers(self.address + 8 * part.start, part.stop - part.start, self.on_device)


@functools.cache
def teach_binding(kind: type) -> None:
    """The binding imports no framework, so it learns their types from their first use."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and kind is getattr(torch, "Tensor", None):
        _native.learn_torch(kind, torch.int32, torch.int64)
    elif numpy and kind is getattr(numpy, "ndarray", None):
        _native.learn_numpy(kind)


def _pack_on_device(ids: Any, name: str, stream: int) -> Any:
    """A contiguous copy, made on the stream that will read it."""
    if is_torch(ids):
        cuda = sys.modules["torch"].cuda
        on_default = stream <= NULL_STREAM
        with cuda.stream(
            cuda.default_stream(ids.device)
            if on_default
            else cuda.ExternalStream(stream, ids.device)
        ):
            return ids.contiguous()
    cupy = sys.modules.get("cupy")
    if cupy and isinstance(ids, cupy.ndarray):
        with ids.device, cupy.cuda.ExternalStream(0 if stream <= NULL_STREAM else stream):
            return ids.copy()
    raise InvalidError(f"{name} is in device memory, and must be contiguous")


def locate(
    value: Any, name: str, unsigned_too: bool, stream: int
) -> list[Any] | tuple[int, int, int, int, bool, object]:
    """The values, or their address, count, stride, width, whether on a device, and owner."""
    if isinstance(value, RawIntegers):
        return value.address, value.count, 8, 8, value.on_device, None
    if not is_array(value):
        if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
            return list(value)
        raise refusal(name, "a list or an array of integers", value)
    kind: type = type(value)
    teach_binding(kind)
    array = describe(value, name, stream)
    if len(array.shape) != 1:
        raise InvalidError(f"{name} must have one axis, not shape {array.shape}")
    (count,), (stride,), width = array.shape, array.strides, array.element_bytes
    if count == 0:
        return []
    if array.dtype not in ("int32", "int64") and not (unsigned_too and array.dtype == "uint64"):
        raise InvalidError(f"{name} must be int32 or int64, not {array.dtype}")
    on_device = array.device is not None
    if on_device and count > 1 and stride != width:
        return locate(_pack_on_device(value, name, stream), name, unsigned_too, stream)
    return array.address, count, stride, width, on_device, array.owner
