"""What the drop-ins share: late errors, the cache of pools, version checks and rebinding."""

import contextlib
import ctypes
import importlib.metadata
import mmap
import sys
import threading
import time
import types
import unittest.mock
import weakref

import pytest
import torch

import kvferry
from driver import Driver
from kvferry import Spans, compat
from kvferry.compat import _runtime, lmcache, sglang, sglang_legacy, trtllm, vllm, vllm_ascend
from kvferry.compat._blocks import has_accelerator
from kvferry.compat._cache import Cache
from kvferry.compat._engines import rebind, require_version
from kvferry.plugins import sglang as sglang_plugin
from kvferry.plugins import vllm as vllm_plugin
from support import HERE, run_python
from tensor_rig import assert_equal, kind, noise, on_device, pinned
from test_fake_driver import FAKE

IDS = torch.tensor([1])


def copy_row(src, dst):
    sglang.transfer_kv_direct([src], [dst], IDS, IDS, 1)


def failed_copy(folder):
    dst = noise(8)
    with open(folder / "empty", "wb+") as file:
        ticket = compat.context().copy_spans(
            Spans("host", [dst.data_ptr()]), Spans("file", [0], file.fileno()), [8], keep=dst
        )
    while not ticket.done:
        time.sleep(0.001)
    return ticket


@pytest.mark.parametrize("call_between", [False, True])
def test_a_late_failure_is_raised_once_by_the_next_call(tmp_path, call_between):
    src, dst = noise(2, 8), torch.zeros(2, 8, dtype=torch.int16)
    ticket = failed_copy(tmp_path)
    if call_between:  # as another thread's, before the call that failed has returned
        copy_row(src, noise(2, 8))
    del ticket
    with pytest.raises(RuntimeError, match="an earlier copy failed") as raised:
        copy_row(src, dst)
    assert isinstance(raised.value.__cause__, kvferry.FileError)
    assert torch.equal(dst[1], src[1])
    copy_row(src, dst)
    compat.synchronize()


@pytest.mark.parametrize("by_synchronize", [False, True])
def test_a_call_that_copies_nothing_keeps_its_result_after_a_failure(tmp_path, by_synchronize):
    src, dst = noise(2, 8), noise(2, 8)
    failed_copy(tmp_path)
    params = vllm.build_params({"k": src}, {"k": dst}, None)
    with pytest.raises(OSError if by_synchronize else RuntimeError, match="end of file"):
        compat.synchronize() if by_synchronize else vllm.copy_blocks([0], [1], params)
    compat.synchronize()


def spans(dst, src):
    return torch.tensor([[src.data_ptr()], [dst.data_ptr()], [src[0].nbytes]])


LOADS = {
    "vllm batch": lambda dst, src: vllm.swap_blocks_batch(*spans(dst, src)),
    "vllm blocks": lambda dst, src: vllm.copy_blocks(
        [0], [0], vllm.build_params({"k": src}, {"k": dst}, None)
    ),
    "vllm-ascend": lambda dst, src: vllm_ascend.swap_blocks_batch(*spans(dst, src), 0),
    "sglang": lambda dst, src: sglang.transfer_kv_direct([src], [dst], IDS - 1, IDS - 1, 1),
    "lmcache": lambda dst, src: lmcache.lmcache_memcpy_async(
        dst.data_ptr(), src.data_ptr(), src[0].nbytes, 0, 0, 1
    ),
    "trtllm": lambda dst, src: trtllm.copy_host_to_device(
        [trtllm.MemToMemTask(dst.data_ptr(), src.data_ptr())], src[0].nbytes, 0
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("engine", LOADS)
def test_a_copy_that_the_driver_refuses_is_raised_by_its_own_call(engine):
    if kind() != "fake":
        pytest.skip("only the fake driver refuses on request")
    fail = ctypes.CDLL("libcuda.so.1").kvf_fake_fail
    fail.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int]
    src, dst = pinned(noise(2, 4096)), on_device(torch.zeros(2, 4096, dtype=torch.int16))
    fail(b"cuMemcpyAsync", 1, 1, 999)
    with pytest.raises(RuntimeError, match="999") as raised:
        LOADS[engine](dst, src)
    assert isinstance(raised.value.__cause__, kvferry.DriverError)
    LOADS[engine](dst, src)
    compat.synchronize()
    assert_equal(dst[0], src[0])


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["synchronize", "unpin", "deregister", "close"])
def test_a_wait_outlasts_every_copy_although_one_has_failed(tmp_path, call):
    source, slab = noise(2, 4096), lmcache.GDSContext()
    dst = torch.frombuffer(mmap.mmap(-1, source.nbytes), dtype=source.dtype).view(source.shape)
    slab.initialize(
        types.SimpleNamespace(file_location=tmp_path, size_in_bytes=1, use_direct_io=False)
    )
    wait = {
        "synchronize": compat.synchronize,
        "unpin": lambda: vllm.unpin_tensor(dst),
        "deregister": lambda: slab.deregister_gpu_buffer(dst),
        "close": slab.close,
    }[call]
    vllm.pin_tensor(dst)
    with Driver() as driver, contextlib.closing(slab):
        stream = driver.stream()
        params = vllm.build_params({"k": on_device(source)}, {"k": dst}, stream)
        vllm.copy_blocks([0], [0], params)
        ticket = failed_copy(tmp_path)
        gate = driver.gate(stream)
        vllm.copy_blocks([1], [1], params)
        del ticket
        threading.Timer(0.2, gate.open).start()
        with pytest.raises(OSError if call == "synchronize" else RuntimeError, match="end"):
            wait()
        assert torch.equal(dst, source)
    assert compat.context().address_info(dst.data_ptr()).pinned == (call != "unpin")


def test_pools_are_made_once_and_hold_no_tensor(monkeypatch):
    made, raw_pool = [], kvferry.Context.raw_pool
    monkeypatch.setattr(
        kvferry.Context, "raw_pool", lambda *a, **k: made.append(1) or raw_pool(*a, **k)
    )
    src, dst = noise(3, 2, 8), noise(3, 2, 8)
    for layer in (0, 0, 1, 0):
        copy_row(src[layer], dst[layer])
    assert len(made) == 4
    storage = weakref.ref(src.untyped_storage())
    del src
    compat.synchronize()
    assert storage() is None


def test_views_of_one_address_are_told_apart():
    src = noise(4, 4)
    views = [
        lambda t: t,
        lambda t: t[:, :2],
        lambda t: t.view(8, 2),
        lambda t: t.T,
        lambda t: t.view(torch.uint8)[:, :4],
        lambda t: t.view(2, 1, 1, 1, 1, 1, 1, 1, 8),
    ]
    dst = torch.zeros_like(src)
    for view in views * 2:
        expected = torch.zeros_like(src)
        view(expected)[1] = view(src)[1]
        copy_row(view(src), view(dst.zero_()))
        assert torch.equal(dst, expected)
    with pytest.raises(RuntimeError, match="float16, but"):
        copy_row(src.view(torch.float16), dst)


def test_an_entry_goes_with_the_storage_of_any_of_its_tensors():
    cache, kept, freed = Cache(), noise(4), noise(4)
    view = freed[1:]
    cache.add("key", "pool", [kept, freed])
    del freed
    assert cache.get("key") == "pool"
    del view
    assert cache.get("key") is None


def test_the_cache_is_bounded():
    cache, tensor = Cache(capacity=8), noise(4)
    for key in range(100):
        cache.add(key, "pool", [tensor])
        assert len(cache) <= 8
    assert cache.get(99) == "pool"


@pytest.mark.gpu
def test_an_address_that_was_pinned_comes_back_pageable():
    memory = noise(2, 4096)
    dst = on_device(noise(2, 4096))

    def tensor_there():
        buffer = (ctypes.c_char * memory.nbytes).from_address(memory.data_ptr())
        return torch.frombuffer(buffer, dtype=memory.dtype).view(memory.shape)

    with kvferry.Context() as other, other.pool(memory, pin=True):
        copy_row(tensor_there(), dst)
        compat.synchronize()
    memory[1] += 1
    sglang.transfer_kv_direct([tensor_there()], [dst], on_device(IDS), IDS, 1)
    assert_equal(dst[1], memory[1])


@pytest.mark.gpu
def test_a_tensor_may_be_dropped_while_it_is_copied():
    source, dst = noise(2, 1 << 20), on_device(noise(2, 1 << 20))
    for place in (torch.clone, pinned):
        copy_row(place(source), dst)
        place(torch.zeros_like(source))
        assert_equal(dst[1], source[1])


def test_addresses_of_an_accelerator_that_kvferry_lacks_are_not_touched(monkeypatch, ctx):
    memory = torch.arange(4)
    low, high, device = memory.data_ptr(), memory[2:].data_ptr(), memory.device
    desc = lmcache.PageBufferShapeDesc()
    desc.kv_size = desc.nl = desc.nb = desc.bs = desc.nh = desc.hs = desc.element_size = 1
    group = lmcache.KernelGroupSpec(low, [high], desc, 1, 3, low, 1)
    lists = torch.tensor([[high], [low], [8]])
    calls = [
        lambda: vllm.swap_blocks_batch(*lists),
        lambda: vllm_ascend.swap_blocks_batch(*lists, 0),
        lambda: lmcache.lmcache_memcpy_async(low, high, 8, 0, 0, 1),
        lambda: lmcache.multi_layer_block_kv_transfer([low], [high], [0], device, 0, desc, 1, 3, 0),
        lambda: lmcache.execute_object_group_transfer(0, device, 1, [group], []),
    ]
    with monkeypatch.context() as patch:
        patch.setattr(_runtime, "_context", ctx)
        patch.setattr(torch.accelerator, "is_available", lambda: True)
        has_accelerator.cache_clear()
        for call in calls:
            with pytest.raises(RuntimeError, match="PyTorch has an accelerator, but kvferry"):
                call()
    assert memory.tolist() == [0, 1, 2, 3]


def test_the_child_of_a_fork_gets_its_own_context():
    script = """
import os, torch
from kvferry.compat.sglang import transfer_kv_direct

src, dst, ids = torch.ones(2, 8), torch.zeros(2, 8), torch.tensor([1])
transfer_kv_direct([src], [dst], ids, ids, 1)
if os.fork():
    os.wait()
else:
    src[1, 0] = 7
    transfer_kv_direct([src], [dst], ids, ids, 1)
print(int(dst[1, 0]), flush=True)
"""
    result = run_python("-c", script)
    assert result.stdout.split() == ["7", "1"], result.stderr


@pytest.fixture
def installed(monkeypatch):
    versions = {}

    def version(name):
        if name not in versions:
            raise importlib.metadata.PackageNotFoundError(name)
        return versions[name]

    monkeypatch.setattr(importlib.metadata, "version", version)
    return versions


@pytest.mark.parametrize("version", ["0.9.0", "0.9.0rc1", "0.10.7.post1", "0.10+cu130"])
def test_versions_that_are_followed(installed, version):
    installed["engine"] = version
    assert require_version("engine", "0.9", "0.10") == version


@pytest.mark.parametrize("version", ["0.8.9", "0.11.0", "0.100", "1.9", "dev"])
def test_another_version_is_named_beside_ours(installed, version):
    installed["engine"] = version
    with pytest.raises(RuntimeError, match=f"engine 0.9 to 0.10, but engine {version} is"):
        require_version("engine", "0.9", "0.10")


@pytest.mark.parametrize("drop_in", [sglang_legacy, vllm, vllm_ascend])
def test_install_needs_its_engine(installed, drop_in):
    with pytest.raises(RuntimeError, match="which is not installed"):
        drop_in.install()


@pytest.mark.parametrize(
    ("register", "variable", "name"),
    [
        (sglang_plugin.register, "SGLANG_PLUGINS", "kvferry"),
        (vllm_plugin.register, "VLLM_PLUGINS", "kvferry"),
        (vllm_plugin.register_ascend, "VLLM_PLUGINS", "kvferry_ascend"),
    ],
)
def test_a_plugin_is_off_until_it_is_listed(installed, monkeypatch, register, variable, name):
    installed.update(dict.fromkeys(["sglang", "vllm", "vllm-ascend"], "0.1.2"))
    factory = "vllm.distributed.kv_transfer.kv_connector.factory"
    monkeypatch.setitem(sys.modules, factory, unittest.mock.Mock())
    monkeypatch.delenv(variable, raising=False)
    register()
    monkeypatch.setenv(variable, f"other,{name}_not")
    register()
    monkeypatch.setenv(variable, f"other, {name}")
    with pytest.raises(RuntimeError, match=r"0\.1\.2 is installed"):
        register()


def test_rebinding_reaches_earlier_imports_and_can_be_undone(monkeypatch):
    modules = {name: types.ModuleType(name) for name in ("engine.ops", "engine.user", "stranger")}
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    ops, user, stranger = modules.values()
    ops.copy = user.alias = stranger.copy = min
    ops.FLAG = user.unrelated = 1
    with pytest.raises(RuntimeError, match="has no absent, so nothing"):
        rebind("engine.ops", {"copy": max, "absent": max})
    assert ops.copy is min
    undo = rebind("engine.ops", {"copy": max, "FLAG": 2})
    assert (ops.copy, user.alias, stranger.copy, ops.FLAG, user.unrelated) == (max, max, min, 2, 1)
    undo()
    assert (ops.copy, user.alias, ops.FLAG) == (min, min, 1)


@pytest.mark.fake_driver
def test_the_drop_ins_pass_against_the_fake_driver():
    environment = {"LD_LIBRARY_PATH": str(FAKE), "KVF_FAKE_ABORT": "1"}
    probe = "import kvferry; print(kvferry.Context().info().no_kernels or '')"
    if no_kernels := run_python("-c", probe, **environment).stdout.strip():
        pytest.skip(no_kernels)
    names = [
        "compat_base",
        "lmcache",
        "lmcache_objects",
        "sglang",
        "sglang_legacy",
        "trtllm",
        "vllm",
    ]
    files = [HERE / "compat" / f"test_{name}.py" for name in names]
    result = run_python("-m", "pytest", "-qs", "-m", "not fake_driver", *files, **environment)
    assert " passed" in result.stdout
    assert "skipped" not in result.stdout
