"""SGLang's layouts. Each is a function of (name of the side, tensors, sizes) that makes a pool.

The tensors are K and V, or the one of MLA. An item is a token, and `layers` are the ones to copy.
"""

from collections.abc import Sequence

from kvferry._errors import InvalidError
from kvferry._pool import Pool
from kvferry._types import Plane
from kvferry.compat._runtime import context
from kvferry.compat._tensors import Tensor, borrow, describe, records, require_positive

# A table does not say where its pools end, so an id is bounded by the address space alone.
_ADDRESS_SPACE = 1 << 48


def _layers(name: str, first: int, count: int, present: int) -> range:
    require_positive(**{"the number of layers": count})
    if first < 0 or first + count > present:
        raise InvalidError(
            f"{name} has {present} layers, but the call is for {first} to {first + count - 1}"
        )
    return range(first, first + count)


def require_whole_pages(indices: Tensor, page_size: int) -> None:
    if page_size < 1 or indices.numel() % page_size:
        raise InvalidError(f"{indices.numel()} indices are not whole pages of {page_size}")


def by_shape(name: str, tensors: Sequence[Tensor]) -> Pool:
    """layer_first, each tensor [tokens, ...]."""
    return borrow(name, tensors)


def by_width(name: str, tensors: Sequence[Tensor], elements: int) -> Pool:
    """layer_first, or one layer's view of page_first, in rows of `elements`."""
    require_positive(element_dim=elements)
    try:
        views = [tensor.view(-1, elements) for tensor in tensors]
    except RuntimeError:
        shapes = " and ".join(map(describe, tensors))
        raise InvalidError(f"{name}, {shapes}, is not rows of {elements} elements") from None
    return borrow(name, views)


def tables(
    name: str, tensors: Sequence[Tensor], layers: int, size: int, stride: int, is_source: int
) -> Pool:
    """Each tensor holds the address of every layer, and is read on the device as the copy runs.

    Where the addresses lead cannot be known here. SGLang uses tables to store, so the source is
    taken for device memory and the destination for pinned; either works for the other.
    """
    require_positive(**{"the number of layers": layers, "the item size": size, "a stride": stride})
    if stride < size:
        raise InvalidError(f"{name} has items of {size} bytes, but a stride of {stride}")
    for table in tensors:
        if table.is_cpu or table.shape != (layers,) or not str(table.dtype).endswith("int64"):
            raise InvalidError(
                f"{name} must be a table of {layers} 64-bit addresses in device memory, not "
                f"{describe(table)} on {table.device}"
            )
    entries = [t.data_ptr() + 8 * t.stride(0) * layer for t in tensors for layer in range(layers)]
    return context().raw_pool(
        [Plane(base_entry=entry, item_stride=stride, segment_bytes=size) for entry in entries],
        place="device" if is_source else "host",
        items=_ADDRESS_SPACE // stride,
        device=tensors[0].get_device(),
    )


def page_first(
    name: str, tensors: Sequence[Tensor], first: int, count: int, size: int, token_bytes: int
) -> Pool:
    """[tokens, layers, item]."""
    require_positive(item_size=size, layout_dim=token_bytes)
    layers = _layers(name, first, count, token_bytes // size)
    pools = [records(name, tensor, token_bytes) for tensor in tensors]
    return borrow(name, [p[:, i * size : (i + 1) * size] for p in pools for i in layers])


def page_first_by_shape(name: str, tensors: Sequence[Tensor], layers: int, size: int) -> Pool:
    """The same, with every layer, where the call leaves the sizes to the tensors."""
    for tensor in tensors:
        if tensor.ndim < 2 or tensor.shape[1] != layers or tensor[:1, :1].nbytes != size:
            raise InvalidError(
                f"{name}, {describe(tensor)}, is not {layers} layers of {size} bytes"
            )
    return borrow(name, [tensor[:, layer] for tensor in tensors for layer in range(layers)])


def page_head(
    name: str,
    tensors: Sequence[Tensor],
    first: int,
    count: int,
    size: int,
    token_bytes: int,
    page_size: int,
    heads: int,
) -> Pool:
    """[pages, heads, page_size, layers, head]."""
    require_positive(item_size=size, layout_dim=token_bytes, page_size=page_size, head_num=heads)
    if size % heads or token_bytes % size:
        raise InvalidError(
            f"each of head_num, item_size and layout_dim must divide the next, but they are "
            f"{heads}, {size} and {token_bytes}"
        )
    layers = _layers(name, first, count, token_bytes // size)
    page = (heads, page_size, token_bytes // size, size // heads)
    pools = [records(name, t, page_size * token_bytes).unflatten(1, page) for t in tensors]
    views = [pool[:, :, :, layer].transpose(1, 2) for pool in pools for layer in layers]
    return borrow(name, views, paged=True)


def page_first_direct(
    name: str, tensors: Sequence[Tensor], first: int, device_tensors: int, page_size: int
) -> Pool:
    """[pages, layers, page_size, item]. The device has every layer of K, and then of V."""
    if len(tensors) not in (1, 2) or device_tensors % len(tensors):
        raise InvalidError(
            f"{name} must be the K and V pools, or the one of MLA, with as many layers of each on "
            f"the other side; there are {len(tensors)} pools and {device_tensors} layers"
        )
    views = []
    for tensor in tensors:
        pool = tensor.unsqueeze(2) if page_size == 1 and tensor.ndim > 1 else tensor
        if pool.ndim < 3 or pool.shape[2] != page_size:
            raise InvalidError(f"{name}, {describe(tensor)}, is not pages of {page_size} tokens")
        layers = _layers(name, first, device_tensors // len(tensors), pool.shape[1])
        views += [pool[:, layer] for layer in layers]
    return borrow(name, views, paged=True)


def stacked(name: str, tensors: Sequence[Tensor], count: int) -> Pool:
    """layer_first, each tensor [layers, tokens, ...]."""
    present = min(tensor.shape[0] if tensor.ndim else 0 for tensor in tensors)
    return borrow(name, [t[layer] for t in tensors for layer in _layers(name, 0, count, present)])


def stacked_by_offset(
    name: str, tensors: Sequence[Tensor], count: int, elements: int, offset: int
) -> Pool:
    """The same, where an item has `elements`, and the layers are `offset` elements apart."""
    require_positive(num_layers=count, item_size=elements)
    views = []
    for tensor in tensors:
        if tensor.is_contiguous():
            last = tensor.numel() - (count - 1) * offset
            items = (min(last, offset) if count > 1 else last) // elements
            layers = [tensor.view(-1)[i * offset :][: items * elements] for i in range(count)]
        else:
            items = int(tensor.stride(0) == offset and count <= len(tensor))
            layers = list(tensor[:count])
        if items < 1:
            raise InvalidError(
                f"{name}, {describe(tensor)}, is not {count} layers {offset} elements apart"
            )
        views += [records(name, layer, elements * tensor.element_size()) for layer in layers]
    return borrow(name, views)
