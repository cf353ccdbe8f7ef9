"""A whole vLLM runs the manual's first command for LMCache, with a fake forward pass."""

import importlib
import json
import os
import re
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import torch_on_fake
from kvferry import compat
from tensor_rig import on_device

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "tests" / name) for name in ("vllm", "vllm/fake_gpu", "python")]


def documented_config():
    page = (ROOT / "docs/engines/lmcache.md").read_text()
    return json.loads(re.search(r"--kv-transfer-config\s+'([^']+)'", page)[1])


def in_device_memory(layer):
    order = sorted(range(layer.ndim), key=layer.stride, reverse=True)
    return on_device(layer.permute(order).contiguous()).permute(*map(order.index, range(4)))


def start(monkeypatch, folder):
    harness, worker = map(importlib.import_module, ("engine", "fake_worker"))
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        importlib.import_module("lmcache")
    # What LMCache asks of a real worker, beyond what the fake one has.
    group = Mock(is_last_rank=True, rank_in_group=0)
    allocate = worker.allocate_kv_cache
    for target, value in {
        "torch.cuda.current_device": lambda: 0,
        "torch.cuda.device_count": lambda: 1,
        "torch.cuda.set_device": lambda device: None,
        "fake_streams.install": torch_on_fake.enter,
        "fake_streams.compute_stream": torch_on_fake.Stream,
        "fake_worker.FakeWorker.get_supported_kv_cache_layouts": lambda _: ["LBNHC", "LBHNC"],
        "fake_worker.allocate_kv_cache": lambda *how: {
            name: in_device_memory(layer) for name, layer in allocate(*how).items()
        },
        "vllm.distributed.parallel_state._TP": group,
        "vllm.distributed.parallel_state._PP": group,
        "vllm.forward_context._forward_context": SimpleNamespace(attn_metadata={}),
    }.items():
        monkeypatch.setattr(target, value)
    model = harness.write_model(folder / "model")
    return harness.Engine({}, model=str(model), kv_transfer_config=documented_config())


def check(engine):
    """The fake worker checks every byte of every earlier token at each step."""
    prompt = sys.modules["engine"].prompt
    before, tokens = compat.context().counters()["copies"], prompt("first", 10)
    assert (engine.hits(tokens), engine.hits(tokens)) == (0, 10)
    assert compat.context().counters()["copies"] > before
    for name in "abcd":
        engine.add(prompt(name, 10), new_tokens=150)
    requests = list(engine.scheduler.requests.values())
    engine.drain()
    assert any(request.num_preemptions for request in requests)


# LMCache's threads keep a process alive, and its shutdown can abort in ZeroMQ.
try:
    check(start(pytest.MonkeyPatch(), Path(sys.argv[1])))
    print("the prompts came back whole", flush=True)
except BaseException:
    traceback.print_exc()
    os._exit(1)
os._exit(0)
