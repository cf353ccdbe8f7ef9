"""Keeps the memory of a pool's tensors from being moved or freed while the pool is open.

Holding a tensor is not enough, since a resize gives it other memory and frees the old.
"""

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from kvferry._arrays import is_torch

_WORD = ctypes.sizeof(ctypes.c_void_p)
_STORAGE_BYTES = 72  # of a c10::StorageImpl, which is longer


class _Fields(NamedTuple):
    """Offsets in a c10::StorageImpl."""

    address: int
    resizable: int


@functools.cache
def _find_fields(torch: Any) -> _Fields | None:
    """PyTorch can fix a storage's size only for good, so the flag is found on one of our own."""
    probe = torch.UntypedStorage(12345, device="cpu")
    words = list((ctypes.c_size_t * (_STORAGE_BYTES // _WORD)).from_address(probe._cdata))
    if probe.data_ptr() not in words or probe.nbytes() not in words[:-1]:
        return None
    after_size = (words.index(probe.nbytes()) + 1) * _WORD
    for offset in range(after_size, after_size + _WORD):
        flag = ctypes.c_uint8.from_address(probe._cdata + offset)
        if flag.value == 1:
            flag.value = 0
            is_the_flag = not probe.resizable()
            flag.value = 1
            if is_the_flag:
                return _Fields(words.index(probe.data_ptr()) * _WORD, offset)
    return None


class _FixedSize:
    """While it lives, PyTorch refuses to resize the storage."""

    def __init__(self, storage: Any, fields: _Fields) -> None:
        self._storage = storage
        self._flag = ctypes.c_uint8.from_address(storage._cdata + fields.resizable)
        self._flag.value = 0

    def __del__(self) -> None:
        self._flag.value = 1


_fixed: "weakref.WeakValueDictionary[int, _FixedSize]" = weakref.WeakValueDictionary()


def _leaves(keep: object, depth: int = 2) -> Iterator[Any]:
    if isinstance(keep, list | tuple | dict) and depth:
        for part in keep.values() if isinstance(keep, dict) else keep:
            yield from _leaves(part, depth - 1)
    else:
        yield keep


def guard(keep: object) -> tuple[list[object], list[int]]:
    """For the tensors in `keep`: what the pool must hold, and the words that must not change.

    Those words are the addresses of host storages, which share_memory_() moves without a resize.
    """
    array_type: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
    held: list[object] = [keep]
    storages = {}
    for leaf in _leaves(keep):
        value = leaf
        while isinstance(value, array_type):
            # With a weak reference, not even refcheck=False resizes the array that owns the bytes.
            held.append(weakref.ref(value))
            value = value.base  # a tensor, for its numpy()
        if is_torch(value):
            with contextlib.suppress(RuntimeError):  # a sparse tensor has no storage
                storage = value.untyped_storage()
                storages[storage._cdata] = storage
    words = []
    if storages and (fields := _find_fields(sys.modules["torch"])):
        for key, storage in storages.items():
            if storage.resizable():
                fixed = _fixed[key] = _FixedSize(storage, fields)
                held.append(fixed)
            held += [storage, _fixed.get(key)]
            if storage.device.type == "cpu":
                words.append(key + fields.address)
    return held, words
