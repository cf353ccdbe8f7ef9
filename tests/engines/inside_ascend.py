"""vLLM's loader rebinds vllm-ascend's calls. The fake CUDA driver stands for the NPU."""

import contextlib
import types

import pytest
import torch
from vllm.plugins import load_general_plugins
from vllm_ascend.simple_kv_offload import copy_backend, npu_mem_ops

from copy_backends import check_backend
from kvferry.compat import vllm_ascend as ours
from signatures import assert_takes_the_same
from tensor_rig import pinned
from torch_on_fake import Stream

THEIRS = {name: getattr(npu_mem_ops, name) for name in ("build_params", "copy_blocks")}
load_general_plugins()


def test_every_call_is_replaced_by_one_with_its_signature():
    for name, theirs in THEIRS.items():
        assert getattr(copy_backend, name) is getattr(ours, name)
        assert_takes_the_same(getattr(ours, name), theirs)


@pytest.mark.parametrize("calls", [{}, THEIRS], ids=["our calls", "theirs over our operator"])
@pytest.mark.parametrize("is_store", [True, False])
def test_the_copy_back_end(is_store, calls, monkeypatch):
    npu = types.SimpleNamespace(
        Event=Stream,
        stream=contextlib.nullcontext,
        set_device=lambda device: None,
        current_stream=lambda *device: types.SimpleNamespace(npu_stream=0),
    )
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    for name, call in calls.items():
        monkeypatch.setattr(copy_backend, name, call)
    check_backend(copy_backend.NPUDmaCopyBackend(), is_store, pinned)
