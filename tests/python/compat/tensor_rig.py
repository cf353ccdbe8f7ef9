"""PyTorch tensors on the device that there is: a GPU, the fake driver's, or else just the CPU."""

import ctypes
import functools

import torch

from kvferry import compat

_device_addresses = {}  # by the address of the bytes that the fake keeps for them


class OnFakeDevice(torch.Tensor):
    """Computes on the fake's bytes, and shows the device address, which the CPU cannot touch."""

    def _base(self):
        return _device_addresses.get(self.untyped_storage().data_ptr())

    def data_ptr(self):
        start = self._base() or self.untyped_storage().data_ptr()
        return start + self.storage_offset() * self.element_size()

    is_cuda = property(lambda self: self._base() is not None)
    is_cpu = property(lambda self: self._base() is None)
    device = property(lambda self: torch.device("cuda:0" if self.is_cuda else "cpu"))

    def get_device(self):
        return 0 if self.is_cuda else -1


@functools.cache
def kind():
    if compat.context().info().accelerator is None:
        return "cpu"
    return "fake" if hasattr(ctypes.CDLL("libcuda.so.1"), "kvf_fake_get") else "cuda"


class _Allocation:
    def __init__(self, size):
        reach = ctypes.CDLL("libcuda.so.1").kvf_fake_reach
        reach.restype = ctypes.c_void_p
        self.pool = compat.context().device_pool([size], 1)
        address = self.pool.planes[0].base
        self.start = reach(-1, ctypes.c_uint64(address), ctypes.c_uint64(size))
        _device_addresses[self.start] = address

    def __del__(self, addresses=_device_addresses):
        del addresses[self.start]


def _filled(memory, values):
    return memory.view(-1).view(values.dtype).view(values.shape).copy_(values)


def on_device(values):
    if kind() != "fake" or not values.numel():
        return values.to("cuda" if kind() == "cuda" else "cpu", copy=True)
    allocation = _Allocation(values.nbytes)
    memory = (ctypes.c_char * values.nbytes).from_address(allocation.start)
    memory.allocation = allocation
    return _filled(torch.frombuffer(memory, dtype=torch.uint8), values).as_subclass(OnFakeDevice)


def pinned(values):
    if kind() != "fake":
        return values.pin_memory() if kind() == "cuda" else values.clone()
    return _filled(torch.from_dlpack(compat.context().host_pool([values.nbytes], 1).view()), values)


def table(tensors):
    return on_device(torch.tensor([tensor.data_ptr() for tensor in tensors], dtype=torch.uint64))


def read(tensor):
    """Its values once the work so far is over. As an engine would, this waits on the stream."""
    if kind() == "cuda":
        torch.cuda.synchronize()
    elif kind() == "fake":
        compat.synchronize()
    return tensor.as_subclass(torch.Tensor).to("cpu", copy=True)


def noise(*shape, dtype=torch.int16):
    limit = torch.iinfo(dtype).max
    return torch.randint(0, limit, shape, dtype=dtype, generator=noise.generator)


noise.generator = torch.Generator().manual_seed(0)


def assert_equal(tensor, expected):
    torch.testing.assert_close(read(tensor), expected, rtol=0, atol=0)
