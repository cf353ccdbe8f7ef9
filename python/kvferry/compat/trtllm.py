"""The copies of TensorRT-LLM's KV cache manager V2, and two more between device and disk.

Each call enqueues `num_bytes` for every task on a raw stream, and returns CUDA_SUCCESS. A failure
is a RuntimeError, because a CUresult could name neither a file's error nor a bad argument.
"""

import dataclasses
import importlib
import importlib.machinery
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from kvferry._arguments import unsigned
from kvferry._types import Place, Spans
from kvferry.compat._engines import rebind, require_version
from kvferry.compat._prompt_log import log_failures_promptly
from kvferry.compat._runtime import context, drop_in

__all__ = [
    "DiskAddress",
    "DiskToDiskTask",
    "DiskToHostTask",
    "HostToDiskTask",
    "MemToMemTask",
    "copy_device_to_device",
    "copy_device_to_disk",
    "copy_device_to_host",
    "copy_disk_to_device",
    "copy_disk_to_disk",
    "copy_disk_to_host",
    "copy_host_to_device",
    "copy_host_to_disk",
    "copy_host_to_host",
    "get_copier",
    "install",
]

_CUDA_SUCCESS = 0

_Dst = TypeVar("_Dst")
_Src = TypeVar("_Src")


@dataclasses.dataclass(slots=True)
class DiskAddress:
    fd: int
    pos: int


@dataclasses.dataclass(slots=True)
class _Task(Generic[_Dst, _Src]):
    dst: _Dst
    src: _Src


class MemToMemTask(_Task[int, int]):
    __slots__ = ()


class DiskToHostTask(_Task[int, DiskAddress]):
    """Also for a device's address."""

    __slots__ = ()


class HostToDiskTask(_Task[DiskAddress, int]):
    """Also for a device's address."""

    __slots__ = ()


class DiskToDiskTask(_Task[DiskAddress, DiskAddress]):
    __slots__ = ()


class _Copier(Protocol):
    __name__: str

    def __call__(self, tasks: Sequence[Any], num_bytes: int, stream: int) -> int: ...


def _spans(place: Place, addresses: list[Any]) -> Spans:
    if place != "file":
        return Spans(place, addresses)
    log_failures_promptly()
    return Spans(place, [one.pos for one in addresses], [one.fd for one in addresses])


def _copier(src: Place, dst: Place) -> _Copier:
    def copy(tasks: Sequence[Any], num_bytes: int, stream: int) -> int:
        sizes = [unsigned("num_bytes", num_bytes, 63)] * len(tasks)
        dsts, srcs = [task.dst for task in tasks], [task.src for task in tasks]
        context().copy_spans(_spans(dst, dsts), _spans(src, srcs), sizes, stream=int(stream))
        return _CUDA_SUCCESS

    copy.__name__ = copy.__qualname__ = f"copy_{src}_to_{dst}".replace("file", "disk")
    return drop_in(copy)


copy_device_to_device = _copier("device", "device")
copy_host_to_device = _copier("host", "device")
copy_disk_to_device = _copier("file", "device")
copy_device_to_host = _copier("device", "host")
copy_host_to_host = _copier("host", "host")
copy_disk_to_host = _copier("file", "host")
copy_device_to_disk = _copier("device", "file")
copy_host_to_disk = _copier("host", "file")
copy_disk_to_disk = _copier("file", "file")

# By the engine's CacheTier: GPU_MEM, HOST_MEM, DISK.
_BY_TIERS = (
    (copy_device_to_device, copy_host_to_device, copy_disk_to_device),
    (copy_device_to_host, copy_host_to_host, copy_disk_to_host),
    (copy_device_to_disk, copy_host_to_disk, copy_disk_to_disk),
)


def get_copier(dst: int, src: int) -> _Copier:
    """The call for two tiers. It takes any task with `dst` and `src`, so the engine's own too."""
    return _BY_TIERS[dst][src]


_COPY_ENGINE = "tensorrt_llm.runtime.kv_cache_manager_v2._copy_engine"


def install() -> Callable[[], None]:
    """Send the copies of the engine's Python cache manager here, and return the call to undo it.

    Device and disk then take one call instead of two hops through the engine's staging ring.
    """
    version = require_version("tensorrt_llm", "1.2", "1.3")
    advice = "so no name can be replaced; build it with the calls of examples/trtllm_copies.cpp"
    try:
        engine = importlib.import_module(_COPY_ENGINE)
    except ModuleNotFoundError as error:
        if not _COPY_ENGINE.startswith(error.name or "?"):
            raise
        raise RuntimeError(f"tensorrt_llm {version} has no {_COPY_ENGINE}, {advice}") from None
    if isinstance(engine.__loader__, importlib.machinery.ExtensionFileLoader):
        raise RuntimeError(f"tensorrt_llm {version} has a compiled {_COPY_ENGINE}, {advice}")
    copies = [copy for row in _BY_TIERS for copy in row if hasattr(engine, copy.__name__)]
    ours: list[Any] = [
        get_copier,
        DiskAddress,
        MemToMemTask,
        DiskToHostTask,
        HostToDiskTask,
        DiskToDiskTask,
        *copies,
    ]
    return rebind(_COPY_ENGINE, {value.__name__: value for value in ours})
