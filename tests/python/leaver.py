"""Queues random chains of copies on several threads, waits for none, and ends.

usage: leaver.py accelerator seed directory
"""

import gc
import logging
import random
import sys
import threading
from pathlib import Path

import kvferry
from support import noise

CHAINS, ITEMS = 4, 24


def content(seed, chain):
    return noise(ITEMS, 2 * random.Random(seed + chain).randrange(1, 1 << 15), seed=seed + chain)


def queue_chain(ctx, seed, chain, directory):
    """Leaves the content in <chain>.bin and in a store, and keeps no pool, array or ticket."""
    chance, rows = random.Random(seed * CHAINS + chain), content(seed, chain)
    pool, ids = ctx.pool(rows), range(ITEMS)
    on_device = ctx.info().no_accelerator is None
    stream = 0 if on_device else kvferry.NO_STREAM
    for hop in range(chance.randrange(2, 6)):
        kind, packed = chance.randrange(3 if on_device else 2), chance.choice([None, "bf16"])
        if kind == 0:
            ahead = ctx.host_pool(pool, ITEMS, packed=packed)
        elif kind == 1:
            ahead = ctx.file_pool(directory / f"{chain}-{hop}", pool, ITEMS, packed=packed)
        else:
            ahead = ctx.device_pool(pool, ITEMS)
        ahead_ids = chance.sample(range(ITEMS), ITEMS)
        ctx.copy(ahead, ahead_ids, pool, ids, stream=stream)
        pool, ids = ahead, ahead_ids
    store = kvferry.Store(
        ctx, pool, namespace="n", path=directory / f"{chain}.store", disk_bytes=4 * rows.nbytes
    )
    store.put([str(item) for item in range(ITEMS)], pool, ids, stream=stream)
    last = ctx.file_pool(directory / f"{chain}.bin", pool, ITEMS)
    for item in range(ITEMS):
        ctx.copy(last, [item], pool, [ids[item]], stream=stream)
    return store if chance.randrange(2) else None


def churn(ctx):
    try:
        while True:
            pool = ctx.host_pool([1 << 16], 2)
            ctx.copy(pool, [0], pool, [1])
            ctx.copy(pool, [1], pool, [0]).wait()
    except kvferry.InvalidError:
        pass  # the exit has closed the context


def main(accelerator, seed, directory):
    def open_context():
        return kvferry.Context(
            accelerator=accelerator, device_staging_bytes=1 << 20, host_staging_bytes=1 << 20
        )

    def run(chain):
        ctx = shared if chain % 2 else open_context()
        kept.append(queue_chain(ctx, seed, chain, directory))

    logging.getLogger("kvferry").setLevel(logging.ERROR)  # a fallback is no failure
    shared, kept = open_context(), []
    kept.append(kept)  # only the collector, or the exit, can free what is in here
    threading.Thread(target=churn, args=(shared,), daemon=True).start()
    for chain in range(CHAINS):
        threading.Thread(target=run, args=(chain,)).start()
    gc.collect()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
