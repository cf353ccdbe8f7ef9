"""The transfer of whole blocks, between the engine's cache and objects given by address."""

import itertools
from collections.abc import Sequence
from typing import Any

from kvferry._errors import InvalidError, RangeError
from kvferry._types import Plane
from kvferry.compat._cache import Cache
from kvferry.compat._runtime import context, drop_in
from kvferry.compat.lmcache._formats import Geometry, format_of, goes_to_engine
from kvferry.compat.lmcache._layout import HOST, Layout, Pair, layout_of, table_of

# An entry can have a plane for each head of each layer.
_pairs: Cache[list[Pair]] = Cache(capacity=512)


def geometry_of(desc: Any, engine_kv_format: Any) -> Geometry:
    form, size = format_of(int(engine_kv_format)), desc.element_size
    if desc.kv_size != form.kv_size:
        raise InvalidError(f"kv_size is {desc.kv_size}, and {form.name} has {form.kv_size}")
    stride = desc.block_stride_elems * size
    return Geometry(form, desc.nl, desc.nb, desc.bs, desc.nh, desc.hs * size, stride)


def object_bytes(geometry: Geometry, chunk_size: int) -> int:
    return geometry.format.kv_size * geometry.layers * chunk_size * geometry.row_bytes


def _pair(layout: Layout, chunk_size: int, place: int, addresses: Sequence[int]) -> Pair:
    """Evenly spaced objects, as one pool with a page for each."""
    geometry = layout.geometry
    row, tokens = geometry.row_bytes, geometry.block_size
    blocks, layer_bytes = chunk_size // tokens, chunk_size * row
    spacing = addresses[1] - addresses[0] if len(addresses) > 1 else 0
    shape = Plane(
        page_items=blocks,
        page_stride=spacing,
        item_stride=tokens * row,
        segments=tokens,
        segment_stride=row,
    )
    strides = geometry.layers * layer_bytes, layer_bytes
    pool = layout.objects(place, addresses[0], blocks * len(addresses), shape, *strides)
    return Pair(layout.pool, pool, layout.on_host and place == HOST)


def _make_pairs(
    layout: Layout, chunk_size: int, addresses: Sequence[int], places: Sequence[Sequence[int]]
) -> list[Pair]:
    if min(addresses) <= 0:
        raise InvalidError(f"an object is at {min(addresses)}, which is no address")
    size = object_bytes(layout.geometry, chunk_size)
    gaps = {after - before - size for before, after in itertools.pairwise(addresses)}
    place = places[0][0]
    # A pool covers its gaps too. On the host they could be pageable, which would slow the copy.
    if len(gaps) == len(set(places)) == 1 and (gaps == {0} or (place != HOST and min(gaps) > 0)):
        try:
            return [_pair(layout, chunk_size, place, addresses)]
        except InvalidError:
            pass  # a gap is not device memory
    return [_pair(layout, chunk_size, p[0], [a]) for a, p in zip(addresses, places, strict=True)]


class BlockMove:
    """A checked transfer, which `run` enqueues."""

    __slots__ = ("_block_ids", "_pairs", "_skip")

    def __init__(
        self, layout: Layout, addresses: Sequence[int], block_ids: Any, chunk_size: int, skip: int
    ) -> None:
        count, tokens = len(block_ids), layout.geometry.block_size
        if not count or chunk_size % tokens or count * tokens != len(addresses) * chunk_size:
            raise InvalidError(
                f"{count} blocks of {tokens} tokens do not fill {len(addresses)} objects of "
                f"{chunk_size} tokens"
            )
        if skip < 0:
            raise InvalidError(f"skip_prefix_n_blocks is {skip}")
        if getattr(block_ids, "is_cpu", False):
            block_ids = block_ids.tolist()
        # The library would find it only after the earlier objects have moved.
        for block in block_ids[skip:] if isinstance(block_ids, list | tuple) else ():
            if not 0 <= block < layout.geometry.blocks:
                raise RangeError(f"a block id is {block}; the cache has {layout.geometry.blocks}")
        places = tuple(map(context()._address_info, addresses))
        key = layout, chunk_size, tuple(addresses), places
        self._pairs = _pairs.get(key) or _pairs.add(key, _make_pairs(*key), ())
        self._block_ids, self._skip = block_ids, skip

    def run(self, to_engine: bool, keep: object = None) -> None:
        ids = self._block_ids
        count = len(ids)
        share = count // len(self._pairs)
        for index, pair in enumerate(self._pairs):
            start = index * share
            first, end = max(start, self._skip), start + share
            if first < end:
                part = ids if end - first == count else ids[first:end]
                pair.move(to_engine, part, range(first - start, share), False, keep)


def _address_of(tensor: Any, size: int) -> int:
    if not tensor.is_contiguous() or tensor.nbytes < size:
        raise InvalidError(
            f"an object must be {size} contiguous bytes, not shape {tuple(tensor.shape)} of "
            f"{tensor.dtype} with strides {tensor.stride()}"
        )
    return int(tensor.data_ptr())


# LMCache reads the annotation of `lmcache_objects_ptrs`, and passes addresses unless it names
# PyTorch's class.
@drop_in
def multi_layer_block_kv_transfer(
    paged_buffer_ptrs_tensor: Any,
    lmcache_objects_ptrs: Sequence[Any],
    block_ids: Any,
    device: Any,
    direction: Any,
    shape_desc: Any,
    lmcache_chunk_size: int,
    engine_kv_format: Any,
    skip_prefix_n_blocks: int,
) -> None:
    """The objects, each [kv, layers, lmcache_chunk_size, hidden], share the ids evenly."""
    to_engine, geometry = goes_to_engine(direction), geometry_of(shape_desc, engine_kv_format)
    layout = layout_of(geometry, table_of(paged_buffer_ptrs_tensor), by_block=True)
    addresses = [
        one
        if isinstance(one, int)
        else _address_of(one, object_bytes(geometry, lmcache_chunk_size))
        for one in lmcache_objects_ptrs
    ]
    move = BlockMove(layout, addresses, block_ids, lmcache_chunk_size, skip_prefix_n_blocks)
    move.run(to_engine, (paged_buffer_ptrs_tensor, *lmcache_objects_ptrs))
