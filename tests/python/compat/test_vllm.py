"""The calls of vLLM and vllm-ascend."""

import gc
import sys
from types import SimpleNamespace

import pytest
import torch

from driver import Driver
from kvferry import compat
from kvferry.compat import vllm, vllm_ascend
from tensor_rig import assert_equal, noise, on_device, pinned

H2D, D2H, D2D = vllm_ascend.DIRECTION_H2D, vllm_ascend.DIRECTION_D2H, vllm_ascend.DIRECTION_D2D
PLACES = {H2D: (pinned, on_device), D2H: (on_device, pinned), D2D: (on_device, on_device)}
SRC_IDS, DST_IDS = [5, 0, 1, 5], [2, 3, 4, 0]

engines = pytest.mark.parametrize("engine", [vllm, vllm_ascend], ids=["vllm", "ascend"])
directions = pytest.mark.parametrize("direction", PLACES, ids=["h2d", "d2h", "d2d"])


def build(engine, src, dst, direction=H2D):
    if engine is vllm_ascend:
        return engine.build_params(src_caches=src, dst_caches=dst, direction=direction)
    order = vllm.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
    return engine.build_params(src, dst, SimpleNamespace(cuda_stream=0), src_access_order=order)


def test_the_constants():
    assert (H2D, D2H, D2D) == (0, 1, 2)
    assert (vllm.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM, vllm.CU_MEMCPY_SRC_ACCESS_ORDER_ANY) == (1, 3)


VIEWS = {
    "whole": lambda cache: cache,
    "padded": lambda cache: cache[:, :1],
    "permuted": lambda cache: cache.permute(0, 3, 1, 2),
}


@engines
@directions
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_copy_blocks(engine, direction, view):
    shapes = {"k": (2, 4, 64), "state": (3, 5, 13)}
    source = {name: noise(6, *shape) for name, shape in shapes.items()}
    expected = {name: noise(5, *shape) for name, shape in shapes.items()}
    src = {name: view(PLACES[direction][0](cache)) for name, cache in source.items()}
    dst = {name: PLACES[direction][1](cache) for name, cache in expected.items()}
    params = build(engine, src, {name: view(cache) for name, cache in dst.items()}, direction)
    del src
    engine.copy_blocks([], [], params)
    engine.copy_blocks(src_block_ids=SRC_IDS, dst_block_ids=DST_IDS, params=params)
    for name in shapes:
        view(expected[name])[DST_IDS] = view(source[name])[SRC_IDS]
        assert_equal(dst[name], expected[name])


@engines
@pytest.mark.parametrize(("src_ids", "dst_ids"), [([0, 6], [0, 1]), ([0], [-1]), ([0, 1], [2, 2])])
def test_bad_blocks_move_nothing(engine, src_ids, dst_ids):
    before = noise(5, 8)
    dst = on_device(before)
    params = build(engine, {"k": pinned(noise(6, 8))}, {"k": dst})
    with pytest.raises(RuntimeError, match=r"^copy_blocks: "):
        engine.copy_blocks(src_ids, dst_ids, params)
    with pytest.raises(RuntimeError if engine is vllm else AssertionError, match=r"\b2\b"):
        engine.copy_blocks([], [1, 2], params)
    assert_equal(dst, before)


@engines
def test_caches_must_match(engine):
    with pytest.raises(AssertionError, match=r"\['k', 'v'\], not \['v', 'k'\]"):
        build(engine, dict.fromkeys("kv", noise(2, 8)), dict.fromkeys("vk", noise(2, 8)))
    with pytest.raises(AssertionError, match="blocks of k differ in size"):
        build(engine, {"k": noise(2, 8)}, {"k": noise(2, 9)})


def test_a_direction_must_be_one_of_the_three():
    with pytest.raises(RuntimeError, match="not 3"):
        build(vllm_ascend, {"k": noise(2, 8)}, {"k": noise(2, 8)}, 3)


@pytest.mark.gpu
def test_a_direction_must_be_true():
    host, device = pinned(noise(2, 8)), on_device(noise(2, 8))
    with pytest.raises(RuntimeError, match="is device to host, but the caches are host to device"):
        build(vllm_ascend, {"k": host}, {"k": device}, D2H)
    lists = torch.tensor([[host.data_ptr()], [device.data_ptr()], [8]])
    with pytest.raises(RuntimeError, match="device memory"):
        vllm_ascend.swap_blocks_batch(*lists, D2H)


@pytest.mark.gpu
def test_copy_blocks_uses_the_stream_of_its_params():
    source, before = noise(2, 8), noise(2, 8)
    dst = pinned(before)
    with Driver() as driver:
        stream = driver.stream()
        params = vllm.build_params({"k": on_device(source)}, {"k": dst}, stream)
        vllm.copy_blocks([0], [0], params)
        compat.synchronize()
        gate = driver.gate(stream)
        vllm.copy_blocks([1], [1], params)
        with pytest.raises(TimeoutError):
            compat.synchronize(timeout=0.05)
        assert torch.equal(dst[1], before[1])
        gate.open()
        compat.synchronize()
    assert_equal(dst, source)


@directions
def test_swap_blocks(direction):
    source, expected = noise(6, 3, 11), noise(5 * 33)
    src, dst = PLACES[direction][0](source), PLACES[direction][1](expected)
    mapping = torch.tensor([SRC_IDS, DST_IDS]).T
    vllm.swap_blocks(src=src, dst=dst, block_size_in_bytes=66, block_mapping=mapping)
    vllm.swap_blocks(src, dst, 66, mapping[:0])
    with pytest.raises(RuntimeError, match=r"\b5\b"):
        vllm.swap_blocks(src, dst, 66, mapping.flip(1))
    with pytest.raises(RuntimeError, match=r"must be \[blocks, 2\]"):
        vllm.swap_blocks(src, dst, 66, mapping.T)
    expected.view(5, 3, 11)[DST_IDS] = source[SRC_IDS]
    assert_equal(dst, expected)


def swap_batch(engine, direction, *lists):
    if engine is vllm:
        vllm.swap_blocks_batch(*lists, is_src_access_order_any=direction == H2D)
    else:
        vllm_ascend.swap_blocks_batch(*lists, direction)


@engines
@directions
def test_swap_blocks_batch(engine, direction):
    source, expected = noise(5000, dtype=torch.uint8), noise(6000, dtype=torch.uint8)
    src, dst = PLACES[direction][0](source), PLACES[direction][1](expected)
    spans = torch.tensor([[3, 5990, 10], [900, 1, 4096], [0, 5000, 1], [7, 5500, 0]])
    lists = [spans[:, 0] + src.data_ptr(), spans[:, 1] + dst.data_ptr(), spans[:, 2].clone()]
    with pytest.raises(RuntimeError, match="has 4 entries, but sizes has 3"):
        swap_batch(engine, direction, *lists[:2], lists[2][:3])
    with pytest.raises(RuntimeError, match=r"^swap_blocks_batch: "):
        swap_batch(engine, direction, *lists[:2], -lists[2])
    swap_batch(engine, direction, *[values[:0] for values in lists])
    assert_equal(dst, expected)
    swap_batch(engine, direction, *lists)
    for values in lists:
        values.zero_()
    for start, to, size in spans.tolist():
        expected[to : to + size] = source[start : start + size]
    assert_equal(dst, expected)


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 2, 0], [2, 0, 1]])
def test_a_batch_may_mix_directions(order):
    host_values, device_values = noise(3, 16), noise(4, 16)
    host, device = pinned(host_values), on_device(device_values)
    moves = [(host[0], device[0]), (device[1], host[1]), (device[2], device[3])]
    entries = torch.tensor([[src.data_ptr(), dst.data_ptr(), 32] for src, dst in moves])
    vllm.swap_blocks_batch(*entries[order].T)
    device_values[0], device_values[3] = host_values[0], device_values[2]
    host_values[1] = device_values[1]
    assert_equal(host, host_values)
    assert_equal(device, device_values)


@pytest.mark.parametrize("places", [(pinned, torch.clone), (torch.clone, pinned)])
def test_a_batch_may_mix_pinned_and_pageable_memory(places):
    source, dst = noise(2, 2, 64), on_device(noise(2, 2, 64))
    halves = [place(half) for place, half in zip(places, source, strict=True)]
    rows = [(halves[i][j], dst[i, j]) for i in range(2) for j in (1, 0)]
    vllm.swap_blocks_batch(*torch.tensor([[a.data_ptr(), b.data_ptr(), 128] for a, b in rows]).T)
    assert_equal(dst, source)


def test_an_entry_may_repeat_but_two_may_not_share_a_destination():
    source, expected = noise(2, 16), noise(2, 16)
    src, dst = pinned(source), on_device(expected)
    entries = torch.tensor([[src[i].data_ptr(), dst.data_ptr(), 32] for i in (0, 1, 1)])
    with pytest.raises(RuntimeError, match=r"^swap_blocks_batch: "):
        vllm.swap_blocks_batch(*entries.T)
    assert_equal(dst, expected)
    vllm.swap_blocks_batch(*entries[1:].T)
    expected[0] = source[1]
    assert_equal(dst, expected)


def test_ascend_loads_layers_that_share_their_cache_once():
    source, expected = noise(2, 16), noise(2, 16)
    src, dst = pinned(source), on_device(expected)
    entries = torch.tensor([[src[i].data_ptr(), dst.data_ptr(), 32] for i in (0, 1, 1)])
    with pytest.raises(RuntimeError, match="overlap"):
        vllm_ascend.swap_blocks_batch(*entries.T, H2D)
    vllm_ascend.swap_blocks_batch(*entries[1:].T, H2D)
    expected[0] = source[1]
    assert_equal(dst, expected)


def test_ascends_extension_loads_when_the_operator_is_first_looked_up(monkeypatch, tmp_path):
    package = tmp_path / "vllm_ascend"
    package.mkdir()
    (package / "utils.py").write_text(
        "steps = []\nbootstrap_custom_op_env = lambda: steps.append(1)"
    )
    (package / "vllm_ascend_C.py").write_text(
        "from vllm_ascend.utils import steps\nsteps.append(2)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(vllm_ascend, "require_version", lambda *_: "0.35.0rc1")
    undo = vllm_ascend.install()
    assert "vllm_ascend" not in sys.modules
    assert torch.ops._C_ascend.swap_blocks_batch is vllm_ascend.swap_blocks_batch
    assert sys.modules.pop("vllm_ascend.utils").steps == [1, 2]
    del sys.modules["vllm_ascend"], sys.modules["vllm_ascend.vllm_ascend_C"]
    undo()
    assert not hasattr(torch.ops._C_ascend, "swap_blocks_batch")


def test_the_operator_is_replaced_and_put_back():
    undo = vllm_ascend.install_operator()
    assert torch.ops._C_ascend.swap_blocks_batch is vllm_ascend.swap_blocks_batch
    undo()
    assert not hasattr(torch.ops._C_ascend, "swap_blocks_batch")


@pytest.mark.gpu
def test_a_tensor_is_pinned_until_it_is_unpinned_or_freed():
    def is_pinned(address):
        return compat.context().address_info(address).pinned

    whole = noise(1 << 20)
    tensor = whole[4096:]
    first, last = tensor.data_ptr(), tensor[-1].data_ptr()
    vllm.pin_tensor(tensor)
    assert is_pinned(first)
    assert is_pinned(last)
    with pytest.raises(RuntimeError, match="already pinned"):
        vllm.pin_tensor(tensor)
    vllm.unpin_tensor(tensor)
    assert not is_pinned(first)
    with pytest.raises(RuntimeError, match="has not pinned"):
        vllm.unpin_tensor(tensor)
    vllm.pin_tensor(tensor)
    del tensor
    assert is_pinned(first)
    del whole
    gc.collect()
    assert not is_pinned(first)


def test_only_contiguous_host_memory_is_pinned():
    with pytest.raises(RuntimeError, match="cannot pin"):
        vllm.pin_tensor(noise(4, 4).T)
