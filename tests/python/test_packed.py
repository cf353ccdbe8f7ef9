"""Packed pools from Python, with no accelerator."""

import numpy as np
import pytest
import torch

import kvferry
from support import run_script

ITEMS = range(6)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.float8_e4m3fn}


def values(packed, seed=0):
    torch.manual_seed(seed)
    return [torch.randn(len(ITEMS), 16, 4, 128).to(DTYPES[packed]) for _ in range(3)]


def same_bits(left, right):
    pairs = zip(left, right, strict=True)
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)


@pytest.mark.parametrize(("packed", "ratio"), [("bf16", 1.42), ("fp16", 1.12), ("fp8", 1.10)])
def test_only_packed_bytes_reach_a_file(ctx, tmp_path, packed, ratio):
    original, restored = values(packed), values(packed, seed=1)
    cache = ctx.pool(original)
    host = ctx.host_pool(like=cache, items=6, packed=packed)
    disk = ctx.file_pool(tmp_path / "kv", like=host, items=6, packed=packed)
    assert (disk.info().packed, disk.item_bytes) == (packed, cache.item_bytes)
    ctx.copy(host, ITEMS, cache, ITEMS)
    ctx.copy(disk, ITEMS[::-1], host, ITEMS)
    for plane in range(3):
        ctx.copy(ctx.pool(restored), ITEMS, disk, ITEMS[::-1], planes=plane).wait()
    assert same_bits(original, restored)
    used = np.count_nonzero(np.fromfile(tmp_path / "kv", np.uint8))
    assert used < 6 * cache.item_bytes / ratio


def test_a_new_process_reads_the_file(ctx, tmp_path):
    array = np.arange(6 * 9000, dtype=np.uint16).reshape(6, -1)
    disk = ctx.file_pool(tmp_path / "kv", like=[18000], items=6, packed="bf16")
    ctx.copy(disk, ITEMS, ctx.pool(array), ITEMS).wait()
    script = """
        import sys, numpy, kvferry
        array = numpy.zeros((6, 9000), numpy.uint16)
        with kvferry.Context(accelerator="none") as ctx:
            disk = ctx.file_pool(sys.argv[1], like=[18000], items=6, packed="bf16", read_only=True)
            ctx.copy(ctx.pool(array), range(6), disk, range(6)).wait()
        print((array.ravel() == numpy.arange(array.size)).all())
    """
    assert run_script(script, tmp_path / "kv").stdout == "True\n"


def test_damage_fails_its_position(ctx, tmp_path):
    cache = ctx.pool(values("bf16"))
    disk = ctx.file_pool(tmp_path / "kv", like=cache, items=6, packed="bf16", direct=False)
    ctx.copy(disk, ITEMS, cache, ITEMS).wait()
    np.memmap(tmp_path / "kv")[4096 + 4 * disk.info().slot_bytes + 1000] ^= 1
    with pytest.raises(kvferry.DamagedError, match="item 4 ") as caught:
        ctx.copy(cache, ITEMS, disk, ITEMS[::-1]).wait()
    assert caught.value.failed == [1]


def test_misuse_is_refused(ctx):
    with pytest.raises(kvferry.InvalidError, match="packed must be one of bf16, fp16, fp8"):
        ctx.host_pool([64], 1, packed=True)
    with pytest.raises(kvferry.InvalidError, match="a packed pool has no views"):
        ctx.host_pool([64], 1, packed="bf16").view()
    assert ctx.host_pool([64], 1).info().packed is None
