"""The memory of a pool's tensors stays where it is, or the copy is refused."""

import numpy as np
import pytest
import torch

import kvferry
from kvferry.compat import vllm

RESIZES = {
    "resize_": lambda tensor: tensor.resize_(64, 4096),
    "storage": lambda tensor: tensor.untyped_storage().resize_(0),
    "out": lambda tensor: torch.ones(64, 4096, dtype=tensor.dtype, out=tensor[:0]),
}


def zeros():
    return torch.zeros(4, 4096, dtype=torch.uint8)


@pytest.mark.parametrize("resize", RESIZES)
def test_a_tensor_cannot_be_resized_until_its_last_pool_closes(ctx, resize):
    tensor = zeros()
    first, second = ctx.pool(tensor), ctx.pool(tensor[2:])
    first.close()
    with pytest.raises(RuntimeError, match="not resizable"):
        RESIZES[resize](tensor.detach())
    ctx.copy(second, [1], ctx.pool(zeros() + 1), [0]).wait()
    assert tensor[3].all()
    second.close()
    RESIZES[resize](tensor)


def test_what_a_raw_pool_or_a_drop_in_holds_is_guarded_too(ctx):
    tensors = zeros(), zeros()
    plane = kvferry.Plane(base=tensors[0].data_ptr(), item_stride=4096, segment_bytes=4096)
    holders = [
        ctx.raw_pool([plane], place="host", items=4, keep=tensors[0]),
        vllm.build_params({"k": zeros()}, {"k": tensors[1]}, None),
    ]
    assert not any(tensor.untyped_storage().resizable() for tensor in tensors)
    holders.clear()
    assert all(tensor.untyped_storage().resizable() for tensor in tensors)


def test_a_pool_over_a_tensors_array_or_with_a_dict_guards_the_tensor(ctx):
    tensors = zeros(), zeros()
    firsts = [ctx.pool(tensor) for tensor in tensors]
    holders = [
        ctx.pool(tensors[0].numpy()[1:]),
        ctx.raw_pool(firsts[1].planes, place="host", items=4, keep={"k": tensors[1]}),
    ]
    for first, tensor, holder in zip(firsts, tensors, holders, strict=True):
        first.close()
        assert not tensor.untyped_storage().resizable()
        holder.close()


def test_a_storage_that_was_not_resizable_stays_so(ctx):
    tensor = torch.from_numpy(np.zeros((4, 8)))
    ctx.pool(tensor).close()
    assert not tensor.untyped_storage().resizable()


def test_a_tensor_that_moved_to_shared_memory_is_refused(ctx):
    tensor = zeros()
    pool, other = ctx.pool(tensor), ctx.pool(zeros())
    store = kvferry.Store(ctx, pool, namespace="moved", host_bytes=1 << 20)
    tensor.share_memory_()
    for call in (lambda: ctx.copy(pool, [0], other, [0]), lambda: store.put([b"k"], pool, [0])):
        with pytest.raises(kvferry.InvalidError, match="has moved to other memory"):
            call()
    ctx.copy(ctx.pool(tensor), [0], other, [0]).wait()


def test_an_array_cannot_be_resized_even_unchecked(ctx):
    array = np.zeros((4, 8), np.uint8)
    with ctx.pool(array[1:]), pytest.raises(ValueError, match="cannot resize"):
        array.resize((4096, 8), refcheck=False)
    array.resize((4096, 8), refcheck=False)
