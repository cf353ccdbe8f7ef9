"""The four calls of sgl-kernel 0.2, whose sizes are in elements."""

import pytest
import torch

from kvferry.compat import sglang_legacy as legacy
from tensor_rig import assert_equal, noise, on_device, pinned

LAYERS, PAGE, ITEM = 3, 2, (2, 37)
SRC_IDS, DST_IDS = torch.tensor([8, 9, 2, 3]), torch.tensor([0, 1, 6, 7])


def transfer(src, dst, backend, all_layers, **changes):
    """`src` and `dst` are K and V, or the one pool of MLA."""
    name = f"transfer_kv_{'all' if all_layers else 'per'}_layer{'_mla' if len(src) == 1 else ''}"
    keywords = {"io_backend": backend, "page_size": PAGE, "item_size": 2 * 37}
    if all_layers:
        keywords["num_layers"] = LAYERS
        keywords |= {"src_layer_offset": src.stride(1), "dst_layer_offset": dst.stride(1)}
    else:
        src, dst = src[:, 1], dst[:, 1]
    tensors = [tensor for pair in zip(src, dst, strict=True) for tensor in pair]
    src_ids = SRC_IDS if backend == "direct" else on_device(SRC_IDS)
    getattr(legacy, name)(*tensors, src_ids, on_device(DST_IDS), **keywords | changes)


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("loads", [True, False])
@pytest.mark.parametrize("all_layers", [False, True])
@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("backend", ["kernel", "direct"])
def test_each_call(backend, parts, all_layers, loads, gaps):
    source, expected = noise(parts, LAYERS, 12, *ITEM), noise(parts, LAYERS, 9, *ITEM)
    src = (pinned if loads else on_device)(source)
    dst = (on_device if loads else pinned)(expected)
    transfer(src[:, :, :10] if gaps else src, dst[:, :, :8] if gaps else dst, backend, all_layers)
    layers = slice(None) if all_layers else slice(1, 2)
    expected[:, layers, DST_IDS] = source[:, layers, SRC_IDS]
    assert_equal(dst, expected)


def test_the_kernel_goes_by_offsets_and_direct_by_shapes():
    source = noise(1, LAYERS, 10, *ITEM)
    for backend, changes in [("kernel", {}), ("direct", {"item_size": 1, "src_layer_offset": 0})]:
        expected = noise(1, LAYERS, 8, *ITEM)
        src, dst = pinned(source), on_device(expected)
        if backend == "kernel":
            changes = {"src_layer_offset": src.stride(1), "dst_layer_offset": dst.stride(1)}
            src, dst = src.flatten(1), dst.flatten(1)
        transfer(src, dst, backend, True, **changes)
        expected[:, :, DST_IDS] = source[:, :, SRC_IDS]
        assert_equal(dst.view(expected.shape), expected)


@pytest.mark.parametrize(
    ("backend", "changes", "error", "message"),
    [
        ("dma", {}, ValueError, "not 'dma'"),
        ("direct", {"num_layers": 4}, RuntimeError, "has 3 layers"),
        ("direct", {"page_size": 3}, RuntimeError, "not whole pages of 3"),
        ("kernel", {"num_layers": 4}, RuntimeError, "is not 4 layers"),
        ("kernel", {"dst_layer_offset": 0}, RuntimeError, "0 elements apart"),
        ("kernel", {"item_size": -8}, RuntimeError, "item_size must be a positive"),
    ],
)
def test_bad_input_moves_nothing(backend, changes, error, message):
    before = noise(1, LAYERS, 8, *ITEM)
    dst = on_device(before)
    with pytest.raises(error, match=message):
        transfer(pinned(noise(1, LAYERS, 10, *ITEM)), dst, backend, True, **changes)
    assert_equal(dst, before)


@pytest.mark.parametrize("backend", ["kernel", "direct"])
def test_dtypes_must_agree(backend):
    src = torch.zeros(1, LAYERS, 10, *ITEM, dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match=r"bfloat16, but the destination torch\.float16"):
        transfer(src, src.half(), backend, False)
