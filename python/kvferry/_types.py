"""Plain descriptions that calls take and return."""

import os
import struct
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

Place: TypeAlias = Literal["host", "device", "file"]
Packing: TypeAlias = Literal["bf16", "fp16", "fp8"]
Route: TypeAlias = Literal["auto", "dma", "staged", "kernel", "cpu", "file"]
Io: TypeAlias = Literal["auto", "threads", "io_uring", "cufile"]
Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

PLACES: tuple[Place, ...] = ("host", "device", "file")
PACKINGS: tuple[Packing, ...] = ("bf16", "fp16", "fp8")


class Tensor(Protocol):
    """A tensor of PyTorch, NumPy or any other library with DLPack."""

    @property
    def __dlpack__(self) -> Any: ...


Integers: TypeAlias = Sequence[int] | Tensor


class Plane(NamedTuple):
    """Where the items of one plane are. Segment s of item i is at

        base + (i // page_items) * page_stride + (i % page_items) * item_stride + s * segment_stride

    With page_items 0 there are no pages. `base_entry` is 0, or the address of a uint64 in device
    memory that is added to `base` as each copy runs.
    """

    base: int = 0
    base_entry: int = 0
    page_items: int = 0
    page_stride: int = 0
    item_stride: int = 0
    segments: int = 1
    segment_bytes: int = 0
    segment_stride: int = 0

    @property
    def item_bytes(self) -> int:
        return (self.segments or 1) * self.segment_bytes


C_PLANE = struct.Struct("8Q")


class Spans(NamedTuple):
    """One side of Context.copy_spans: addresses, or offsets with one descriptor or one each.

    With a place of None, it is the place of the first address.
    """

    place: Place | None
    starts: Integers
    fds: int | Integers | None = None


class ContextInfo(NamedTuple):
    """Each `no_` field says why that is unavailable, and is None when it is there."""

    accelerator: str | None
    driver_version: int
    device_count: int
    cpu_threads: int
    no_accelerator: str | None
    no_kernels: str | None
    no_batch: str | None
    no_io_uring: str | None


class DeviceInfo(NamedTuple):
    name: str
    memory_bytes: int
    multiprocessors: int
    architecture: int
    numa_node: int | None


class AddressInfo(NamedTuple):
    place: Place
    device: int | None
    pinned: bool


class PathInfo(NamedTuple):
    file_system: str
    free_bytes: int
    direct_alignment: int
    preallocates: bool
    io: Io
    no_cufile: str | None


class PoolInfo(NamedTuple):
    place: Place
    device: int | None
    items: int
    planes: tuple[Plane, ...]
    numa_node: int | None
    item_bytes: int
    pinned_items: int
    growing: bool
    direct: bool
    packed: Packing | None
    slot_bytes: int


def none_if_negative(number: int) -> int | None:
    return None if number < 0 else number
