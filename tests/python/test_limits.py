"""A request past a limit is refused by its length, before it is read."""

import itertools
from collections.abc import Sequence

import numpy as np
import pytest

import kvferry

MOST_KEYS, MOST_IDS = 1 << 22, 1 << 26


class Unreadable(Sequence):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        pytest.fail("an entry was read")


@pytest.fixture
def store(ctx):
    return kvferry.Store(ctx, [8], namespace="limits", host_bytes=1024)


def test_too_many_keys(ctx, store):
    keys, pool = Unreadable(MOST_KEYS + 1), ctx.host_pool([8], 1)
    for call in (store.lookup, store.touch, store.delete, lambda keys: store.get(keys, pool, [0])):
        with pytest.raises(kvferry.InvalidError, match=f"limit of {MOST_KEYS}"):
            call(keys)


def test_an_iterator_of_keys_is_read_only_up_to_the_limit(store):
    assert store.lookup(iter([b"a", b"b"])) == 0
    keys = itertools.repeat(b"key", MOST_KEYS + 10)
    with pytest.raises(kvferry.InvalidError, match=f"limit of {MOST_KEYS}"):
        store.lookup(keys)
    assert len(list(keys)) == 9


@pytest.mark.parametrize(
    "ids", [Unreadable(MOST_IDS + 1), np.broadcast_to(np.int64(0), MOST_IDS + 1)]
)
def test_too_many_ids(ctx, ids):
    pool = ctx.host_pool([8], 1)
    with pytest.raises(kvferry.InvalidError, match=f"limit of {MOST_IDS}"):
        ctx.copy(pool, ids, pool, ids)
