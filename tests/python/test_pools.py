"""Making pools, their views, and the queries."""

import gc

import numpy as np
import pytest
import torch

import kvferry
from support import OldDlpack, noise


@pytest.mark.parametrize("initial_items", [None, 0, 2])
def test_a_host_pool_is_item_major(ctx, initial_items):
    keys, values = noise(5, 24), noise(5, 7, seed=1)
    cache = ctx.pool([keys, values])
    host = ctx.host_pool(like=cache, items=9, initial_items=initial_items)
    assert (host.place, host.items, host.item_bytes) == ("host", 9, 31)
    assert [plane.item_bytes for plane in host.planes] == [24, 7]
    ctx.copy(host, [8], cache, [3]).wait()
    expected = np.zeros((9, 31), np.uint8)
    expected[8] = np.concatenate([keys[3], values[3]])
    np.testing.assert_array_equal(host.view(), expected)
    np.testing.assert_array_equal(host.view(1), expected[:, 24:])


def from_old_dlpack(view):
    return torch.from_dlpack(OldDlpack(view))


@pytest.mark.parametrize(
    "convert", [np.asarray, np.from_dlpack, torch.from_dlpack, from_old_dlpack]
)
def test_a_view_outlives_its_pool_and_context_and_then_frees_them(ctx, convert):
    host = ctx.host_pool(like=[1 << 20, 64], items=64)
    address = host.planes[0].base
    view = convert(host.view(1))
    view[:] = 7
    assert np.asarray(host.view())[:, -65:].sum() == 7 * 64 * 64
    host.close()
    ctx.close()
    with pytest.raises(kvferry.InvalidError, match="closed"):
        host.view()
    del host
    gc.collect()
    assert (view == 7).all()
    assert is_mapped(address + (32 << 20))
    del view
    assert not is_mapped(address + (32 << 20))


def is_mapped(address):
    with open("/proc/self/maps") as maps:
        ranges = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps]
    return any(start <= address < end for start, end in ranges)


def test_a_pool_over_a_view_of_another(ctx):
    host = ctx.host_pool(like=[16], items=4)
    borrowed = ctx.pool(host.view())
    host.close()
    src, dst = noise(4, 16), np.zeros((4, 16), np.uint8)
    ctx.copy(borrowed, range(4), ctx.pool(src), range(4))
    ctx.copy(ctx.pool(dst), range(4), borrowed, range(4))
    ctx.close()
    np.testing.assert_array_equal(dst, src)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ctx: ctx.host_pool([8], -1), "items must be"),
        (lambda ctx: ctx.host_pool([8], 1.5), "items must be"),
        (lambda ctx: ctx.host_pool([8], 1 << 64), "items must be"),
        (lambda ctx: ctx.host_pool([1 << 30], 1 << 62), "item"),
        (lambda ctx: ctx.host_pool(8, 1), "like must be"),
        (lambda ctx: ctx.host_pool([8], 1).view(1), "has 1 planes"),
        (lambda ctx: ctx.pool(noise(2, 2)).view(), "only a host_pool"),
        (lambda ctx: ctx.raw_pool([kvferry.Plane(base=-1)], place="host", items=1), "base must"),
        (lambda ctx: ctx.raw_pool([(1, 2)], place="host", items=1), "kvferry.Plane"),
        (lambda ctx: ctx.raw_pool([kvferry.Plane()], place="file", items=1), "place must be"),
        (lambda ctx: ctx.file_pool("a\0b", [8], 1), "name of a file"),
        (lambda ctx: ctx.copy(noise(2, 2), [0], None, [0]), "dst must be a kvferry.Pool"),
        (lambda ctx: kvferry.Context(accelerator="gpu"), "accelerator must be"),
        (lambda ctx: kvferry.Context(favor="both"), "favor must be"),
        (lambda ctx: kvferry.Context(cpu_threads=1 << 32), "cpu_threads must be"),
    ],
)
def test_a_bad_argument_is_named(ctx, call, message):
    with pytest.raises(kvferry.InvalidError, match=message):
        call(ctx)


def test_closed_and_foreign_pools_are_refused(ctx):
    pool = ctx.host_pool([8], 2)
    with kvferry.Context(accelerator="none") as other:
        foreign = other.host_pool([8], 2)
        with pytest.raises(kvferry.InvalidError, match="src is a pool of another context"):
            ctx.copy(pool, [0], foreign, [1])
    assert foreign.closed
    with pytest.raises(kvferry.InvalidError, match="context is closed"):
        other.copy(foreign, [0], foreign, [1])
    with pool:
        assert not pool.closed
    pool.close()
    with pytest.raises(kvferry.InvalidError, match="dst is a closed pool"):
        ctx.copy(pool, [0], pool, [1])


def test_a_context_with_no_accelerator_says_so():
    with kvferry.Context(accelerator="none", cpu_threads=1) as ctx:
        info = ctx.info()
        assert (info.accelerator, info.device_count, info.cpu_threads) == (None, 0, 1)
        assert info.no_accelerator
        array = noise(8)
        assert ctx.address_info(array.ctypes.data) == kvferry.AddressInfo(
            place="host", device=None, pinned=False
        )
        for call in (ctx.device_info, lambda: ctx.device_pool([8], 1)):
            with pytest.raises(kvferry.UnavailableError):
                call()
