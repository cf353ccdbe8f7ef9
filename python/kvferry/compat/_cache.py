"""Pools that outlive a call, because engines pass the same memory again and again."""

import os
import weakref
from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")

# A per-layer call takes one entry for each layer of each model in the process.
CAPACITY = 2048


def layout_key(tensor: Any) -> Hashable:
    """Equal for PyTorch tensors that view the same bytes in the same way."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class Cache(Generic[_Value]):
    """Use as `cache.get(key) or cache.add(key, make(), tensors)`, from any thread.

    A pool remembers where its memory is and that it is pinned, so an entry goes as soon as the
    storage of one of its tensors is freed: the next owner of that address gets a new pool. The
    value must not hold those tensors; a copy holds them with `keep`.
    """

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity = capacity
        self._values: dict[Hashable, _Value] = {}
        self._watchers: dict[Hashable, list[object]] = {}
        self.get = self._values.get
        os.register_at_fork(after_in_child=self.clear)

    def add(self, key: Hashable, value: _Value, tensors: Iterable[Any]) -> _Value:
        def forget(_: object) -> None:
            self._discard(key)

        if len(self._values) >= self._capacity:
            for oldest in list(self._values)[: self._capacity // 4 + 1]:
                self._discard(oldest)
        # No lock: the collector can run `forget` on this thread at any point. The caller holds the
        # tensors until both lines are done, and no value is ever left without its watchers.
        watchers: list[object] = [weakref.ref(t.untyped_storage(), forget) for t in tensors]
        self._watchers[key] = watchers
        self._values[key] = value
        if self._watchers.get(key) is not watchers:
            self._values.pop(key, None)
        return value

    def _discard(self, key: Hashable) -> None:
        self._watchers.pop(key, None)
        self._values.pop(key, None)

    def clear(self) -> None:
        self._watchers.clear()
        self._values.clear()

    def __len__(self) -> int:
        return len(self._values)
