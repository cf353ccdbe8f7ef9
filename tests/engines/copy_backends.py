"""Drives the copy back end of a simple CPU offload, which vLLM and vllm-ascend shape alike."""

import time

import torch

from tensor_rig import assert_equal, noise, on_device
from torch_on_fake import Stream


def check_backend(backend, is_store, place_host):
    expected = [{"k": noise(6, 512), "v": noise(6, 66)} for _ in range(2)]
    device = {name: on_device(cache) for name, cache in expected[0].items()}
    host = {name: place_host(cache) for name, cache in expected[1].items()}
    backend.init(device, host, torch.device("cpu"), Stream(), Stream())
    events = []
    backend.launch_copy([4, 0], [1, 5], is_store, 7, events)
    deadline = time.monotonic() + 30
    while not events and time.monotonic() < deadline:
        time.sleep(0.01)
    backend.shutdown()
    assert events[0][0] == 7
    src, dst = expected if is_store else expected[::-1]
    for name in device:
        dst[name][[1, 5]] = src[name][[4, 0]]
        assert_equal(device[name], expected[0][name])
        assert_equal(host[name], expected[1][name])
