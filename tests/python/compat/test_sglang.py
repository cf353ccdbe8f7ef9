"""Each SGLang call, in its one direction, against plain indexing of the layout's definition."""

import functools

import pytest
import torch

from kvferry import compat
from kvferry.compat import sglang
from tensor_rig import assert_equal, noise, on_device, pinned, read, table

LAYERS, LAYER, HOST_PAGES, DEVICE_PAGES = 3, 1, 7, 5

# The axes of K or V in memory: layer, page, token of the page, head, element.
LAYOUTS = {
    "layer_first": "lpthe",
    "page_first": "ptlhe",
    "page_first_direct": "plthe",
    "page_head": "phtle",
}
# Page size, heads, head size, dtype. The rows have 64, 585 and 2,048 bytes.
GEOMETRIES = [(4, 2, 16, torch.int16), (1, 3, 195, torch.uint8), (16, 8, 128, torch.int16)]


class Cache:
    """A host pool and a device pool as SGLang makes them, and three pages to move."""

    def __init__(self, layout, parts, geometry=GEOMETRIES[0], place_host=pinned):
        self.page, self.heads, head_size, dtype = geometry
        self.axes = LAYOUTS[layout]
        sizes = {"l": LAYERS, "p": HOST_PAGES, "t": self.page, "h": self.heads, "e": head_size}
        self.host_before = noise(parts, *[sizes[axis] for axis in self.axes], dtype=dtype)
        self.buffer = place_host(self.host_before)
        self.host = list(self.buffer)
        if layout in ("layer_first", "page_first"):
            axis = self.axes.index("p")
            self.host = [pool.flatten(axis, axis + 1) for pool in self.host]
            self.host_layers = [list(pool.unbind(1 - axis)) for pool in self.host]
            self.host_tables = [table(layers) for layers in self.host_layers]
        shape = (DEVICE_PAGES * self.page, self.heads, head_size)
        self.device_before = noise(parts, LAYERS, *shape, dtype=dtype)
        self.device = [[on_device(layer) for layer in part] for part in self.device_before]
        self.layer = [part[LAYER] for part in self.device]
        self.tables = [table(part) for part in self.device]
        self.elements = self.heads * head_size
        self.item = self.elements * dtype.itemsize
        self.host_ids, self.device_ids = self.tokens(6, 2, 3), self.tokens(0, 4, 1)
        self.host_ids_there = on_device(self.host_ids)
        self.device_ids_there = on_device(self.device_ids)

    def tokens(self, *pages):
        return (torch.tensor(pages)[:, None] * self.page + torch.arange(self.page)).flatten()

    def check(self, loads, layers):
        host, device = self.host_before.clone(), self.device_before.clone()
        plain = host.permute(0, *[1 + self.axes.index(axis) for axis in "lpthe"])
        pages, offsets = self.host_ids // self.page, self.host_ids % self.page
        for part in range(len(host)):
            for layer in layers:
                if loads:
                    device[part, layer, self.device_ids] = plain[part, layer, pages, offsets]
                else:
                    plain[part, layer, pages, offsets] = device[part, layer, self.device_ids]
        assert_equal(self.buffer, host)
        for part, expected in zip(self.device, device, strict=True):
            assert_equal(torch.stack([read(layer) for layer in part]), expected)


def named(template, tensors):
    """Keywords for K and V, or for the one tensor of MLA."""
    if len(tensors) == 1:
        return {template.replace("_{}", "").replace("{}_", ""): tensors[0]}
    return {template.format(part): tensor for part, tensor in zip("kv", tensors, strict=True)}


def call(name, c, **keywords):
    """`name` has {} where the MLA call has _mla."""
    getattr(sglang, name.format("_mla" if len(c.host) == 1 else ""))(**keywords)


def sides(c, loads, host, device, on_cpu=False):
    """The source, its indices, the destination and its indices."""
    host_ids = c.host_ids if on_cpu else c.host_ids_there
    device_ids = c.device_ids if on_cpu else c.device_ids_there
    return (host, host_ids, device, device_ids) if loads else (device, device_ids, host, host_ids)


def kernel_call(name, c, loads, host, device, src="src_{}", dst="dst_{}", **keywords):
    of, src_indices, to, dst_indices = sides(c, loads, host, device)
    keywords |= {"src_indices": src_indices, "dst_indices": dst_indices, "item_size": c.item}
    call(name, c, **named(src, of), **named(dst, to), **keywords)


def head_sizes(c):
    return {"page_size": c.page, "head_num": c.heads} if c.axes == LAYOUTS["page_head"] else {}


def per_layer(c, loads):
    host = [part[LAYER] for part in c.host_layers]
    kernel_call("transfer_kv_per_layer{}", c, loads, host, c.layer)


def per_layer_from_pages(c, loads):
    name = "transfer_kv_per_layer{}_" + ("ph_lf" if head_sizes(c) else "pf_lf")
    sizes = {"layer_id": LAYER, "src_layout_dim": LAYERS * c.item, **head_sizes(c)}
    kernel_call(name, c, loads, c.host, c.layer, **sizes)


def all_layer(c, loads):
    names = ("src_{}_layers", "dst_{}_layers")
    kernel_call(
        "transfer_kv_all_layer{}", c, loads, c.host_tables, c.tables, *names, num_layers=LAYERS
    )


def all_layer_to_pages(c, loads):
    name = "transfer_kv_all_layer{}_" + ("lf_ph" if head_sizes(c) else "lf_pf")
    sizes = {"num_layers": LAYERS, "dst_layout_dim": LAYERS * c.item, **head_sizes(c)}
    kernel_call(name, c, loads, c.host, c.tables, "src_{}_layers", **sizes)


def direct_call(function, c, loads, host, device, suffix, **keywords):
    of, src_indices, to, dst_indices = sides(c, loads, host, device, on_cpu=True)
    keywords |= {f"src_{suffix}": of, f"dst_{suffix}": to, "page_size": c.page}
    function(src_indices=src_indices, dst_indices=dst_indices, **keywords)


def flat(parts):
    return [layer for part in parts for layer in part]


def all_direct(c, loads):
    direct_call(sglang.transfer_kv_direct, c, loads, flat(c.host_layers), flat(c.device), "layers")


def per_layer_direct_from_pages(c, loads):
    function = sglang.transfer_kv_per_layer_direct_pf_lf
    direct_call(function, c, loads, c.host, c.layer, "ptrs", layer_id=LAYER)


def all_direct_to_pages(c, loads):
    function = sglang.transfer_kv_all_layer_direct_lf_pf
    direct_call(function, c, loads, c.host, flat(c.device), "ptrs")


def one_layer_jit(c, loads):
    host = [part[LAYER] for part in c.host_layers]
    of, indices_src, to, indices_dst = sides(c, loads, host, c.layer)
    keywords = named("{}_cache_src", of) | named("{}_cache_dst", to)
    keywords |= {"indices_src": indices_src, "indices_dst": indices_dst}
    call("transfer_hicache_one_layer{}", c, element_dim=c.elements, page_size=c.page, **keywords)


def all_layer_jit(c, loads):
    host_stride = c.host_layers[0][0].stride(0) * c.buffer.element_size()
    of, indices_src, to, indices_dst = sides(
        c, loads, (c.host_tables, host_stride), (c.tables, c.item)
    )
    prefix = "cache" if len(c.host) == 1 else "kv_cache"
    keywords = named("{}_ptr_src", of[0]) | named("{}_ptr_dst", to[0])
    keywords |= {f"{prefix}_src_stride_bytes": of[1], f"{prefix}_dst_stride_bytes": to[1]}
    keywords |= {"indices_src": indices_src, "indices_dst": indices_dst}
    size = None if host_stride == c.item else c.item
    call("transfer_hicache_all_layer{}", c, element_size=size, **keywords)


def all_layer_staged(c, loads):
    staging = [on_device(pool[: c.page]) for pool in c.host]
    keywords = named("{}_ptr_src", c.tables) | named("staging_{}", staging)
    keywords |= named("dst_{}", c.host) | {"page_size": c.page}
    keywords |= {"src_indices": c.device_ids_there, "dst_indices": c.host_ids}
    call("transfer_hicache_all_layer{}_staged_lf_pf", c, **keywords)


LOAD, STORE, BOTH = [True], [False], [True, False]
CALLS = [
    (per_layer, "layer_first", BOTH),
    (per_layer_from_pages, "page_first", LOAD),
    (per_layer_from_pages, "page_head", LOAD),
    (all_layer, "layer_first", BOTH),
    (all_layer_to_pages, "page_first", STORE),
    (all_layer_to_pages, "page_head", STORE),
    (all_direct, "layer_first", BOTH),
    (all_direct, "page_first", BOTH),
    (per_layer_direct_from_pages, "page_first_direct", LOAD),
    (all_direct_to_pages, "page_first_direct", STORE),
    (one_layer_jit, "layer_first", BOTH),
    (one_layer_jit, "page_first", BOTH),
    (all_layer_jit, "layer_first", BOTH),
    (all_layer_jit, "page_first", BOTH),
    (all_layer_staged, "page_first", STORE),
]
CASES = [
    pytest.param(
        function,
        layout,
        parts,
        loads,
        id=f"{function.__name__}-{layout}-{('mla', 'mha')[parts - 1]}-{('store', 'load')[loads]}",
        marks=[pytest.mark.gpu] if function.__name__.startswith("all_layer") else [],  # tables
    )
    for function, layout, directions in CALLS
    for parts in ([2] if layout == "page_head" else [1, 2])
    for loads in directions
]


def layers_of(function):
    return range(LAYERS) if function.__name__.startswith("all_") else [LAYER]


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=["64B", "585B", "2KiB"])
@pytest.mark.parametrize(("function", "layout", "parts", "loads"), CASES)
def test_each_call_moves_its_pages_and_nothing_else(function, layout, parts, loads, geometry):
    cache = Cache(layout, parts, geometry)
    function(cache, loads)
    cache.check(loads, layers_of(function))


@pytest.mark.parametrize(("function", "layout", "parts", "loads"), CASES)
def test_no_indices_move_nothing(function, layout, parts, loads):
    cache = Cache(layout, parts)
    for name in ("host_ids", "device_ids", "host_ids_there", "device_ids_there"):
        setattr(cache, name, getattr(cache, name)[:0])
    function(cache, loads)
    cache.check(loads, [])


@pytest.mark.parametrize(("function", "layout", "parts", "loads"), CASES)
def test_unequal_indices_are_refused(function, layout, parts, loads):
    cache = Cache(layout, parts)
    cache.host_ids, cache.host_ids_there = cache.host_ids[4:], cache.host_ids_there[4:]
    with pytest.raises(RuntimeError, match=r"^transfer_\w+: .*\b8\b"):
        function(cache, loads)
    cache.check(loads, [])


@pytest.mark.parametrize("ids_on_device", [False, True])
@pytest.mark.parametrize(
    ("function", "layout", "loads"),
    [
        (all_direct, "layer_first", True),
        (all_direct, "layer_first", False),
        (per_layer_direct_from_pages, "page_first_direct", True),
        (all_direct_to_pages, "page_first_direct", False),
    ],
)
def test_the_direct_calls_take_pageable_memory(function, layout, loads, ids_on_device):
    cache = Cache(layout, 2, place_host=torch.clone)
    device_ids = cache.device_ids
    if ids_on_device:
        cache.device_ids = cache.device_ids_there
    function(cache, loads)
    cache.device_ids = device_ids
    cache.check(loads, layers_of(function))


def test_each_layer_of_one_host_pool_is_told_apart():
    c = Cache("page_first", 1)
    for layer in (2, 0):
        ids = (c.host_ids_there, c.device_ids_there.int() if c.layer[0].is_cpu else c.device_ids)
        sglang.transfer_kv_per_layer_mla_pf_lf(
            c.host[0], c.device[0][layer], *ids, layer, c.item, LAYERS * c.item, 2, 32
        )
    c.check(True, [0, 2])


def test_rows_with_gaps_get_the_right_bytes():
    source, before, ids = noise(6, 24), noise(6, 20), torch.tensor([5, 1])
    src, dst = pinned(source), on_device(before)
    there = on_device(ids)
    sglang.transfer_kv_per_layer_mla(src[:, 4:20], dst[:, :16], there, there, item_size=32)
    before[ids, :16] = source[ids, 4:20]
    assert_equal(dst, before)


@pytest.mark.parametrize("loads", BOTH)
def test_embedding_ranges(loads):
    source, before = noise(10, 33), noise(8, 33)
    src = (pinned if loads else on_device)(source)
    dst = (on_device if loads else pinned)(before)
    sglang.transfer_embedding_ranges_direct(src, dst, [7, 0, 4], [0, 6, 4], [3, 2, 0])
    before[0:3], before[6:8] = source[7:10], source[0:2]
    assert_equal(dst, before)


def test_the_gates_take_any_row():
    assert sglang.can_use_hicache_jit_kernel(element_size=585, page_size=1, block_quota=4)
    assert sglang.can_use_write_back_jit_kernel(element_size=585)
    assert not sglang.can_use_hicache_jit_kernel(element_size=0)


rows = functools.partial(torch.zeros, dtype=torch.int16)
IDS = torch.tensor([0, 1])
mla, pages = sglang.transfer_kv_per_layer_mla, sglang.transfer_kv_per_layer_mla_pf_lf
direct, direct_pages = sglang.transfer_kv_direct, sglang.transfer_kv_per_layer_direct_pf_lf
ranges = sglang.transfer_embedding_ranges_direct
BAD_CALLS = {
    r"\b4\b.*\b4\b": lambda to: mla(rows(4, 8), to, torch.tensor([0, 4]), IDS, 16),
    "-1": lambda to: mla(rows(4, 8), to, IDS, torch.tensor([0, -1]), 16),
    "int32 or int64": lambda to: mla(rows(4, 8), to, IDS.float(), IDS, 16),
    "rows of 24 bytes": lambda to: mla(rows(4, 8), to, IDS, IDS, 24),
    r"strides \(1, 4\)": lambda to: mla(rows(8, 4).T, to, IDS, IDS, 16),
    "positive integer, not 0": lambda to: mla(rows(4, 8), to, IDS, IDS, 0),
    "expected a tensor, not None": lambda to: mla(None, to, IDS, IDS, 16),
    "has 3 layers, but the call is for 3": lambda to: pages(rows(4, 24), to, IDS, IDS, 3, 16, 48),
    "the call is for -1": lambda to: pages(rows(4, 24), to, IDS, IDS, -1, 16, 48),
    "must divide the next": lambda to: sglang.transfer_kv_per_layer_ph_lf(
        rows(4, 8), to, rows(4, 8), to, IDS, IDS, 0, 16, 16, 1, 3
    ),
    "not whole pages of 4": lambda to: direct([rows(4, 8)], [to], IDS, IDS, 4),
    "not whole pages of 0": lambda to: direct([rows(4, 8)], [to], IDS, IDS, 0),
    "float16, but the destination": lambda to: direct([rows(4, 8).half()], [to], IDS, IDS, 1),
    r"\b18\b": lambda to: direct([rows(4, 9)], [to], IDS, IDS, 1),
    "planes": lambda to: direct([rows(4, 8), rows(4, 8)], [to], IDS, IDS, 1),
    "has no tensors": lambda to: direct([], [to], IDS, IDS, 1),
    "not pages of 2 tokens": lambda to: direct_pages([rows(1, 1, 4, 8)], [to], IDS, IDS, 0, 2),
    "2 pools and 1 layers": lambda to: direct_pages([rows(1, 1, 2, 8)] * 2, [to], IDS, IDS, 0, 2),
    "in device memory": lambda to: sglang.transfer_kv_all_layer_mla_lf_pf(
        torch.tensor([8]), to, IDS, IDS, 16, 16, 1
    ),
    "not rows of 5 elements": lambda to: sglang.transfer_hicache_one_layer_mla(
        to, IDS, rows(4, 8), IDS, element_dim=5
    ),
    "2 rows from row 3 are not among": lambda to: ranges(rows(4, 8), to, [0, 3], [0, 2], [1, 2]),
    "has 1 entries, but lengths 2": lambda to: ranges(rows(4, 8), to, [0], [0, 2], [1, 2]),
    "a row of src has 18 bytes": lambda to: ranges(rows(4, 9), to, [0], [0], [1]),
    "must be contiguous": lambda to: ranges(rows(4, 16)[:, :8], to, [0], [0], [1]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named_and_moves_nothing(message):
    before = noise(4, 8)
    to = on_device(before)
    with pytest.raises(RuntimeError, match=message):
        BAD_CALLS[message](to)
    assert_equal(to, before)


@pytest.mark.gpu
def test_a_table_of_another_length_is_refused():
    c = Cache("layer_first", 1)
    ids = (c.device_ids_there, c.host_ids_there)
    with pytest.raises(RuntimeError, match="table of 2 64-bit addresses"):
        sglang.transfer_kv_all_layer_mla(c.tables[0], c.host_tables[0], *ids, c.item, 2)
    with pytest.raises(AssertionError, match="give element_size"):
        sglang.transfer_hicache_all_layer_mla(
            c.host_tables[0],
            ids[1],
            c.tables[0],
            ids[0],
            cache_src_stride_bytes=c.item,
            cache_dst_stride_bytes=2 * c.item,
        )


@pytest.mark.gpu
def test_a_table_is_read_anew_by_each_call():
    c = Cache("layer_first", 1)
    tables = c.tables
    c.tables = [table(c.device[0][::-1])]
    all_layer(c, False)
    compat.synchronize()
    c.tables[0].copy_(tables[0])
    all_layer(c, False)
    c.check(False, range(LAYERS))


@pytest.mark.gpu
def test_a_bad_device_index_is_skipped_and_reported():
    source, before = noise(4, 8), noise(4, 8)
    to = on_device(before)
    mla(pinned(source), to, on_device(torch.tensor([2, 4])), on_device(IDS), 16)
    with pytest.raises(IndexError):
        compat.synchronize()
    before[0] = source[2]
    assert_equal(to, before)
