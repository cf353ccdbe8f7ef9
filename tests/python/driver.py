"""The few calls of the CUDA driver, real or fake, that tests need to hold up a stream."""

import ctypes
import gc
import threading
from ctypes import byref, c_size_t, c_uint64, c_void_p

LIBC = ctypes.CDLL(None)
LEGACY_STREAM = 1

# The CUDA version whose signature each call has here.
VERSIONS = {
    "cuCtxPopCurrent": 4000,
    "cuCtxPushCurrent": 4000,
    "cuCtxSynchronize": 2000,
    "cuDevicePrimaryCtxRelease": 11000,
    "cuDevicePrimaryCtxRetain": 7000,
    "cuEventCreate": 2000,
    "cuEventDestroy": 4000,
    "cuEventElapsedTime": 2000,
    "cuEventQuery": 2000,
    "cuEventRecord": 2000,
    "cuEventSynchronize": 2000,
    "cuInit": 2000,
    "cuLaunchHostFunc": 10000,
    "cuMemsetD8Async": 3020,
    "cuStreamCreate": 2000,
    "cuStreamDestroy": 4000,
    "cuStreamWaitEvent": 3020,
}


class Gate:
    """Holds up a stream until it is opened. It opens by itself rather than hang a test."""

    def __init__(self, driver, stream):
        self.semaphore = (c_uint64 * 8)()
        LIBC.sem_init(self.semaphore, 0, 0)
        driver.call("cuLaunchHostFunc", c_void_p(stream), LIBC.sem_wait, self.semaphore)
        self.timer = threading.Timer(5, self.open)
        self.timer.daemon = True
        self.timer.start()

    def open(self):
        self.timer.cancel()
        LIBC.sem_post(self.semaphore)


class Driver:
    def __enter__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.gates, self.streams = [], []
        context = c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxPushCurrent", context)
        return self

    def __exit__(self, *exception):
        self.open_gates()
        self.call("cuCtxSynchronize")
        for stream in self.streams:
            self.call("cuStreamDestroy", stream)
        self.call("cuCtxPopCurrent", byref(c_void_p()))
        # The real context is left retained, because making it again takes most of a second.
        if hasattr(self.library, "kvf_fake_get"):
            self.call("cuDevicePrimaryCtxRelease", 0)

    def call(self, name, *arguments):
        assert self.status(name, *arguments) == 0, name

    def status(self, name, *arguments):
        address = c_void_p()
        self.library.cuGetProcAddress_v2(
            name.encode(), byref(address), VERSIONS[name], c_uint64(0), None
        )
        return ctypes.CFUNCTYPE(ctypes.c_int)(address.value)(*arguments)

    def stream(self):
        """A new stream that the legacy stream does not wait for."""
        self.streams.append(c_void_p())
        self.call("cuStreamCreate", byref(self.streams[-1]), 1)
        return self.streams[-1].value

    def gate(self, stream):
        # Unpinning an earlier test's garbage would wait for the gate, which this thread opens.
        gc.collect()
        self.gates.append(Gate(self, stream))
        return self.gates[-1]

    def open_gates(self):
        for gate in self.gates:
            gate.open()

    def fill(self, pool, byte, stream):
        start, size = c_uint64(pool.planes[0].base), c_size_t(pool.items * pool.item_bytes)
        self.call("cuMemsetD8Async", start, byte, size, c_void_p(stream))
