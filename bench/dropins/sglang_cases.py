"""SGLang's HiCache: scattered pages, stored in one call and loaded in one call a layer."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from frame import DEVICE, Call, Case, import_peer, noise
from kvferry import compat
from kvferry.compat import sglang

# The axes of a host pool: layer, page, token of the page, head, byte.
AXES = {
    "layer_first": "lpthb",
    "page_first": "ptlhb",
    "page_first_direct": "plthb",
    "page_head": "phtlb",
}
MODELS = {"Llama-3.1-8B": (2, 32, 8, 256), "DeepSeek-V3": (1, 61, 1, 1152)}
PAGE, WIDE_QUOTA = 64, 16


class Pools:
    """Twice the pages of a large request, on each side."""

    def __init__(self, model: str, layout: str, large_bytes: int) -> None:
        self.model, self.layout = model, layout
        self.parts, self.layers, self.heads, head = MODELS[model]
        self.row = self.heads * head
        self.large_pages = max(1, large_bytes // (self.parts * self.layers * PAGE * self.row))
        self.pages = 2 * self.large_pages
        sizes = {"l": self.layers, "p": self.pages, "t": PAGE, "h": self.heads, "b": head}
        axes = AXES[layout]
        buffer = noise(self.parts, *[sizes[axis] for axis in axes], device="cpu")
        self.host = list(buffer)
        self.plain = buffer.permute(0, *[1 + axes.index(axis) for axis in "lpthb"])
        self.cache = noise(self.parts, self.layers, self.pages, PAGE, self.heads, head)
        self.device = [list(part) for part in self.cache.flatten(2, 3)]
        self.tables = tables(self.device)
        if layout in ("layer_first", "page_first"):
            self.host_layers = [list(part) for part in self.plain.flatten(2, 3)]
            self.host_tables = tables(self.host_layers)
        if layout == "page_first":
            self.host = list(buffer.flatten(1, 2))
            self.staging = [
                torch.empty_like(pool[: 64 * PAGE], device=DEVICE) for pool in self.host
            ]


def tables(parts: list[list[Any]]) -> list[Any]:
    addresses = [[layer.data_ptr() for layer in part] for part in parts]
    return [torch.tensor(part, dtype=torch.uint64).to(DEVICE) for part in addresses]


@dataclasses.dataclass
class Request:
    pools: Pools
    tokens: int
    layers: range

    def __post_init__(self) -> None:
        self.page_size = min(PAGE, self.tokens)
        starts = [PAGE * torch.randperm(self.pools.pages)[: -(-self.tokens // PAGE)] for _ in "hd"]
        self.host_cpu, self.device_cpu = (
            (first[:, None] + torch.arange(self.page_size)).flatten() for first in starts
        )
        self.host_ids, self.device_ids = self.host_cpu.to(DEVICE), self.device_cpu.to(DEVICE)

    def _picks(self) -> tuple[Any, Any]:
        layers = slice(self.layers.stop)
        ids = (self.host_cpu, self.device_cpu)
        host, device = ((slice(None), layers, i // PAGE, i % PAGE) for i in ids)
        return host, device

    def clear(self, loads: bool) -> None:
        pool = self.pools.cache if loads else self.pools.plain
        pool[self._picks()[loads]] = 0

    def is_right(self) -> bool:
        host, device = self._picks()
        return bool(torch.equal(self.pools.plain[host].to(DEVICE), self.pools.cache[device]))


# Each makes the request with the calls of a module, which is ours or SGLang's.
Way = Callable[..., None]


def one_layer(r: Request, calls: Any, **options: int) -> None:
    p = r.pools
    options |= {"element_dim": p.row, "page_size": r.page_size}
    call = calls.transfer_hicache_one_layer
    call = call if p.parts == 2 else calls.transfer_hicache_one_layer_mla
    for i in r.layers:
        dst, src = [part[i] for part in p.device], [part[i] for part in p.host_layers]
        call(*dst, r.device_ids, *src, r.host_ids, **options)


def all_layer(r: Request, calls: Any, **options: int) -> None:
    p = r.pools
    options |= {"kv_cache_src_stride_bytes": p.row, "kv_cache_dst_stride_bytes": p.row}
    calls.transfer_hicache_all_layer(
        *p.host_tables, r.host_ids, *p.tables, r.device_ids, page_size=r.page_size, **options
    )


def staged(r: Request, calls: Any, **options: int) -> None:
    p = r.pools
    call = calls.transfer_hicache_all_layer_staged_lf_pf
    call = call if p.parts == 2 else calls.transfer_hicache_all_layer_mla_staged_lf_pf
    arguments = (*p.tables, r.device_ids, r.host_cpu, *p.staging, *p.host)
    call(*arguments, page_size=r.page_size, **options)


def per_layer_ph_lf(r: Request, calls: Any, **options: int) -> None:
    p = r.pools
    for i in r.layers:
        pools = (p.host[0], p.device[0][i], p.host[1], p.device[1][i])
        sizes = (p.row, p.layers * p.row, PAGE, p.heads)
        calls.transfer_kv_per_layer_ph_lf(*pools, r.host_ids, r.device_ids, i, *sizes, **options)


def all_layer_lf_ph(r: Request, calls: Any, **options: int) -> None:
    p = r.pools
    pools = (p.tables[0], p.host[0], p.tables[1], p.host[1])
    sizes = (p.row, p.layers * p.row, p.layers, PAGE, p.heads)
    calls.transfer_kv_all_layer_lf_ph(*pools, r.device_ids, r.host_ids, *sizes, **options)


def per_layer_direct(r: Request, calls: Any) -> None:
    for i in r.layers:
        dst = [part[i] for part in r.pools.device]
        calls.transfer_kv_per_layer_direct_pf_lf(
            r.pools.host, dst, r.host_cpu, r.device_cpu, i, PAGE
        )


def all_layer_direct(r: Request, calls: Any) -> None:
    k, v = r.pools.device
    calls.transfer_kv_all_layer_direct_lf_pf(k + v, r.pools.host, r.device_cpu, r.host_cpu, PAGE)


def copy_each_page(r: Request, loads: bool) -> Call:
    p = r.pools
    pages = [(ids[::PAGE] // PAGE).tolist() for ids in (r.host_cpu, r.device_cpu)]
    pairs = [
        (p.plain[part, layer, host], p.cache[part, layer, device])
        for layer in r.layers
        for part in range(p.parts)
        for host, device in zip(*pages, strict=True)
    ]
    dst, src = (list(side) for side in zip(*[x[::-1] if loads else x for x in pairs], strict=True))
    return lambda: torch._foreach_copy_(dst, src, non_blocking=True)


def natively(r: Request, loads: bool, ids: tuple[Any, Any]) -> Call:
    p, ctx = r.pools, compat.context()
    order = [(part, layer) for layer in range(p.layers) for part in range(p.parts)]
    host, device = (
        ctx.pool([side[plane] for plane in (order if loads else sorted(order))], paged=True)
        for side in (p.plain, p.cache)
    )
    if not loads:
        return lambda: ctx.copy(host, ids[0], device, ids[1])
    layers = [range(p.parts * i, p.parts * (i + 1)) for i in r.layers]
    return lambda: [ctx.copy(device, ids[1], host, ids[0], planes=planes) for planes in layers]


def make_case(r: Request, way: Way, name: str, loads: bool) -> Case:
    p, direct = r.pools, "direct" in name
    module = "sglang.kernels.ops.kvcache.hicache" if "hicache" in name else "sgl_kernel.kvcacheio"
    peers: dict[str, Call] = {}
    if peer := import_peer(module):
        peers["SGLang"] = functools.partial(way, r, peer)
        if not direct:
            wide = functools.partial(way, r, peer, block_quota=WIDE_QUOTA)
            peers[f"SGLang, {WIDE_QUOTA} blocks"] = wide
    elif direct:
        peers["baseline: one memcpy a page"] = copy_each_page(r, loads)
    host_ids = r.host_cpu if direct or way is staged else r.host_ids
    layers = f"{len(r.layers)} layer{'s' if len(r.layers) > 1 else ''}"
    return Case(
        call=name,
        request=f"{p.model}, {p.layout}, {r.tokens} x {layers}",
        bytes=r.tokens * len(r.layers) * p.parts * p.row,
        ours=functools.partial(way, r, sglang),
        peers=peers,
        clear=functools.partial(r.clear, loads),
        is_right=r.is_right,
        native=natively(r, loads, (host_ids, r.device_cpu if direct else r.device_ids)),
    )


# For each model and layout: the call that loads, and the one that stores.
CALLS: dict[tuple[str, str], list[tuple[Way, str]]] = {
    ("Llama-3.1-8B", "layer_first"): [
        (one_layer, "transfer_hicache_one_layer"),
        (all_layer, "transfer_hicache_all_layer"),
    ],
    ("Llama-3.1-8B", "page_first"): [
        (one_layer, "transfer_hicache_one_layer"),
        (staged, "transfer_hicache_all_layer_staged_lf_pf"),
    ],
    ("DeepSeek-V3", "page_first"): [
        (one_layer, "transfer_hicache_one_layer_mla"),
        (staged, "transfer_hicache_all_layer_mla_staged_lf_pf"),
    ],
    ("Llama-3.1-8B", "page_first_direct"): [
        (per_layer_direct, "transfer_kv_per_layer_direct_pf_lf"),
        (all_layer_direct, "transfer_kv_all_layer_direct_lf_pf"),
    ],
    ("Llama-3.1-8B", "page_head"): [
        (per_layer_ph_lf, "transfer_kv_per_layer_ph_lf"),
        (all_layer_lf_ph, "transfer_kv_all_layer_lf_ph"),
    ],
}


def cases(large_bytes: int) -> Iterator[Case]:
    for (model, layout), (load, store) in CALLS.items():
        pools = Pools(model, layout, large_bytes)
        every, large = range(pools.layers), pools.large_pages * PAGE
        if layout == "layer_first":
            yield make_case(Request(pools, 1, range(1)), *load, loads=True)
        for tokens, layers in ((PAGE, range(1)), (large, every)):
            yield make_case(Request(pools, tokens, layers), *load, loads=True)
        for tokens in (PAGE, large) if DEVICE == "cuda" or "direct" in store[1] else ():
            yield make_case(Request(pools, tokens, every), *store, loads=False)
