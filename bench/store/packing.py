"""What packing gives a store, on a model's real KV: more blocks in each tier, and faster copies."""

import argparse
import itertools
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import redis

import clients
import kvferry
from timing import Row, race

MIB = 1 << 20
SHAPES = {
    "Llama-3.1-8B": [32768] * 64,
    "Llama-3.1-70B at TP8": [4096] * 160,
    "DeepSeek-V3": [73728] * 61,
}
PROMPT_BLOCKS = 16
PACKINGS: tuple[Any, ...] = ("bf16", None)


class Cache:
    """Blocks of the sample's values, in scattered items of one buffer a plane."""

    def __init__(self, ctx: kvferry.Context, sizes: list[int], total: int, sample: Path) -> None:
        self.ctx, self.sizes, self.block = ctx, sizes, sum(sizes)
        self.count = count = max(total // self.block, 1)
        self.host = ctx.host_pool(sizes, count)
        self.rows = np.asarray(self.host.view()).view(np.uint8)
        self.expected = np.resize(np.fromfile(sample, np.uint8), self.rows.shape)
        self.rows[:] = self.expected
        self.on_gpu = ctx.info().accelerator is not None
        make = ctx.device_pool if self.on_gpu else ctx.host_pool
        memory = make([2 * count * sizes[0]], len(sizes))
        starts = [memory.planes[0].base + i * 2 * count * sizes[0] for i in range(len(sizes))]
        size = sizes[0]
        self.pool = ctx.raw_pool(
            [kvferry.Plane(base=at, item_stride=size, segment_bytes=size) for at in starts],
            place="device" if self.on_gpu else "host",
            items=2 * count,
            keep=memory,
        )
        self.ids = np.array(random.Random(0).sample(range(2 * count), count))
        self._fill()
        self._serials = itertools.count()

    def _fill(self) -> None:
        self.ctx.copy(self.pool, self.ids, self.host, range(self.count)).wait()

    def store(self, packed: Any, **tiers: Any) -> kvferry.Store:
        return kvferry.Store(self.ctx, self.pool, namespace="bench", packed=packed, **tiers)

    def new_keys(self, count: int) -> list[bytes]:
        return [next(self._serials).to_bytes(32, "little") for _ in range(count)]

    def checked_get(self, store: kvferry.Store, keys: list[bytes]) -> Callable[[], None]:
        self.rows[:] = 0
        self._fill()
        store.get(keys, self.pool, self.ids).wait()
        self.ctx.copy(self.host, range(self.count), self.pool, self.ids).wait()
        if not np.array_equal(self.rows, self.expected):
            sys.exit("a get gave the wrong bytes")
        return lambda: store.get(keys, self.pool, self.ids).wait()

    def filled(self, store: kvferry.Store) -> Callable[[], None]:
        keys = self.new_keys(self.count)
        store.put(keys, self.pool, self.ids).wait()
        store.flush()
        return self.checked_get(store, keys)


def _churn(cache: Cache, store: kvferry.Store, blocks: int) -> None:
    for first in range(0, blocks, PROMPT_BLOCKS):
        ids = cache.ids.take(range(first, first + PROMPT_BLOCKS), mode="wrap")
        store.put(cache.new_keys(len(ids)), cache.pool, ids).wait()
    store.flush()


def capacity(ctx: kvferry.Context, options: argparse.Namespace, folder: Path) -> list[Row]:
    """A local tier takes several times what it holds, in short prompts."""
    cache = Cache(ctx, SHAPES["Llama-3.1-8B"], options.io_blocks * 2 * MIB, options.kv_sample)
    raw_blocks = 4 * options.io_blocks
    size = raw_blocks * cache.block
    row: Row = {"case": "capacity", "raw blocks": raw_blocks}
    with cache.store("bf16", host_bytes=size) as store:
        _churn(cache, store, 4 * raw_blocks)
        row["host / raw"] = store.counters()["host_blocks"] / raw_blocks
    with cache.store("bf16", path=folder / "capacity", disk_bytes=size) as store:
        _churn(cache, store, 2 * raw_blocks)
        row["disk / raw"] = store.counters()["disk_blocks"] / raw_blocks
    values, memory = {}, {}
    for packed in PACKINGS:
        with (
            clients.server(options.server) as port,
            cache.store(packed, remote=f"valkey://{clients.HOST}:{port}") as store,
        ):
            cache.filled(store)
            server: Any = redis.Redis(clients.HOST, port)
            values[packed] = sum(server.strlen(name) for name in server.scan_iter())
            memory[packed] = sum(server.memory_usage(name) for name in server.scan_iter())
    row["server / raw, by length"] = values[None] / values["bf16"]
    return [row | {"server / raw, by its memory": memory[None] / memory["bf16"]}]


def copies(ctx: kvferry.Context, options: argparse.Namespace, _: Path) -> list[Row]:
    """A small request too, in which a fixed cost shows."""
    counts = sorted({min(16, options.io_blocks), options.io_blocks})
    return [row for blocks in counts for row in _copies_of(blocks, ctx, options)]


def _copies_of(blocks: int, ctx: kvferry.Context, options: argparse.Namespace) -> list[Row]:
    """Each put has new keys and evicts. The link is one contiguous DMA of the same raw size."""
    cache = Cache(ctx, SHAPES["Llama-3.1-8B"], blocks * 2 * MIB, options.kv_sample)
    total = cache.count * cache.block
    near = (ctx.device_pool if cache.on_gpu else ctx.host_pool)([total], 1)
    far = ctx.host_pool([total], 1)
    rows = []
    for packed in PACKINGS:
        with (
            cache.store(packed, host_bytes=4 * total) as churned,
            cache.store(packed, host_bytes=2 * total) as kept,
        ):
            fresh = iter([cache.new_keys(cache.count) for _ in range(8 * options.turns + 8)])
            methods: dict[str, Callable[[], object]] = {
                "put": lambda: churned.put(next(fresh), cache.pool, cache.ids).wait(),  # noqa: B023
                "link out": lambda: ctx.copy(far, [0], near, [0]).wait(),
                "get": cache.filled(kept),
                "link in": lambda: ctx.copy(near, [0], far, [0]).wait(),
            }
            race(methods, 8)
            times = race(methods, 8 * options.turns)
            cache.filled(churned)
            if churned.counters()["put_blocks"] != (8 * options.turns + 9) * cache.count:
                sys.exit("a put left blocks out")
        row: Row = {"case": "packed copies" if packed else "raw copies", "MiB": total // MIB}
        row |= {f"{name}, GB/s": total / took / 1e9 for name, took in times.items()}
        row["put / link"] = times["link out"] / times["put"]
        rows.append(row | {"get / link": times["link in"] / times["get"]})
    return rows


def disk(ctx: kvferry.Context, options: argparse.Namespace, folder: Path) -> list[Row]:
    rows = []
    for model, sizes in SHAPES.items():
        cache = Cache(ctx, sizes, options.io_blocks * 8 * MIB, options.kv_sample)
        total = cache.count * cache.block
        with (
            cache.store("bf16", path=folder / model / "packed", disk_bytes=2 * total) as packed,
            cache.store(None, path=folder / model / "raw", disk_bytes=total) as raw,
        ):
            times = race({"packed": cache.filled(packed), "raw": cache.filled(raw)}, options.turns)
        row: Row = {"case": f"packed get from disk, {model}"}
        row |= {f"{name}, GB/s": total / took / 1e9 for name, took in times.items()}
        rows.append(row | {"packed / raw": times["raw"] / times["packed"]})
    return rows
