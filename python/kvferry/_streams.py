"""Stream handles. A framework is asked only if the caller has already imported it."""

import enum
import os
import sys
from collections.abc import Callable
from typing import Any, Final

from kvferry._arguments import refusal, unsigned


class NoStream(enum.Enum):
    NO_STREAM = enum.auto()

    def __repr__(self) -> str:
        return "kvferry.NO_STREAM"


NO_STREAM: Final = NoStream.NO_STREAM
"""As `stream`: a copy between host memory and files that waits for no stream."""

NULL_STREAM: Final = 1  # the library takes 0 as no stream

_torch_stream: Callable[[int], int] | None = None


def _forget_torch() -> None:
    global _torch_stream
    _torch_stream = None


os.register_at_fork(after_in_child=_forget_torch)


def _find_torch() -> Callable[[int], int] | None:
    global _torch_stream
    cuda = sys.modules.get("torch.cuda")
    # Another thread may be half-way through the import.
    if cuda is not None and getattr(cuda, "is_initialized", bool)():
        # The raw call saves building a Stream object.
        raw = getattr(sys.modules["torch"]._C, "_cuda_getCurrentRawStream", None)
        _torch_stream = raw or (lambda device: cuda.current_stream(device).cuda_stream)
    return _torch_stream


def current(device: int) -> int:
    """The frameworks' current stream on a device, or on their current one for -1; else 0."""
    stream = 0
    torch_stream = _torch_stream or _find_torch()
    if torch_stream:
        index = device if device >= 0 else sys.modules["torch.cuda"].current_device()
        stream = torch_stream(index) or NULL_STREAM
    elif (npu := sys.modules.get("torch_npu.npu")) and getattr(npu, "is_initialized", bool)():
        return handle(npu.current_stream(device if device >= 0 else None))
    if stream <= NULL_STREAM and "cupy" in sys.modules:
        cupy_stream = getattr(sys.modules.get("cupy.cuda"), "get_current_stream", None)
        if cupy_stream:
            stream = cupy_stream(device).ptr or NULL_STREAM
    return stream


def _of_torch(stream: Any) -> int:
    """torch.Stream, which torch.accelerator gives for a device of any type."""
    kind = stream.device.type
    if kind == "cpu":
        return 0
    if kind == "cuda" and hasattr(stream, "native_handle"):
        return stream.native_handle or NULL_STREAM
    if kind not in ("cuda", "npu"):
        raise refusal("stream", "a stream of CUDA or Ascend", stream)
    fields = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
    return handle(getattr(sys.modules["torch"], kind).Stream(**fields))


def handle(stream: Any) -> int:
    if stream is NO_STREAM:
        return 0
    if hasattr(stream, "cuda_stream"):
        number = stream.cuda_stream
    elif hasattr(stream, "npu_stream"):
        number = stream.npu_stream  # reading it hands torch_npu's queued work to the runtime
    elif hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        _, number = protocol() if callable(protocol) else protocol
    elif hasattr(stream, "stream_id") and hasattr(stream, "device_index"):
        return _of_torch(stream)
    elif hasattr(stream, "native_handle"):
        number = stream.native_handle
    elif hasattr(stream, "ptr") and hasattr(stream, "synchronize"):
        number = stream.ptr
    elif hasattr(stream, "__index__") and not isinstance(stream, bool):
        number = stream
    else:
        raise refusal("stream", "a stream, its handle, None or NO_STREAM", stream)
    return unsigned("stream", number) or NULL_STREAM
