"""Tensors of every layout give the bytes that indexing gives."""

import numpy as np
import pytest
import torch

import kvferry
from support import OldDlpack, OnlyDlpack, noise

DST_IDS, SRC_IDS = [4, 0, 2], [1, 5, 1]

LAYOUTS = {
    "contiguous": lambda a: a,
    "head slice": lambda a: a[:, :, 1:3],
    "channel slice": lambda a: a[..., 2:7],
    "token slice": lambda a: a[:, 1:4],
    "every other item": lambda a: a[::2],
    "every other element": lambda a: a[..., ::2],
    "one element": lambda a: a[:, 0, 0, 0],
    "one token of one head": lambda a: a[:, 2:3, 1:2],
    "items on an inner axis": lambda a: a.swapaxes(0, 1),
}


@pytest.mark.parametrize("wrap", [lambda a: a, torch.from_numpy, OnlyDlpack, OldDlpack])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_matches_indexing_and_leaves_the_rest(ctx, layout, wrap):
    src, dst = (noise(12, 6, 4, 16, seed=seed).view(np.int16) for seed in (1, 2))
    expected = dst.copy()
    layout(expected)[DST_IDS] = layout(src)[SRC_IDS]
    ctx.copy(ctx.pool(wrap(layout(dst))), DST_IDS, ctx.pool(wrap(layout(src))), SRC_IDS).wait()
    np.testing.assert_array_equal(dst, expected)


def test_random_views_give_the_right_bytes_or_a_clear_error(ctx):
    rng = np.random.default_rng(7)
    copied, refusals = 0, []
    for seed in range(400):
        base = noise(*rng.integers(1, 5, rng.integers(1, 6)), seed=seed)
        cuts = tuple(slice(rng.integers(n), None, rng.integers(1, 3)) for n in base.shape)
        view = base[cuts].transpose(rng.permutation(base.ndim))
        try:
            pool = ctx.pool(view)
        except kvferry.InvalidError as error:
            refusals.append(str(error))
            continue
        packed = ctx.host_pool(like=pool, items=len(view))
        ctx.copy(packed, range(len(view)), pool, range(len(view))).wait()
        assert np.asarray(packed.view()).tobytes() == view.tobytes()
        copied += 1
    assert copied > 300
    assert refusals
    assert all("not evenly spaced" in refusal for refusal in refusals)


@pytest.mark.parametrize("wrap", [lambda t: t, OnlyDlpack])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.complex64])
def test_any_dtype(ctx, dtype, wrap):
    src, dst = torch.from_numpy(noise(6, 3, 16)), torch.zeros(6, 3, 16, dtype=torch.uint8)
    ctx.copy(
        ctx.pool(wrap(dst.view(dtype))), DST_IDS, ctx.pool(wrap(src.view(dtype))), SRC_IDS
    ).wait()
    assert torch.equal(dst[DST_IDS], src[SRC_IDS])


def test_a_tensor_that_needs_gradients(ctx):
    src, dst = torch.nn.Parameter(torch.randn(6, 4)), torch.zeros(6, 4)
    ctx.copy(ctx.pool(dst), DST_IDS, ctx.pool(src), SRC_IDS).wait()
    assert torch.equal(dst[DST_IDS], src[SRC_IDS])


def test_paged_tensors_have_tokens_as_items(ctx):
    head_first = noise(5, 3, 4, 8)
    by_token = head_first.swapaxes(1, 2)
    dst, tokens = np.zeros((3, 3, 8), np.uint8), [19, 0, 6]
    ctx.copy(ctx.pool(dst), range(3), ctx.pool(by_token, paged=True), tokens).wait()
    np.testing.assert_array_equal(dst, by_token.reshape(20, 3, 8)[tokens])


@pytest.mark.parametrize("wrap", [lambda a: a, OnlyDlpack])
def test_a_read_only_array_is_only_a_source(ctx, wrap):
    src, dst = np.broadcast_to(noise(8), (6, 8)), np.zeros((6, 8), np.uint8)
    frozen, writable = ctx.pool(wrap(src)), ctx.pool(dst)
    ctx.copy(writable, DST_IDS, frozen, SRC_IDS).wait()
    np.testing.assert_array_equal(dst[DST_IDS], src[SRC_IDS])
    with pytest.raises(kvferry.InvalidError, match=r"read.only"):
        ctx.copy(frozen, [0], writable, [0])


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([], "tensors is empty"),
        (7, "must be a list of tensors"),
        ([[1, 2]], r"tensors\[0\] must be a tensor"),
        (np.zeros(()), "too few axes"),
        (np.zeros((4, 0)), "items are empty"),
        (np.zeros((4, 2))[::-1], "negative stride"),
        (np.zeros((4, 2), object), "Python objects"),
        (np.zeros((4, 3, 5, 2)).swapaxes(1, 2), "not evenly spaced"),
        ([np.zeros((4, 2)), np.zeros((5, 2))], r"tensors\[1\] has 5 items"),
        (torch.zeros(4, 2, device="meta"), "meta"),
        (torch.zeros(4, 2).to_sparse(), "cannot be used"),
        (torch.zeros(4, 2, dtype=torch.complex64).conj(), "conjugate"),
    ],
)
def test_a_bad_tensor_is_named(ctx, tensors, message):
    with pytest.raises(kvferry.InvalidError, match=message):
        ctx.pool(tensors)
