"""The calls that a scheduler can make, since they wait for no disk and no server."""

import numpy as np
import pytest

import kvferry
from blocks import Shelf, content, names

KEYS = names("k", 12)


def test_locate_gives_the_fastest_local_tier(ctx, path):
    with Shelf(ctx, host=2, disk=8, path=path) as shelf:
        for key in KEYS[:4]:
            shelf.put([key])
            shelf.flush()
        assert shelf.locate(KEYS[::-1][-5:]) == [None, "host", "host", "disk", "disk"]
        assert shelf.locate([]) == []
        with pytest.raises(kvferry.InvalidError, match="keys"):
            shelf.locate("k0")


def test_locate_asks_no_server(ctx, serve):
    with Shelf(ctx, remote=serve().url) as shelf:
        shelf.put(KEYS)
        shelf.flush()
        assert shelf.lookup(KEYS) == len(KEYS)
        assert shelf.locate(KEYS) == [None] * len(KEYS)


def test_a_put_that_may_not_wait_leaves_out_what_has_no_slot(ctx, serve):
    server = serve()
    with Shelf(ctx, host=4, remote=server.url, remote_timeout=60) as shelf:
        pool = shelf.pool(np.stack([content(key, shelf.block) for key in KEYS]))
        with server.frozen():  # the four slots stay in use until it answers
            shelf.store.put(KEYS[:6], pool, range(6), wait=False).wait(30)
            shelf.store.put(KEYS[6:], pool, range(6, 12), wait=False).wait(30)
        shelf.flush()
        assert shelf.counters()["host_evictions"] == 8
        assert shelf.get(KEYS) == KEYS[:4]
