"""Kills a process that writes to a store, at random moments, and checks what is left each time."""

import os
import random
import signal
import sys
import time

import kvferry
from blocks import Shelf, names

BATCH, KEPT_BATCHES = 4, 12
DIRECT, BUFFERED = (1 << 15, 1 << 15), (30_000, 100)


def open_store(ctx, path, sizes):
    return Shelf(ctx, 6, BATCH * KEPT_BATCHES, sizes, path=path)


def write(path, sizes, batch, pipe):
    """Says "s" before it starts a batch, and "f" when those so far are flushed."""
    shelf = open_store(kvferry.Context(accelerator="none"), path, sizes)
    while True:
        os.write(pipe, b"s")
        shelf.put(names(f"{batch}/", BATCH))
        batch += 1
        if batch % 3 == 0:
            shelf.flush()
            os.write(pipe, b"f")


def kill_a_writer(path, sizes, batch, chance):
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            write(path, sizes, batch, writer)
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader, "rb", buffering=0) as pipe:
        # With no wait for progress, the kill meets the opening or the making of the store.
        said = b"".join(pipe.read(1) for _ in range(chance.randrange(8)))
        time.sleep(chance.uniform(0, 0.004))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL, "the writer failed by itself"
        return said + pipe.read()


def run(path, sizes, kills, chance):
    started, flushed, checked = 0, set(), 0
    for _ in range(kills):
        said = kill_a_writer(path, sizes, started, chance)
        flushed |= set(range(started, started + said.rpartition(b"f")[0].count(b"s")))
        started += said.count(b"s")
        with kvferry.Context(accelerator="none") as ctx, open_store(ctx, path, sizes) as shelf:
            for batch in range(max(0, started - 2 * KEPT_BATCHES), started):
                keys = names(f"{batch}/", BATCH)
                listed = shelf.present(keys)
                assert shelf.get(keys) == listed, "the index lists a torn block"
                if batch in flushed and batch >= started - KEPT_BATCHES:
                    assert listed == keys, "a flushed block is gone"
                    checked += 1
            assert shelf.counters()["damaged"] == 0
    return checked


if __name__ == "__main__":
    seeded = random.Random(1)
    print(sum(run(f"{sys.argv[1]}-{i}", [DIRECT, BUFFERED][i % 2], 20, seeded) for i in range(10)))
