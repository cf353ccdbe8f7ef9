"""The context: what makes pools and answers queries. Its copies are in the binding."""

import atexit
import contextlib
import logging
import os
import struct
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from kvferry import _native
from kvferry._arrays import describe, is_array, plane_of
from kvferry._errors import Error, InvalidError, choice, close_after_block, logger, unsigned
from kvferry._pool import Pool
from kvferry._types import (
    C_PLANE,
    PACKINGS,
    PLACES,
    AddressInfo,
    ContextInfo,
    DeviceInfo,
    Packing,
    Path,
    PathInfo,
    Place,
    Plane,
    Tensor,
    none_if_negative,
)

Like: TypeAlias = Pool | Sequence[int]
"""A pool, or the bytes of an item in each plane."""

_Context = TypeVar("_Context", bound="Context")

# As in kvferry.h.
_FAVORS = ("balance", "copy", "model")
_ACCELERATORS = ("auto", "none", "cuda", "ascend")
_NO_BATCH, _NO_HUGE_PAGES = 1, 2
_LOG_WARNING, _LOG_DEBUG = 1, 2
_PATH_CUFILE = 1
_PIN, _READ_ONLY, _GROW, _BUFFERED, _DIRECT = 1, 2, 4, 8, 16

_contexts: "weakref.WeakSet[Context]" = weakref.WeakSet()


@atexit.register
def _finish_queued_work() -> None:
    for context in list(_contexts):
        with contextlib.suppress(Error):  # the library has logged it
            context.close()


def _listed(name: str, values: Any, wanted: str) -> list[Any]:
    if not isinstance(values, Iterable) or isinstance(values, str | bytes):
        raise InvalidError(f"{name} must be {wanted}, not {values!r:.80}")
    listed = list(values)
    if not listed:
        raise InvalidError(f"{name} is empty")
    return listed


def _planes_like(like: Like) -> Sequence[Plane]:
    if isinstance(like, Pool):
        return like.planes
    sizes = _listed("like", like, "a pool, or a list of item sizes")
    return [Plane(segment_bytes=unsigned(f"like[{i}]", size)) for i, size in enumerate(sizes)]


def _pack(plane: Plane, index: int) -> bytes:
    if not isinstance(plane, Plane):
        raise InvalidError(f"planes[{index}] must be a kvferry.Plane, not {plane!r:.80}")
    try:
        return C_PLANE.pack(*plane)
    except (struct.error, TypeError, OverflowError):
        raise InvalidError(f"planes[{index}] must hold unsigned 64-bit integers: {plane}") from None


def _encode(path: Any) -> bytes:
    with contextlib.suppress(TypeError, ValueError):
        encoded = os.fsencode(path)
        if b"\0" not in encoded:
            return encoded
    raise InvalidError(f"path must be the name of a file, not {path!r:.80}")


class Context(_native.Context):
    """Drivers, worker threads and bounded staging memory. Any thread may use it.

    A size or count of 0 takes the library's default. `batch=False` never uses the driver's batch
    copy call. Routes are logged if the logger "kvferry" is at DEBUG when the context is made.
    """

    def __init__(
        self,
        *,
        accelerator: Literal["auto", "none", "cuda", "ascend"] = "auto",
        favor: Literal["balance", "copy", "model"] = "balance",
        cpu_threads: int = 0,
        max_blocks: int = 0,
        device_staging_bytes: int = 0,
        host_staging_bytes: int = 0,
        pin_chunk_bytes: int = 0,
        batch: bool = True,
        huge_pages: bool = True,
    ) -> None:
        self._open(
            choice("accelerator", accelerator, _ACCELERATORS),
            (0 if batch else _NO_BATCH) | (0 if huge_pages else _NO_HUGE_PAGES),
            unsigned("cpu_threads", cpu_threads, 32),
            unsigned("max_blocks", max_blocks, 32),
            unsigned("device_staging_bytes", device_staging_bytes),
            unsigned("host_staging_bytes", host_staging_bytes),
            unsigned("pin_chunk_bytes", pin_chunk_bytes),
            _LOG_DEBUG if logger.isEnabledFor(logging.DEBUG) else _LOG_WARNING,
            choice("favor", favor, _FAVORS),
        )
        _contexts.add(self)

    def __enter__(self: _Context) -> _Context:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        close_after_block(self.close, kind)

    def pool(
        self,
        tensors: Tensor | Iterable[Tensor],
        *,
        paged: bool = False,
        pin: bool = False,
        read_only: bool = False,
    ) -> Pool:
        """Borrow tensors, one plane each. Axis 0 is the item; if `paged`, axes 0 and 1 are.

        `pin` pins host memory until the pool closes. A read-only array makes a read-only pool.
        """
        listed = [tensors] if is_array(tensors) else _listed("tensors", tensors, "tensors")
        arrays = [describe(tensor, f"tensors[{i}]") for i, tensor in enumerate(listed)]
        planes, counts = zip(
            *[plane_of(array, f"tensors[{i}]", paged) for i, array in enumerate(arrays)],
            strict=True,
        )
        places = ["the host" if a.device is None else f"device {a.device}" for a in arrays]
        for i, (count, place) in enumerate(zip(counts, places, strict=True)):
            if count != counts[0]:
                raise InvalidError(f"tensors[{i}] has {count} items, but tensors[0] {counts[0]}")
            if place != places[0]:
                raise InvalidError(f"tensors[{i}] is on {place}, but tensors[0] on {places[0]}")
        return self.raw_pool(
            planes,
            place="host" if arrays[0].device is None else "device",
            items=counts[0],
            device=arrays[0].device,
            pin=pin,
            read_only=read_only or any(array.read_only for array in arrays),
            keep=[array.owner for array in arrays],
        )

    def raw_pool(
        self,
        planes: Iterable[Plane],
        *,
        place: Literal["host", "device"],
        items: int,
        device: int | None = None,
        pin: bool = False,
        read_only: bool = False,
        keep: object = None,
    ) -> Pool:
        """Borrow memory by its addresses. `keep` is held for as long as the pool uses it."""
        choice("place", place, PLACES[:2])
        flags = (_PIN if pin else 0) | (_READ_ONLY if read_only else 0)
        listed = _listed("planes", planes, "a list of kvferry.Plane")
        return self._make_pool(place, listed, items, flags, device, wraps=True, keep=keep)

    def host_pool(
        self,
        like: Like,
        items: int,
        *,
        device: int | None = None,
        initial_items: int | None = None,
        packed: Packing | None = None,
    ) -> Pool:
        """Allocate zeroed host memory, pinned for `device` where there is an accelerator.

        With `initial_items`, only those are pinned now and the rest in the background. Every item
        can be used at once. `packed` names the type of the values, which then travel packed.
        """
        flags, initial = (0, 0) if initial_items is None else (_GROW, initial_items)
        return self._make_pool(
            "host", _planes_like(like), items, flags, device, initial=initial, packed=packed
        )

    def device_pool(self, like: Like, items: int, *, device: int | None = None) -> Pool:
        """Allocate device memory."""
        return self._make_pool("device", _planes_like(like), items, 0, device)

    def file_pool(
        self,
        path: Path | Iterable[Path],
        like: Like,
        items: int,
        *,
        read_only: bool = False,
        direct: bool | None = None,
        packed: Packing | None = None,
    ) -> Pool:
        """Create a file, or open it with its contents. Several paths stripe the items.

        `direct` forces O_DIRECT wherever it works, or forces the page cache. `packed` is as for
        a host_pool.
        """
        is_one = isinstance(path, str | bytes | os.PathLike)
        paths = tuple(map(_encode, [path] if is_one else _listed("path", path, "a file name")))
        flags = _READ_ONLY if read_only else 0
        if direct is not None:
            flags |= _DIRECT if direct else _BUFFERED
        return self._make_pool(
            "file", _planes_like(like), items, flags, None, paths=paths, packed=packed
        )

    def _make_pool(
        self,
        place: Place,
        planes: Sequence[Plane] | bytes,
        items: int,
        flags: int,
        device: int | None,
        *,
        wraps: bool = False,
        initial: int = 0,
        packed: Packing | None = None,
        paths: tuple[bytes, ...] = (),
        keep: object = None,
    ) -> Pool:
        if not isinstance(planes, bytes):
            planes = b"".join([_pack(plane, i) for i, plane in enumerate(planes)])
        pool = Pool._make(
            self,
            wraps,
            PLACES.index(place),
            -1 if device is None else unsigned("device", device, 31),
            unsigned("items", items),
            planes,
            flags,
            unsigned("initial_items", initial),
            0 if packed is None else 1 + choice("packed", packed, PACKINGS),
            paths,
            keep,
        )
        pool._owns_memory = not wraps and place != "file"
        if not wraps and place == "device":  # DLPack has no number for other devices
            pool._owns_memory = self.info().accelerator == "cuda"
        return pool

    def info(self) -> ContextInfo:
        """What this machine offers, and why the rest is unavailable."""
        accelerator, *fields = self._info()
        name = _ACCELERATORS[accelerator]
        return ContextInfo(None if name == "none" else name, *fields)

    def device_info(self, device: int = 0) -> DeviceInfo:
        name, memory, cores, architecture, node = self._device_info(unsigned("device", device, 31))
        return DeviceInfo(name, memory, cores, architecture, none_if_negative(node))

    def address_info(self, address: int) -> AddressInfo:
        """Where an address lives."""
        place, device, pinned = self._address_info(unsigned("address", address))
        return AddressInfo(PLACES[place], none_if_negative(device), bool(pinned))

    def path_info(self, path: Path, *, cufile: bool = False) -> PathInfo:
        """Probe a directory, or the directory of a file, with real I/O on a temporary file.

        `cufile` also starts cuFile, and asks whether it accepts the file.
        """
        fields = self._path_info(_encode(path), _PATH_CUFILE if cufile else 0)
        name, free, alignment, preallocates, io, no_cufile = fields
        return PathInfo(
            name, free, alignment, bool(preallocates), io, os.fsdecode(no_cufile) or None
        )
