"""Plain descriptions that calls take and return. They go by field name, so that they can grow."""

import operator
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

Place: TypeAlias = Literal["host", "device", "file"]
Packing: TypeAlias = Literal["bf16", "fp16", "fp8"]
Route: TypeAlias = Literal["auto", "dma", "staged", "kernel", "cpu", "file"]
Io: TypeAlias = Literal["auto", "threads", "io_uring", "cufile"]
Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
# A setting may also be text, such as "8", "64GiB", "false" or "cuda:0".
Count: TypeAlias = int | str
Size: TypeAlias = int | float | str
Switch: TypeAlias = bool | str
Device: TypeAlias = int | str

PLACES: tuple[Place, ...] = ("host", "device", "file")
PACKINGS: tuple[Packing, ...] = ("bf16", "fp16", "fp8")


class Tensor(Protocol):
    """A tensor of PyTorch, NumPy or any other library with DLPack."""

    @property
    def __dlpack__(self) -> Any: ...


Integers: TypeAlias = Sequence[int] | Tensor


@dataclass(frozen=True, kw_only=True, slots=True)
class Plane:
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


PLANE_FIELDS = tuple(field.name for field in fields(Plane))  # those of kvf_plane, in its order
C_PLANE = struct.Struct(f"{len(PLANE_FIELDS)}Q")
plane_words = operator.attrgetter(*PLANE_FIELDS)


class Spans(NamedTuple):
    """One side of Context.copy_spans: addresses, or offsets with one descriptor or one each.

    With a place of None, it is the place of the first address. The lists are in host memory.
    """

    place: Place | None
    starts: Integers
    fds: int | Integers | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class ContextInfo:
    """Each `no_` field says why that is unavailable, and is None when it is there."""

    accelerator: Literal["cuda", "ascend"] | None
    driver_version: int  # 1000 * major + 10 * minor; 0 if unknown
    device_count: int
    cpu_threads: int
    no_accelerator: str | None
    no_kernels: str | None
    no_batch: str | None
    no_io_uring: str | None


@dataclass(frozen=True, kw_only=True, slots=True)
class DeviceInfo:
    """A number that the driver does not tell is 0."""

    name: str
    memory_bytes: int
    multiprocessors: int
    architecture: int  # 90 for sm_90
    numa_node: int | None


@dataclass(frozen=True, kw_only=True, slots=True)
class AddressInfo:
    """The place is "host" for whatever the driver does not know."""

    place: Place
    device: int | None
    pinned: bool


@dataclass(frozen=True, kw_only=True, slots=True)
class PathInfo:
    """What a file system supports."""

    file_system: str
    free_bytes: int
    direct_alignment: int  # 0 without O_DIRECT
    preallocates: bool
    io: Io  # what "auto" picks for aligned items
    no_cufile: str | None  # None if cuFile accepts the file; else why not, or "not probed"


@dataclass(frozen=True, kw_only=True, slots=True)
class PoolInfo:
    """A pool at one moment."""

    place: Place
    device: int | None
    items: int
    planes: tuple[Plane, ...]
    numa_node: int | None
    item_bytes: int  # over all planes
    pinned_items: int  # the leading items that this pool has pinned so far
    growing: bool
    direct: bool  # every file is open with O_DIRECT
    packed: Packing | None
    slot_bytes: int  # the room that a packed item takes; else 0


def none_if_negative(number: int) -> int | None:
    return None if number < 0 else number
