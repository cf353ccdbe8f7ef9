"""Dropped objects, racing threads, exit and fork."""

import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kvferry
from support import noise, run_script


def test_a_pool_holds_its_tensor_until_it_closes(ctx):
    array = noise(4, 8)
    alive, pool = weakref.ref(array), ctx.pool(array)
    del array
    assert alive() is not None
    pool.close()
    assert alive() is None


def test_a_pool_holds_the_storage_that_its_tensor_had(ctx):
    tensor, dst = torch.full((64, 1 << 20), 9, dtype=torch.uint8), np.zeros((1, 1 << 20), np.uint8)
    pool = ctx.pool(tensor)
    tensor.data = torch.zeros(1, dtype=torch.uint8)
    ctx.copy(ctx.pool(dst), [0], pool, [63]).wait()
    assert (dst == 9).all()


def test_submits_alone_let_go_of_finished_copies(ctx):
    dst, alive = ctx.host_pool([8], 1), []
    for _ in range(1000):
        array = np.zeros((1, 8), np.uint8)
        alive.append(weakref.ref(array))
        ctx.copy(dst, [], dst, [], keep=array)
    assert sum(ref() is not None for ref in alive) < 100


def test_calls_leak_no_references(ctx):
    pool, ids, keep = ctx.host_pool([8], 4), np.array([0, 1]), object()
    tensor = torch.tensor([2, 9, 3])[::2]
    watched = (ctx, pool, ids, keep, tensor, kvferry.Ticket)
    before = list(map(sys.getrefcount, watched))
    for _ in range(100):
        ctx.copy(pool, ids, pool, tensor, keep=keep)
        pool.view().__dlpack__()
        with pytest.raises(kvferry.Error):
            ctx.copy(pool, ids, pool, [7, 8], keep=keep)
    ctx.synchronize()
    assert list(map(sys.getrefcount, watched)) == before


@pytest.mark.parametrize("victim", ["context", "pool"])
def test_close_races_with_other_threads(victim):
    def work(ctx, pool, started):
        try:
            while True:
                view = np.asarray(pool.view())
                ticket = ctx.copy(ctx.host_pool(like=pool, items=2), [0, 1], pool, [3, 2])
                started.set()
                ctx.counters()
                ctx.synchronize()
                ticket.wait()
                assert not view.any()
        except kvferry.InvalidError as error:
            return str(error)

    with ThreadPoolExecutor(5) as threads:
        for _ in range(30):
            with kvferry.Context(accelerator="none") as ctx:
                pool, started = ctx.host_pool([1 << 16], 4), threading.Event()
                workers = [threads.submit(work, ctx, pool, started) for _ in range(3)]
                started.wait(30)
                target = ctx if victim == "context" else pool
                for closer in [threads.submit(target.close) for _ in range(2)]:
                    closer.result()
                assert all("closed" in worker.result() for worker in workers)


def test_exit_finishes_queued_work(tmp_path):
    result = run_script(
        """
        import sys, threading
        import numpy as np
        import kvferry

        def submit():
            ctx = kvferry.Context(accelerator="none")
            cache = ctx.pool(np.full((32, 1 << 20), 5, np.uint8))
            disk = ctx.file_pool(sys.argv[1], like=cache, items=32)
            for item in range(32):
                ctx.copy(disk, [item], cache, [item])

        def churn(ctx, pool):
            try:
                while True:
                    ctx.copy(pool, [0], pool, [1]).wait()
            except kvferry.InvalidError:
                pass

        other = kvferry.Context(accelerator="none")
        view = np.from_dlpack(other.host_pool([8], 2).view())
        threading.Thread(target=churn, args=(other, other.host_pool([8], 2)), daemon=True).start()
        submit()
        """,
        tmp_path / "kv.bin",
    )
    assert "Traceback" not in result.stderr
    assert (tmp_path / "kv.bin").read_bytes() == b"\5" * (32 << 20)


def test_the_child_of_a_fork_gets_errors_and_can_start_again():
    result = run_script(
        """
        import os, sys
        import kvferry

        def start():
            ctx = kvferry.Context(accelerator="none")
            pool = ctx.host_pool([1 << 24], 2)
            return ctx, pool, ctx.copy(pool, [0], pool, [1])

        ctx, pool, ticket = start()
        if os.fork() == 0:
            copy = lambda: ctx.copy(pool, [], pool, [])
            for call in (ticket.wait, ctx.synchronize, pool.info, copy):
                try:
                    call()
                except kvferry.ForkedError:
                    print("refused")
            pool.close()
            ctx.close()
            start()[2].wait()
            sys.exit(0)
        ticket.wait()
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        """
    )
    assert result.stdout.split() == ["refused"] * 4


def test_the_package_needs_no_framework():
    result = run_script(
        """
        import sys
        import kvferry

        with kvferry.Context(accelerator="none") as ctx:
            pool = ctx.host_pool([8], 2)
            ctx.copy(pool, [0], pool, [1]).wait()
        print(sorted({"numpy", "torch", "cupy"} & set(sys.modules)))
        """
    )
    assert result.stdout.strip() == "[]"
