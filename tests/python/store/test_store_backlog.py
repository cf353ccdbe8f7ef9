"""A server that is slow or frozen holds up neither local work, nor Ctrl-C, nor the exit."""

import threading
import time
from pathlib import Path

import pytest

from blocks import Shelf, content, names, share
from servers import eventually
from support import ctrl_c, run_script

KEYS = names("k", 64)
LONG = 60  # a remote_timeout that no test outlasts


@pytest.mark.parametrize("host", [0, 8])
def test_local_puts_and_gets_go_on_beside_a_frozen_server(ctx, path, serve, host, caplog):
    server = serve()
    settings = {"path": path, "remote": server.url, "remote_timeout": LONG, "threads": 1}
    with Shelf(ctx, host, 32, **settings) as shelf:
        with server.frozen():
            start = time.monotonic()
            shelf.start_get([b"only on the server"])
            for turn in range(100):
                keys = names(f"{turn}/", 8)
                shelf.put(keys)
                assert shelf.get(keys) == keys
            assert time.monotonic() - start < LONG / 3
        assert not shelf.flushes()
        counters = shelf.counters()
        assert server("DBSIZE") == counters["remote_writes"] == 800 - counters["remote_skipped"]
    assert "evicted before the servers" in caplog.text


@pytest.mark.parametrize("held", [32, 1], ids=["the whole disk", "the end of its only prefix"])
def test_an_upload_to_a_frozen_server_leaves_the_disk_to_new_blocks(ctx, path, serve, held):
    old, new = names("old", 32), names("new", 32)
    with Shelf(ctx, 0, 32, path=path) as shelf:
        shelf.put(old)
    server = serve()
    with Shelf(ctx, 0, 32, path=path, remote=server.url, remote_timeout=LONG) as shelf:
        with server.frozen():
            shelf.put(old[-held:], wait=False)
            time.sleep(0.1)  # for the upload to begin
            shelf.put(new)
            eventually(lambda: shelf.counters()["disk_writes"] == len(new))
        assert not shelf.flushes()
        counters = shelf.counters()
        assert (counters["remote_skipped"], counters["damaged"]) == (held, 0)
        assert server("DBSIZE") == len(new)
    with Shelf(ctx, 0, 32, path=path) as shelf:
        assert shelf.get(new) == new


def test_a_server_gets_from_the_disk_what_has_left_host_memory(ctx, path, serve):
    server = serve()
    with Shelf(ctx, 4, 64, path=path, remote=server.url, remote_timeout=LONG) as shelf:
        with server.frozen():
            shelf.put(KEYS)
        shelf.flush()
    with Shelf(ctx, remote=server.url) as shelf:
        assert shelf.get(KEYS) == KEYS


def test_synchronize_waits_for_a_get_from_a_server(ctx, serve):
    server = serve()
    share(ctx, KEYS[:1], remote=server.url)
    with Shelf(ctx, remote=server.url, remote_timeout=LONG) as shelf:
        with server.frozen():
            _, rows = shelf.start_get(KEYS[:1])
            with pytest.raises(TimeoutError):
                ctx.synchronize(0.05)
        ctx.synchronize()
        assert (rows[0] == content(KEYS[0], shelf.block)).all()


CALLS = {
    "put": lambda shelf: shelf.put(KEYS),
    "get": lambda shelf: shelf.get(KEYS),
    "lookup": lambda shelf: shelf.lookup(KEYS),
    "lease": lambda shelf: shelf.lease(KEYS).wait(),
    "flush": lambda shelf: shelf.flush(),
    "delete": lambda shelf: shelf.delete(KEYS),
    "clear": lambda shelf: shelf.clear(),
    "close": lambda shelf: shelf.close(),
    "close the context": lambda shelf: shelf.ctx.close(),
    "open": lambda shelf: Shelf(shelf.ctx, remote=shelf.url, remote_timeout=LONG),
}


@pytest.mark.parametrize("call", CALLS)
def test_ctrl_c_ends_a_call_that_waits_for_a_server(ctx, serve, call):
    server = serve()
    with Shelf(ctx, 4, remote=server.url, remote_timeout=LONG) as shelf, server.frozen():
        shelf.url, start = server.url, time.monotonic()
        shelf.put(KEYS[:2])
        with pytest.raises(KeyboardInterrupt), ctrl_c():
            CALLS[call](shelf)
        assert time.monotonic() - start < LONG / 3


def test_a_close_that_a_quiet_handler_ends_logs_its_loss(ctx, serve, caplog):
    server = serve()
    with Shelf(ctx, 4, remote=server.url, remote_timeout=LONG) as shelf, server.frozen():
        shelf.put(KEYS[:2])
        with ctrl_c(lambda *_: None):
            shelf.close()
        assert "unwritten blocks are lost" in caplog.text


def test_a_close_waits_for_a_slow_server(ctx, serve):
    server = serve()
    shelf = Shelf(ctx, 64, remote=server.url, remote_timeout=LONG)
    closing = threading.Thread(target=shelf.close)
    with server.frozen():
        shelf.put(KEYS)
        closing.start()
        closing.join(2.5)
    closing.join()
    assert server("DBSIZE") == len(KEYS)


@pytest.mark.parametrize("end", ["pass", "del shelf", "with shelf.store: sys.exit()"])
def test_the_end_of_a_program_leaves_a_server_behind_and_keeps_the_disk(ctx, path, serve, end):
    script = f"""
        import os, signal, sys, threading, time
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        import kvferry
        from blocks import Shelf, names
        ctx, keys = kvferry.Context(accelerator="none"), names("k", 64)
        remote = dict(remote=sys.argv[2], remote_timeout={LONG})
        shelf = Shelf(ctx, 64, 64, path=sys.argv[1], **remote)
        small = Shelf(ctx, 2, **remote) if {end!r} == "pass" else None
        os.kill(int(sys.argv[3]), signal.SIGSTOP)
        shelf.put(keys)
        shelf.start_get([b"only on the server"])
        waits = [(small.put, keys), (small.delete, [b"a"])] if small else []
        waits += [(shelf.lookup, [b"a"])] if {end!r} != "del shelf" else []
        for call, argument in waits:
            threading.Thread(target=call, args=[argument], daemon=True).start()
        time.sleep(0.1)
        {end}
    """
    server, start = serve(), time.monotonic()
    run_script(script, path, server.url, server.process.pid)
    assert time.monotonic() - start < LONG / 3
    with Shelf(ctx, 0, 64, path=path) as shelf:
        assert shelf.get(KEYS) == KEYS


@pytest.mark.parametrize("leases_first", [True, False])
def test_a_frozen_server_and_leases_leave_room_for_local_work(ctx, path, serve, leases_first):
    server = serve()
    with Shelf(ctx, 64, 1024, path=path, remote=server.url, remote_timeout=LONG) as shelf:
        shelf.put([b"on disk"])
        shelf.put(names("later", 128))
        shelf.flush()

        def lease():
            assert shelf.lease(names("later", 32), prefetch=True, timeout=None).wait(30) == 32

        def use_the_server():
            shelf.put(names("sent", 32))
            shelf.start_get(KEYS)
            time.sleep(0.2)  # for the reads to take their room

        with server.frozen():
            for step in (lease, use_the_server) if leases_first else (use_the_server, lease):
                step()
            assert shelf.get([b"on disk"]) == [b"on disk"]
            shelf.put([b"new"])


def test_a_frozen_server_leaves_host_memory_to_new_blocks_without_a_disk(ctx, serve):
    server, new = serve(), names("new", 8)
    with Shelf(ctx, 64, remote=server.url, remote_timeout=LONG) as shelf, server.frozen():
        for turn in range(4):
            shelf.put(names(f"{turn}/", 64), wait=False)
            time.sleep(0.1)  # for the uploads to take their blocks
        shelf.put(new, wait=False)
        assert shelf.get(new) == new
