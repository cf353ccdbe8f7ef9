"""The engine's cache and LMCache's objects, as pools whose planes match one to one."""

import array
import ctypes
import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kvferry._arrays import describe
from kvferry._errors import InvalidError
from kvferry._pool import Pool
from kvferry._types import PLACES, PLANE_FIELDS, Plane, plane_words
from kvferry.compat._blocks import has_accelerator
from kvferry.compat._cache import Cache, layout_key
from kvferry.compat._runtime import context
from kvferry.compat.lmcache._formats import SCALE_BYTES, Geometry

ENTRY_BYTES = 8
HOST = PLACES.index("host")


class Table(NamedTuple):
    """The addresses of the engine's tensors, in one of three forms."""

    key: Hashable
    length: int
    on_device: int = 0  # the address of a table that only the copy may read
    bases: Sequence[int] = ()
    tensors: Sequence[Any] = ()


def _flatten(nested: Sequence[Any]) -> Iterator[Any]:
    for entry in nested:
        yield from _flatten(entry) if isinstance(entry, list | tuple) else [entry]


def table_of(value: Any) -> Table:
    """From a tensor or a list of addresses, or from the tensors themselves in nested lists."""
    if not isinstance(value, list | tuple):
        if value.element_size() != ENTRY_BYTES or not value.is_contiguous():
            raise InvalidError("the table of addresses must be a contiguous int64 tensor")
        if value.is_cuda:
            address, length = value.data_ptr(), value.numel()
            return Table((address, length, value.get_device()), length, address)
        value = value.tolist()
    entries = tuple(_flatten(value))
    if not entries:
        raise InvalidError("the table of addresses is empty")
    if isinstance(entries[0], int):
        return Table((entries, context()._address_info(entries[0])), len(entries), 0, entries)
    bases = [tensor.data_ptr() for tensor in entries]
    return Table(tuple(map(layout_key, entries)), len(entries), 0, bases, entries)


def table_at(address: int, geometry: Geometry) -> Table:
    """From the bare address of a table, whose length only the geometry gives."""
    if address <= 0:
        raise InvalidError(f"paged_buffer_ptrs is {address}, which is no address")
    length = geometry.count(geometry.format.lists)
    place, device, _ = context()._address_info(address)
    if place == HOST:
        has_accelerator()
        return table_of(list((ctypes.c_uint64 * length).from_address(address)))
    return Table((address, length, device), length, address)


class Strip(NamedTuple):
    """Columns of an object's rows that are one plane in each layer."""

    column: int
    width: int
    part: int = 0  # which of the layer's tensors holds it
    offset: int = 0  # in a block of that tensor


def _widths(geometry: Geometry, table: Table) -> list[int]:
    """The bytes of a token in each tensor of a layer."""
    parts = table.length // geometry.layers
    if "NP" not in geometry.format.lists or parts <= 1:
        return [geometry.row_bytes]
    if not table.tensors:
        raise InvalidError(
            f"addresses do not give the widths of the planes of {geometry.format.name}; "
            "pass the tensors"
        )
    widths = [tensor.shape[-1] * tensor.element_size() for tensor in table.tensors[:parts]]
    if sum(widths) != geometry.row_bytes:
        raise InvalidError(f"the planes have {widths} bytes, but a token has {geometry.row_bytes}")
    return widths


def _strips(geometry: Geometry, widths: Sequence[int], by_block: bool) -> list[Strip]:
    tokens, head = geometry.block_size, geometry.head_bytes
    if geometry.format.has_scales:
        values = geometry.row_bytes - SCALE_BYTES
        if values < 1:
            raise InvalidError(f"a token has {geometry.row_bytes} bytes, too few for its scale")
        return [Strip(0, values), Strip(values, SCALE_BYTES, offset=tokens * values)]
    if geometry.format.splits_heads:
        return [Strip(0, geometry.row_bytes // 2)]
    if geometry.format.heads_first and by_block:
        # A plane has one level of segments, and turning a block around would take two.
        return [Strip(h * head, head, offset=h * tokens * head) for h in range(geometry.heads)]
    return [Strip(sum(widths[:part]), width, part) for part, width in enumerate(widths)]


def _check_tensor(tensor: Any, name: str, blocks: int, block_bytes: int, step: int) -> None:
    found = describe(tensor, name)
    if step == block_bytes:
        if tensor.is_contiguous() and tensor.numel() * found.element_bytes >= blocks * step:
            return
    elif (
        found.shape[0] >= blocks
        and found.strides[0] == step
        and tensor[0].is_contiguous()
        and tensor[0].numel() * found.element_bytes == block_bytes
    ):
        return
    raise InvalidError(
        f"{name} (shape {found.shape}, byte strides {found.strides}) is not {blocks} blocks of "
        f"{block_bytes} contiguous bytes, {step} bytes apart"
    )


class Layout:
    """The engine's cache as a pool of tokens or of blocks, and the pools of objects to match."""

    def __init__(self, geometry: Geometry, table: Table, by_block: bool) -> None:
        if min(geometry[1:-1]) < 1 or geometry.block_stride < 0:
            raise InvalidError(f"the sizes of the cache must be positive: {geometry}")
        has_accelerator()
        form = geometry.format
        widths = _widths(geometry, table)
        if table.length != (wanted := geometry.count(form.lists, len(widths))):
            raise InvalidError(
                f"{form.name} with {geometry.layers} layers takes {wanted} addresses, "
                f"but the table has {table.length}"
            )
        steps = [geometry.block_stride or geometry.block_size * width for width in widths]
        if min(steps) < geometry.block_size * min(widths):
            raise InvalidError(f"the block stride ({min(steps)} bytes) is less than a block")
        for i, tensor in enumerate(table.tensors):
            block_bytes, step = geometry.block_size * widths[i % len(widths)], steps[i % len(steps)]
            _check_tensor(tensor, f"tensor {i}", geometry.count(form.outer), block_bytes, step)

        self.geometry = geometry
        self.strips = tuple(_strips(geometry, widths, by_block))
        entries, blocks = geometry.steps(form.lists, len(widths)), geometry.steps(form.outer)
        planes = []
        for strip, kv, layer in _plane_order(self.strips, form.kv_size, geometry.layers):
            step = steps[strip.part]
            entry = layer * entries["NL"] + kv * entries["TWO"] + strip.part
            base = (layer * blocks["NL"] + kv * blocks["TWO"]) * step + strip.offset
            base += kv * geometry.head_bytes // 2 if form.splits_heads else 0
            plane = self._plane(strip.width, blocks["NB"] * step, by_block)
            planes.append(
                replace(plane, base=base, base_entry=table.on_device + entry * ENTRY_BYTES)
                if table.on_device
                else replace(plane, base=base + table.bases[entry])
            )
        self.on_host = not table.on_device and context()._address_info(table.bases[0])[0] == HOST
        self.pool = context().raw_pool(
            planes,
            place="host" if self.on_host else "device",
            items=geometry.blocks * (1 if by_block else geometry.block_size),
        )

    def _plane(self, width: int, block_stride: int, by_block: bool) -> Plane:
        tokens, head = self.geometry.block_size, self.geometry.head_bytes
        if by_block:
            return Plane(item_stride=block_stride, segment_bytes=tokens * width)
        form, heads = self.geometry.format, self.geometry.heads
        if form.heads_first or form.splits_heads:
            return Plane(
                page_items=tokens,
                page_stride=block_stride,
                item_stride=head if form.heads_first else heads * head,
                segments=heads,
                segment_bytes=width // heads,
                segment_stride=tokens * head if form.heads_first else head,
            )
        return Plane(
            page_items=tokens, page_stride=block_stride, item_stride=width, segment_bytes=width
        )

    def objects(
        self, place: int, address: int, items: int, shape: Plane, kv_stride: int, layer_stride: int
    ) -> Pool:
        """`shape` is a plane of whole rows, with no base."""
        sizes = self.geometry.format.kv_size, self.geometry.layers
        words = _object_planes(self.strips, *sizes, shape, kv_stride, layer_stride)[:]
        # Engines cycle through thousands of objects, so no Plane is built for each.
        bases = slice(0, None, len(PLANE_FIELDS))
        words[bases] = array.array("Q", [address + offset for offset in words[bases]])
        return context()._make_pool(PLACES[place], words.tobytes(), items, 0, None, wraps=True)


def _plane_order(
    strips: Sequence[Strip], kv_size: int, layers: int
) -> list[tuple[Strip, int, int]]:
    return [(s, kv, layer) for s in strips for kv in range(kv_size) for layer in range(layers)]


@functools.lru_cache(maxsize=256)
def _object_planes(
    strips: tuple[Strip, ...],
    kv_size: int,
    layers: int,
    shape: Plane,
    kv_stride: int,
    layer_stride: int,
) -> "array.array[int]":
    words = array.array("Q")
    for strip, kv, layer in _plane_order(strips, kv_size, layers):
        base = kv * kv_stride + layer * layer_stride + strip.column
        words.extend(plane_words(replace(shape, base=base, segment_bytes=strip.width)))
    return words


_layouts: Cache[Layout] = Cache(capacity=256)


def layout_of(geometry: Geometry, table: Table, by_block: bool) -> Layout:
    key = geometry, table.key, by_block
    return _layouts.get(key) or _layouts.add(key, Layout(geometry, table, by_block), table.tensors)


def _host_list(ids: Any) -> Sequence[int]:
    """Empty for ids on a device, among which the library does not look for repeats."""
    if isinstance(ids, list | tuple):
        return ids
    on_host = getattr(ids, "is_cpu", False)
    return ids.tolist() if on_host and ids.ndim == 1 and not ids.is_floating_point() else []


class Pair(NamedTuple):
    cache: Pool
    objects: Pool
    on_host: bool

    def move(
        self, to_engine: bool, cache_ids: Any, object_ids: range, skip_negative: bool, keep: object
    ) -> None:
        cache, objects, on_host = self
        copy = context().copy
        if to_engine:
            try:
                ticket = copy(
                    cache, cache_ids, objects, object_ids, skip_negative=skip_negative, keep=keep
                )
            except InvalidError:
                # A hybrid model names its null block for each block that it has dropped.
                last = dict(zip(_host_list(cache_ids), object_ids, strict=False))
                if not 0 < len(last) < len(object_ids):
                    raise
                to, of = list(last), list(last.values())
                ticket = copy(cache, to, objects, of, skip_negative=skip_negative, keep=keep)
        else:
            ticket = copy(
                objects, object_ids, cache, cache_ids, skip_negative=skip_negative, keep=keep
            )
        if on_host:  # there is no stream to order the caller's next read
            ticket.wait()
