"""LMCache's operators on Llama-3.1-8B: pinned objects, and blocks at random in the cache."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import kvferry
from frame import DEVICE, Call, Case, import_peer, noise
from kvferry import compat
from kvferry.compat import lmcache

LAYERS, HEADS, HEAD_SIZE, BLOCK_SIZE, CHUNK = 32, 8, 128, 16, 256
HIDDEN, PIN_CHUNK_BYTES = HEADS * HEAD_SIZE, 64 << 20
TOKEN_BYTES = 2 * LAYERS * HIDDEN * 2

# Makes a request's call from the module with the operators, and the one with their types.
Way = Callable[[Any, Any], Call]


def peer() -> tuple[Any, Any] | None:
    if operators := import_peer("lmcache.cuda_ops"):
        return operators, import_peer("lmcache.lmcache_native")
    operators = import_peer("lmcache.c_ops")
    return (operators, operators) if operators else None


def values(*shape: int, device: str = DEVICE) -> Any:
    return noise(*shape[:-1], 2 * shape[-1], device=device).view(torch.int16)


class Request:
    def __init__(
        self, cache: Any, heads_first: bool, count: int, tokens: int, place: str, loads: bool
    ) -> None:
        """`cache` is [layers, 2, blocks, a block's elements]; there are `count` objects."""
        self.layers, _, self.blocks, _ = cache.shape
        self.count, self.tokens, self.loads = count, tokens, loads
        self.format = 6 if heads_first else 1
        inner = (HEADS, BLOCK_SIZE, HEAD_SIZE) if heads_first else (BLOCK_SIZE, HEADS, HEAD_SIZE)
        self.cache = cache.unflatten(3, inner)
        self.by_token = self.cache.transpose(3, 4) if heads_first else self.cache
        self.pointers = torch.tensor([layer.data_ptr() for layer in cache], device=DEVICE)
        self.objects = values(count, 2, self.layers, tokens, HIDDEN, device=place)
        self.block_ids = torch.randperm(self.blocks, device=DEVICE)[: count * tokens // BLOCK_SIZE]
        offsets = torch.arange(BLOCK_SIZE, device=DEVICE)
        self.slots = (self.block_ids[:, None] * BLOCK_SIZE + offsets).flatten()
        self.name = (
            f"{'load' if loads else 'store'}, {count} x {tokens} tokens x {self.layers} layer"
            + "s" * (self.layers > 1)
            + (", heads first" if heads_first else "")
            + (", on the device" if place == "cuda" else "")
        )

    def clear(self) -> None:
        if self.loads:
            self.cache[:, :, self.block_ids] = 0
        else:
            self.objects.zero_()

    def is_right(self) -> bool:
        in_cache = self.by_token[:, :, self.block_ids].flatten()
        return bool(torch.equal(in_cache, self.objects.to(DEVICE).permute(2, 1, 0, 3, 4).flatten()))

    def enums(self, types: Any) -> tuple[Any, Any]:
        return types.TransferDirection(int(not self.loads)), types.EngineKVFormat(self.format)

    def desc(self, types: Any) -> Any:
        desc = types.PageBufferShapeDesc()
        desc.kv_size, desc.nl, desc.nb, desc.bs = 2, self.layers, self.blocks, BLOCK_SIZE
        desc.nh, desc.hs, desc.element_size, desc.block_stride_elems = HEADS, HEAD_SIZE, 2, 0
        return desc

    def native(self) -> Call:
        ctx = compat.context()
        order = [(kv, layer) for kv in range(2) for layer in range(self.layers)]
        cache = ctx.pool([self.by_token[layer, kv] for kv, layer in order], paged=True)
        objects = ctx.pool([self.objects[:, kv, layer] for kv, layer in order], paged=True)
        sides = (cache, self.slots), (objects, range(len(self.slots)))
        dst, src = sides if self.loads else sides[::-1]
        return functools.partial(ctx.copy, dst[0], dst[1], src[0], src[1])

    def by_indexing(self) -> None:
        shape = (self.layers, 2, -1, *self.by_token.shape[3:])
        rows = self.objects.permute(2, 1, 0, 3, 4)
        if self.loads:
            on_device = rows.to(DEVICE, non_blocking=True)
            self.by_token[:, :, self.block_ids] = on_device.reshape(shape)
        else:
            rows.copy_(self.by_token[:, :, self.block_ids].reshape(rows.shape), non_blocking=True)

    def case(self, call: str, way: Way) -> Case:
        theirs = peer()
        peers = {"LMCache": way(*theirs)} if theirs else {"baseline: indexing": self.by_indexing}
        ours, size = way(lmcache, lmcache), self.objects.nbytes
        return Case(call, self.name, size, ours, peers, self.clear, self.is_right, self.native())


def all_layers(r: Request) -> Case:
    def way(operators: Any, types: Any) -> Call:
        tensors = r.objects[0], r.pointers, r.slots
        sizes = r.cache.device, r.blocks * BLOCK_SIZE, *r.enums(types), BLOCK_SIZE, HEAD_SIZE
        return functools.partial(operators.multi_layer_kv_transfer, *tensors, *sizes)

    return r.case("multi_layer_kv_transfer", way)


def one_layer(r: Request) -> Case:
    def way(operators: Any, types: Any) -> Call:
        tensors = r.objects[0, :, 0], r.cache[0], r.slots
        return functools.partial(operators.single_layer_kv_transfer, *tensors, *r.enums(types))

    return r.case("single_layer_kv_transfer", way)


def blocks(r: Request) -> Case:
    def way(operators: Any, types: Any) -> Call:
        direction, form = r.enums(types)
        sides = r.pointers, [one.data_ptr() for one in r.objects], r.block_ids, r.cache.device
        rest = direction, r.desc(types), r.tokens, form, 0
        return functools.partial(operators.multi_layer_block_kv_transfer, *sides, *rest)

    return r.case("multi_layer_block_kv_transfer", way)


def plan(r: Request) -> Case:
    scratch = torch.empty_like(r.objects[:4], device=DEVICE)
    per_object = r.tokens // BLOCK_SIZE

    def step(operators: Any, first: int) -> Any:
        pairs = list(zip(scratch, r.objects[first:], strict=False))
        sides = [(a.data_ptr(), b.data_ptr())[:: 1 if r.loads else -1] for a, b in pairs]
        staging = [operators.StagingCopy(*side, scratch[0].nbytes, 0) for side in sides]
        launch = operators.LaunchVar(0, first * per_object, len(pairs) * per_object, len(pairs), 0)
        return operators.BatchStep(staging, [launch])

    def way(operators: Any, types: Any) -> Call:
        direction, form = r.enums(types)
        buffers, ids = [one.data_ptr() for one in scratch], r.block_ids
        group = types.KernelGroupSpec(
            r.pointers.data_ptr(), buffers, r.desc(types), r.tokens, form, ids.data_ptr(), len(ids)
        )
        steps = [step(operators, first) for first in range(0, r.count, len(scratch))]
        execute = operators.execute_object_group_transfer
        return lambda: execute(direction, scratch.device, PIN_CHUNK_BYTES, [group], steps)

    return r.case("execute_object_group_transfer", way)


def plain_copy(size: int) -> Case:
    host, device = noise(size, device="cpu"), noise(size)

    def way(operators: Any, types: Any) -> Call:
        arguments = device.data_ptr(), host.data_ptr(), size, types.TransferDirection(0)
        return functools.partial(operators.lmcache_memcpy_async, *arguments, 0, PIN_CHUNK_BYTES)

    theirs, baseline = peer(), functools.partial(device.copy_, host, non_blocking=True)
    spans = kvferry.Spans(None, [device.data_ptr()]), kvferry.Spans(None, [host.data_ptr()])
    return Case(
        "lmcache_memcpy_async",
        f"load, {size >> 10:,} KiB",
        size,
        way(lmcache, lmcache),
        {"LMCache": way(*theirs)} if theirs else {"baseline: copy_": baseline},
        device.zero_,
        lambda: bool(torch.equal(device, host.to(DEVICE))),
        functools.partial(compat.context().copy_spans, *spans, [size]),
    )


def cases(large_bytes: int) -> Iterator[Case]:
    count = max(1, large_bytes // (CHUNK * TOKEN_BYTES))
    cache = values(LAYERS, 2, 2 * count * CHUNK // BLOCK_SIZE, BLOCK_SIZE * HIDDEN)
    yield from map(plain_copy, (64 << 10, large_bytes))
    yield one_layer(Request(cache[:1], False, 1, BLOCK_SIZE, "cpu", True))
    yield one_layer(Request(cache[:1], False, 1, count * CHUNK, DEVICE, True))
    yield all_layers(Request(cache[:1], False, 1, BLOCK_SIZE, "cpu", True))
    yield blocks(Request(cache[:1], False, 1, BLOCK_SIZE, "cpu", True))
    for loads in (True, False):
        yield all_layers(Request(cache, False, 1, CHUNK, "cpu", loads))
        yield all_layers(Request(cache, False, 1, CHUNK, DEVICE, loads))
        yield all_layers(Request(cache, False, 1, count * CHUNK, "cpu", loads))
        for heads_first in (False, True):
            yield blocks(Request(cache, heads_first, 4, count * CHUNK // 4, "cpu", loads))
            yield plan(Request(cache, heads_first, count, CHUNK, "cpu", loads))
