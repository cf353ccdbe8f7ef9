"""The slab file of LMCache's GDS tier. It works with or without GPUDirect Storage."""

import enum
import errno
import functools
import os
from typing import Any

from kvferry._arguments import path, switch
from kvferry._errors import InvalidError, logger
from kvferry._types import Io, Spans
from kvferry.compat._prompt_log import log_failures_promptly
from kvferry.compat._runtime import context, drop_in, wait_for_copies

FILE_NAME = "lmcache_gds_slab.bin"
ALIGNMENT = 4096
_IO_OF_BACKEND: dict[str, Io] = {"auto": "auto", "cufile": "cufile"}


class SlabDirection(enum.Enum):
    READ = 1  # from the file to the buffer
    WRITE = 2


def _open(name: str, direct: bool) -> int:
    try:
        return os.open(name, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_DIRECT * direct, 0o600)
    except OSError as error:
        if not direct or error.errno != errno.EINVAL:
            raise
    logger.warning("%r has no direct I/O, so the slab uses the page cache", name)
    return _open(name, direct=False)


def _create(directory: str, size: int, direct: bool) -> int:
    os.makedirs(directory, exist_ok=True)
    fd = _open(os.path.join(directory, FILE_NAME), direct)
    try:
        os.ftruncate(fd, size)
        os.posix_fallocate(fd, 0, size)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # with those, it stays sparse
            os.ftruncate(fd, 0)
            os.close(fd)
            raise
    return fd


class GDSContext:
    """Inert until `initialize`. As in LMCache, a process has one open slab at most."""

    _active: "GDSContext | None" = None

    def __init__(self) -> None:
        self._fd, self._size = -1, 0
        self._io: Io = "auto"

    @property
    def initialized(self) -> bool:
        return GDSContext._active is self

    @drop_in
    def initialize(self, config: Any) -> None:
        """Empty the file in `config.file_location`, and give it `config.size_in_bytes`."""
        if GDSContext._active:
            raise RuntimeError("this process already has an open slab")
        backend = getattr(config, "backend", "auto")
        if backend not in _IO_OF_BACKEND:
            raise ValueError(f"the GDS backend is {backend!r}; kvferry has auto and cufile")
        if config.size_in_bytes < 1:
            raise ValueError(f"size_in_bytes is {config.size_in_bytes}")
        self._io = _IO_OF_BACKEND[backend]
        self._size = -(-config.size_in_bytes // ALIGNMENT) * ALIGNMENT
        directory = path("file_location", config.file_location)
        self._fd = _create(directory, self._size, switch("use_direct_io", config.use_direct_io))
        GDSContext._active = self
        log_failures_promptly()

    def register_gpu_buffer(self, buffer: Any) -> None:
        """Any buffer can be used at once, so there is nothing to do."""

    def deregister_gpu_buffer(self, buffer: Any) -> None:
        """Wait until the buffer can be freed."""
        if self.initialized:
            wait_for_copies()

    @drop_in
    def transfer_async(self, memory_obj: Any, gpu_buffer: Any, direction: Any) -> None:
        """Between the object's place in the slab and the front of the buffer, in stream order."""
        if not self.initialized:
            raise InvalidError("the slab is not open")
        start, size = memory_obj.slab_offset, memory_obj.get_size()
        if not 0 <= start <= self._size - size:
            raise ValueError(f"bytes {start} to {start + size} are outside a slab of {self._size}")
        if size > gpu_buffer.nbytes:
            raise ValueError(
                f"Size mismatch: the object has {size} bytes, and gpu_buffer {gpu_buffer.nbytes}"
            )
        if not gpu_buffer.is_contiguous():
            raise ValueError(f"gpu_buffer is not contiguous: its strides are {gpu_buffer.stride()}")
        slab = Spans("file", (start,), self._fd)
        buffer = Spans("host" if gpu_buffer.is_cpu else "device", (gpu_buffer.data_ptr(),))
        reads = SlabDirection(getattr(direction, "value", direction)) is SlabDirection.READ
        dst, src = (buffer, slab) if reads else (slab, buffer)
        ticket = context().copy_spans(dst, src, (size,), io=self._io, keep=gpu_buffer)
        if gpu_buffer.is_cpu:
            ticket.wait()

    def close(self) -> None:
        """Wait for the transfers and close the file. Then raise their first error, if any."""
        if self.initialized:
            GDSContext._active = None
            try:
                wait_for_copies()
            finally:
                os.close(self._fd)


@functools.cache
def get_gds_context() -> GDSContext:
    return GDSContext()
