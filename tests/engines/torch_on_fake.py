"""Lets an engine's code take the fake driver for a GPU: tensors, pinning, streams and events."""

import contextlib
import types

import torch
from torch.overrides import TorchFunctionMode

from kvferry import Plane, compat
from tensor_rig import on_device, pinned


def _is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class _Placement(TorchFunctionMode):
    def __torch_function__(self, function, kinds, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if function is torch.Tensor.to and any(map(_is_cuda, arguments[1:])):
            return on_device(arguments[0].contiguous())
        if function is torch.Tensor.copy_ and keywords.get("non_blocking"):
            compat.synchronize()  # a GPU would run it after the copies in its stream
        if function is torch.Tensor.pin_memory:
            return pinned(arguments[0])
        if _is_cuda(keywords.get("device")):
            return on_device(function(*arguments, **keywords | {"device": "cpu"}))
        if keywords.pop("pin_memory", False):
            return pinned(function(*arguments, **keywords))
        return function(*arguments, **keywords)


class Stream:
    """Stands for a stream or an event. All work is on the null stream."""

    cuda_stream = 0

    def __init__(self, *arguments, **keywords):
        pass

    record = wait_stream = wait_event = __init__

    def synchronize(self):
        compat.synchronize()

    def query(self):
        compat.synchronize()
        return True

    def elapsed_time(self, end):
        return 1.0


_registrations = {}


def _register(address, size, flags):
    plane = Plane(base=address, segment_bytes=size)
    _registrations[address] = compat.context().raw_pool([plane], place="host", items=1, pin=True)
    return 0


def _unregister(address):
    _registrations.pop(address).close()
    return 0


def enter():
    _Placement().__enter__()
    torch.Event = torch.cuda.Stream = torch.cuda.current_stream = Stream
    torch.cuda.stream = contextlib.nullcontext
    torch.cuda.synchronize = lambda *_: compat.synchronize()
    torch.cuda.cudart = lambda: types.SimpleNamespace(
        cudaHostRegister=_register, cudaHostUnregister=_unregister
    )
