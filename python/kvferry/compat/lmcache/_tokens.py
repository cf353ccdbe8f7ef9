"""The transfers that name each token's slot. A negative slot is skipped."""

from collections.abc import Sequence
from typing import Any

from kvferry._arrays import Array, describe, plane_of
from kvferry._errors import InvalidError
from kvferry._pool import Pool
from kvferry._types import PLACES, Plane
from kvferry.compat._cache import Cache, layout_key
from kvferry.compat._runtime import context, drop_in
from kvferry.compat.lmcache._formats import (
    EngineKVFormat,
    Format,
    Geometry,
    format_of,
    goes_to_engine,
)
from kvferry.compat.lmcache._layout import HOST, Pair, Table, layout_of, table_of

_pairs: Cache[Pair] = Cache()


def _head_elements(form: Format, head_size: int, hidden: int) -> int:
    """Of K and V together, where they share a head."""
    if not form.heads_first and not form.splits_heads:
        return hidden
    head = head_size
    # LMCache's kernel takes the size of K alone there, although its connectors pass that of both.
    if form.kv_size == 1 and head_size > 0 and hidden % (2 * head_size) == 0:
        head = 2 * head_size
    if head < 1 or hidden % head or (form.splits_heads and head % 2):
        raise InvalidError(
            f"head_size is {head_size}, which does not divide the {hidden} elements of a token "
            f"into heads of {form.name}"
        )
    return head


def _geometry(
    objects: Array,
    table: Table,
    slots: int,
    format_number: int,
    block_size: int,
    head_size: int,
    block_stride_elems: int,
) -> Geometry:
    if len(objects.shape) != 4:
        raise InvalidError(f"key_value must be [kv, layers, tokens, hidden], not {objects.shape}")
    kv_size, layers, _, hidden = objects.shape
    if format_number == EngineKVFormat.NB_NL_TWO_BS_NH_HS and table.length > 1:
        format_number = EngineKVFormat.NL_X_TWO_NB_BS_NH_HS  # as LMCache's own kernel reads it
    form = format_of(format_number)
    if kv_size == 2 and form.is_fused:  # the default connector sizes objects by the model
        form, hidden = form._replace(splits_heads=True), 2 * hidden
    if kv_size != form.kv_size:
        raise InvalidError(f"key_value.shape[0] is {kv_size}, and {form.name} has {form.kv_size}")
    slots_are_rows = form.outer[-1] == "NB" and form.inner[0] == "BS" and not block_stride_elems
    if block_size == 0 and slots_are_rows:
        block_size = 1
    if block_size < 1 or slots % block_size:
        raise InvalidError(
            f"block_size is {block_size}; {form.name} needs one that divides page_buffer_size "
            f"({slots})"
        )
    head = _head_elements(form, head_size, hidden)
    size = objects.element_bytes
    return Geometry(
        form,
        layers,
        slots // block_size,
        block_size,
        hidden // max(head, 1),
        head * size,
        block_stride_elems * size,
    )


def _all_layers_pair(key_value: Any, table: Table, *sizes: int) -> Pair:
    objects = describe(key_value, "key_value")
    layout = layout_of(_geometry(objects, table, *sizes), table, by_block=False)
    kv_stride, layer_stride, token_stride, element_stride = objects.strides
    if element_stride != objects.element_bytes and objects.shape[3] > 1:
        raise InvalidError(f"the rows of key_value (byte strides {objects.strides}) have gaps")
    place = HOST if objects.device is None else PLACES.index("device")
    rows = Plane(item_stride=token_stride)
    pool = layout.objects(place, objects.address, objects.shape[2], rows, kv_stride, layer_stride)
    return Pair(layout.pool, pool, layout.on_host and place == HOST)


def _move_all_layers(
    key_value: Any, pointers: Any, slot_mapping: Any, direction: Any, skip: int, *sizes: int
) -> None:
    to_engine = goes_to_engine(direction)
    tokens = slot_mapping.numel()
    if key_value.shape[2:3] != (tokens,):
        raise InvalidError(
            f"slot_mapping has {tokens} slots, but key_value, which is [kv, layers, tokens, "
            f"hidden], has shape {tuple(key_value.shape)}"
        )
    if not 0 <= skip <= tokens:
        raise InvalidError(f"skip_prefix_n_tokens is {skip}, and there are {tokens} tokens")
    if skip == tokens:
        return
    table = table_of(pointers)
    key = layout_key(key_value), table.key, sizes
    pair = _pairs.get(key) or _pairs.add(
        key, _all_layers_pair(key_value, table, *sizes), (key_value, *table.tensors)
    )
    slots = slot_mapping[skip:] if skip else slot_mapping
    pair.move(to_engine, slots, range(skip, tokens), True, (key_value, pointers))


@drop_in
def multi_layer_kv_transfer(
    key_value: Any,
    key_value_ptrs: Any,
    slot_mapping: Any,
    paged_memory_device: Any,
    page_buffer_size: int,
    direction: Any,
    engine_kv_format: Any,
    block_size: int = 0,
    head_size: int = 0,
    skip_prefix_n_tokens: int = 0,
    block_stride_elems: int = 0,
) -> None:
    """Between `key_value`, [kv, layers, tokens, hidden], and the slots of every layer."""
    sizes = page_buffer_size, int(engine_kv_format), block_size, head_size, block_stride_elems
    _move_all_layers(
        key_value, key_value_ptrs, slot_mapping, direction, skip_prefix_n_tokens, *sizes
    )


@drop_in
def multi_layer_kv_transfer_unilateral(
    key_value: Any,
    key_value_ptrs: Any,
    slot_mapping: Any,
    paged_memory_device: Any,
    page_buffer_size: int,
    direction: Any,
    engine_kv_format: Any,
) -> None:
    """The same for a cache of [slots, hidden] tensors: every K and then every V, or MLA's one."""
    number = int(engine_kv_format)
    if format_of(number).kv_size == 2:
        number = EngineKVFormat.TWO_X_NL_X_NBBS_NH_HS
    sizes = page_buffer_size, number, 0, 0, 0
    _move_all_layers(key_value, key_value_ptrs, slot_mapping, direction, 0, *sizes)


def _unbind(array: Array, axis: int | None, order: Sequence[int]) -> list[Array]:
    """The slices along `axis`, if there is one, each with the axes in `order`."""
    shape, strides = (tuple(sizes[i] for i in order) for sizes in (array.shape, array.strides))
    starts = [0] if axis is None else [i * array.strides[axis] for i in range(array.shape[axis])]
    return [array._replace(address=array.address + s, shape=shape, strides=strides) for s in starts]


def _pool(arrays: Sequence[Array], name: str, paged: bool) -> Pool:
    planes, counts = zip(*[plane_of(array, name, paged) for array in arrays], strict=True)
    on_host = arrays[0].device is None
    return context().raw_pool(planes, place="host" if on_host else "device", items=min(counts))


def _layer_pair(lmc: Any, token_major: bool, halves: Sequence[Array], paged: bool) -> Pair:
    name = "lmc_key_value_cache"
    objects = describe(lmc, name)
    if len(objects.shape) == 2:
        rows = [objects]
    elif len(objects.shape) == 3:
        rows = _unbind(objects, 1, (0, 2)) if token_major else _unbind(objects, 0, (1, 2))
    else:
        rows = []
    if len(rows) != len(halves):
        wanted = "2, tokens" if not token_major else "tokens, 2"
        raise InvalidError(
            f"{name} must be [{wanted if len(halves) == 2 else 'tokens'}, hidden], "
            f"not {objects.shape}"
        )
    on_host = objects.device is None and halves[0].device is None
    return Pair(_pool(halves, "the engine's cache", paged), _pool(rows, name, False), on_host)


def _halves(tensor: Any, format_number: int, splits_heads: bool) -> tuple[list[Array], bool]:
    """K and V of one layer, each as [blocks, tokens, ...], or as [slots, ...] if not paged."""
    form = format_of(format_number)
    if form.lists != ("NL",) or form.has_scales:
        raise InvalidError(f"{form.name} is not a format of one layer's rows in one tensor")
    paged = "NBBS" not in form.name
    axes = [axis for axis in form.outer + form.inner if paged or axis != "BS"]
    array = describe(tensor, "vllm_key_value_cache")
    if len(array.shape) != len(axes):
        raise InvalidError(f"vllm_key_value_cache has shape {array.shape}, unlike {form.name}")
    splits_heads &= form.is_fused
    if splits_heads and axes[-1] == "CS":
        if array.shape[-1] % 2:
            raise InvalidError(f"a head of {array.shape[-1]} elements is not K and V of one size")
        half, step = array.shape[-1] // 2, array.strides[-1]
        shape, strides = (*array.shape[:-1], 2, half), (*array.strides[:-1], half * step, step)
        array, axes = array._replace(shape=shape, strides=strides), [*axes[:-1], "TWO", "HS"]
    kv_axis = axes.index("TWO") if form.kv_size == 2 or splits_heads else None
    slots = [axes.index(axis) for axis in ("NB", "BS") if axis in axes]
    rest = [i for i in range(len(axes)) if i != kv_axis and i not in slots]
    return _unbind(array, kv_axis, slots + rest), paged


@drop_in
def single_layer_kv_transfer(
    lmc_key_value_cache: Any,
    vllm_key_value_cache: Any,
    slot_mapping: Any,
    direction: Any,
    engine_kv_format: Any,
    token_major: bool = False,
) -> None:
    """The object is [2, tokens, hidden], [tokens, 2, hidden] if `token_major`, or, where the
    format has no K and V axis, [tokens, hidden]."""
    to_engine, tokens = goes_to_engine(direction), slot_mapping.numel()
    if not tokens:
        return
    tensors, number = (lmc_key_value_cache, vllm_key_value_cache), int(engine_kv_format)
    key = layout_key(lmc_key_value_cache), layout_key(vllm_key_value_cache), number, token_major
    pair = _pairs.get(key)
    if pair is None:
        halves = _halves(vllm_key_value_cache, number, lmc_key_value_cache.ndim == 3)
        pair = _pairs.add(key, _layer_pair(lmc_key_value_cache, token_major, *halves), tensors)
    pair.move(to_engine, slot_mapping, range(tokens), True, tensors)


@drop_in
def single_layer_kv_transfer_sgl(
    lmc_key_value_cache: Any,
    sgl_key_cache: Any,
    sgl_value_cache: Any,
    slot_mapping: Any,
    direction: Any,
    token_major: bool = False,
) -> None:
    """The same for K and V in a tensor each, [blocks, block size, heads, head size]."""
    to_engine, tokens = goes_to_engine(direction), slot_mapping.numel()
    if not tokens:
        return
    tensors = lmc_key_value_cache, sgl_key_cache, sgl_value_cache
    key = *map(layout_key, tensors), token_major
    pair = _pairs.get(key)
    if pair is None:
        halves = [
            describe(sgl_key_cache, "sgl_key_cache"),
            describe(sgl_value_cache, "sgl_value_cache"),
        ]
        pair = _pairs.add(key, _layer_pair(lmc_key_value_cache, token_major, halves, True), tensors)
    pair.move(to_engine, slot_mapping, range(tokens), True, tensors)
