"""Pools, and views of the memory that they own."""

import functools
import struct
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

from kvferry import _native
from kvferry._arguments import listed, refusal, size, unsigned
from kvferry._arrays import DLPACK_CPU, DLPACK_CUDA
from kvferry._errors import InvalidError, refuse_pickling
from kvferry._storages import guard
from kvferry._types import (
    C_PLANE,
    PACKINGS,
    PLACES,
    PLANE_FIELDS,
    Place,
    Plane,
    PoolInfo,
    Size,
    none_if_negative,
    plane_words,
)

_Pool = TypeVar("_Pool", bound="Pool")


class View:
    """Bytes of a pool, shaped [items, bytes], for numpy.asarray or torch.from_dlpack.

    Pool.view makes views. One waits for no copy. The memory stays until the view and every array
    made from it are gone, whatever is closed.
    """

    __reduce__ = refuse_pickling

    def __init__(
        self,
        lease: object,
        address: int,
        shape: tuple[int, int],
        stride: int,
        device: int | None,
        /,
    ) -> None:
        self._lease = lease
        self._address = address
        self._shape = shape
        self._stride = stride
        self._device = device

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if self._device is not None:
            raise AttributeError("the view is of device memory")
        return {
            "version": 3,
            "data": (self._address, False),
            "shape": self._shape,
            "strides": (self._stride, 1),
            "typestr": "|u1",
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return (DLPACK_CPU, 0) if self._device is None else (DLPACK_CUDA, self._device)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self.__dlpack_device__()
        if copy or dl_device not in (None, device):
            raise BufferError("a view is exported only in place")
        versioned = max_version is not None and max_version[0] >= 1
        return _native.dlpack_export(
            self._lease, self._address, *self._shape, self._stride, *device, versioned
        )


class Pool(_native.Pool):
    """Items in one place, each with a part in every plane. A Context makes pools.

    Any thread may use a pool. It is closed by close(), with its context, or once it is dropped and
    its copies are over. A closed pool raises InvalidError.
    """

    __reduce__ = refuse_pickling
    _owns_memory = False

    @classmethod
    def _make(cls: type[_Pool], *fields: object) -> _Pool:
        """The last field is what the pool holds while it is open."""
        held, words = guard(fields[-1])
        pool = super()._make(*fields[:-1], held)
        if words:
            pool._watch(words)
        return pool

    def info(self) -> PoolInfo:
        """The pool as it is now; `pinned_items` and `growing` change while it grows."""
        place, device, items, planes, node, item_bytes, *rest = self._info()
        pinned, growing, direct, packed, slot_bytes = rest
        return PoolInfo(
            place=PLACES[place],
            device=none_if_negative(device),
            items=items,
            planes=tuple(
                Plane(**dict(zip(PLANE_FIELDS, words, strict=True)))
                for words in C_PLANE.iter_unpack(planes)
            ),
            numa_node=none_if_negative(node),
            item_bytes=item_bytes,
            pinned_items=pinned,
            growing=bool(growing),
            direct=bool(direct),
            packed=PACKINGS[packed - 1] if packed else None,
            slot_bytes=slot_bytes,
        )

    @functools.cached_property
    def _layout(self) -> PoolInfo:
        return self.info()

    @property
    def place(self) -> Place:
        return self._layout.place

    @property
    def items(self) -> int:
        return self._layout.items

    @property
    def planes(self) -> tuple[Plane, ...]:
        return self._layout.planes

    @property
    def item_bytes(self) -> int:
        """Over all planes."""
        return self._layout.item_bytes

    def view(self, plane: int | None = None) -> View:
        """The memory of a host_pool or device_pool: whole items, or their part in one plane."""
        if not self._owns_memory:
            raise InvalidError("only a host_pool, or a device_pool on CUDA, has views")
        if self._layout.packed:
            raise InvalidError("a packed pool has no views: copy its items to another pool")
        index = 0 if plane is None else unsigned("plane", plane)
        if index >= len(self.planes):
            raise InvalidError(f"plane is {index}, but the pool has {len(self.planes)} planes")
        start = self.planes[index]
        shape = (self.items, self.item_bytes if plane is None else start.item_bytes)
        device = self._layout.device if self.place == "device" else None
        return View(self._lease(), start.base, shape, self.item_bytes, device)

    def __enter__(self: _Pool) -> _Pool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self.closed:
            return "<kvferry.Pool, closed>"
        return (
            f"<kvferry.Pool, {self.place}: {self.items} items of {self.item_bytes} bytes "
            f"in {len(self.planes)} planes>"
        )


Like: TypeAlias = Pool | Sequence[Size]
"""A pool, or the bytes of an item in each plane."""


def planes_like(like: Like) -> Sequence[Plane]:
    if isinstance(like, Pool):
        return like.planes
    wanted = "a kvferry.Pool, or a list of item sizes"
    sizes = listed("like", like, wanted)
    if getattr(sizes[0], "shape", None):  # tensors, in place of the pool over them
        raise refusal("like", wanted, like)
    return [Plane(segment_bytes=size(f"like[{i}]", one)) for i, one in enumerate(sizes)]


def _c_plane(index: int, plane: Plane) -> bytes:
    if not isinstance(plane, Plane):
        raise refusal(f"planes[{index}]", "a kvferry.Plane", plane)
    try:
        return C_PLANE.pack(*plane_words(plane))
    except (struct.error, TypeError, OverflowError):
        words = zip(PLANE_FIELDS, plane_words(plane), strict=True)
        return C_PLANE.pack(*[unsigned(f"planes[{index}].{name}", word) for name, word in words])


def c_planes(planes: Sequence[Plane]) -> bytes:
    return b"".join([_c_plane(index, plane) for index, plane in enumerate(planes)])
