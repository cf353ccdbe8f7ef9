"""kvferry status and kvferry clear."""

import itertools
import json
import os
import random
import re
import signal

import pytest

from blocks import Shelf, like_kv, names
from operated import BLOCK, ODD_NAMES
from servers import eventually

KEYS = names("k", 16)
DISK = ("--path", "disk", "--disk-bytes", "1MiB")


def by_name(status):
    return {space["namespace"]: space for space in status["namespaces"]}


def shows(watcher, text):
    return any(text in line for line in itertools.islice(watcher.stdout, 20_000))


def test_a_new_daemon_has_no_rates_and_no_users(start):
    daemon = start()
    status = daemon.status()
    assert status["process"] == daemon.process.pid
    assert [status[name] for name in ("hit_rate", "packing", "server")] == [None] * 3
    assert status["namespaces"] == status["clients"] == []
    text = daemon("status").stdout
    assert f"{daemon.socket} is process {daemon.process.pid}, and evicts by density." in text
    assert "hit rate   nothing has been looked up yet\n" in text
    assert "No client is connected" in text
    assert not re.search(r"nan|^(disk|remote|server)", text, re.M)


def test_status_shows_the_tiers_and_each_namespace(start):
    daemon = start(*DISK)
    with daemon.shelf("a") as a, daemon.shelf("b") as b, daemon.shelf("b", (BLOCK // 2,)) as half:
        a.put(KEYS[:12])
        b.put(KEYS[:2])
        half.put(KEYS[:4])
        a.flush()
        assert (a.lookup(KEYS), b.lookup(KEYS), len(a.get(KEYS[:5]))) == (12, 2, 5)
        status, text = daemon.status(), daemon("status").stdout
    assert status["hit_rate"] == 14 / 32
    assert {
        name: (space["hit_rate"], space["counters"]["host_bytes"])
        for name, space in by_name(status).items()
    } == {"a": (12 / 16, 12 * BLOCK), "b": (2 / 16, 4 * BLOCK)}
    clients = sorted((client["namespace"], client["process"]) for client in status["clients"])
    assert clients == [(name, os.getpid()) for name in "abb"]
    for line in (
        r"host +64 KiB +256 KiB +25\.0% +18 +5 +20 KiB +64 KiB +-",
        r"disk +64 KiB +1 MiB +6\.2% +18 +0 +0 B +64 KiB +-",
        r"hit rate +43\.8% of 32 keys.*",
        r"mean time +put [\d.]+ m?s, get [\d.]+ m?s, disk write [\d.]+ m?s",
        r" +2 +16 KiB +16 KiB +12\.5% +1\.00x +b",
        rf" *{os.getpid()} +[\d.]+ m?s +a",
    ):
        assert re.search(f"^{line}$", text, re.M), text
    eventually(lambda: daemon.status()["clients"] == [])


def serve_prompts(shelf):
    """As a connector does: it leases only what it has found, and puts the rest."""
    chooser = random.Random(0)
    for _ in range(1000):
        keys = names(f"{chooser.randrange(40)}/", 4)
        hits = [*shelf.locate(keys), None].index(None)
        shelf.lease(keys[:hits]).release()
        shelf.record_request(16 * len(keys), 16 * hits)
        shelf.put(keys)
    return shelf.counters()


def test_the_hit_rates_are_in_tokens_where_requests_are_recorded(start):
    daemon = start("--eviction", "lru", blocks=48, http="0")
    with daemon.shelf() as shelf:
        hits = serve_prompts(shelf)["request_hit_tokens"]
    with Shelf(daemon.ctx, host=96, sizes=(BLOCK,), eviction="lru") as twice:
        doubled_hits = serve_prompts(twice)["request_hit_tokens"]
    status = daemon.status()
    for shown in (status, *status["namespaces"]):
        assert (shown["hit_rate"], shown["hit_rate_unit"]) == (hits / 64_000, "tokens")
        assert shown["doubled_hit_rate"] == pytest.approx(doubled_hits / 64_000, abs=0.03)
    assert doubled_hits > 1.5 * hits
    assert " of 64000 tokens; about" in daemon("status").stdout
    assert daemon.metrics()["request_hit_tokens_total", "test"] == hits


def test_status_shows_how_well_blocks_pack(start):
    daemon = start()
    with daemon.shelf(sizes=(8 * BLOCK,), packed="bf16") as shelf:
        shelf.store.put(KEYS[:2], shelf.pool(like_kv(2, 8 * BLOCK)), [0, 1]).wait()
        assert shelf.store.lookup(KEYS[:2]) == 2  # a put does not wait for the daemon's answer
        assert daemon.status()["packing"] == pytest.approx(1.42, abs=0.02)


def test_status_says_whether_the_server_is_up(start, valkey):
    server = valkey()
    daemon = start("--remote", server.url)
    assert daemon.status()["server"] == "up"
    server.kill()
    with daemon.shelf() as shelf:
        eventually(lambda: shelf.lookup(KEYS) == 0 and daemon.status()["server"] == "down")
    assert re.search("^server +DOWN$", daemon("status").stdout, re.M)


def test_watching_shows_changes_and_outlasts_a_restart(start, kvferry):
    daemon = start()
    with kvferry.launch("status", "--interval", "20ms", "--socket", daemon.socket) as watcher:
        try:
            assert shows(watcher, "just now   no lookups, gets 0.00 GB/s")
            with daemon.shelf() as shelf:
                shelf.put(KEYS[:4])
                shelf.lookup(KEYS)
            assert shows(watcher, "just now   hit rate 25.0% of 16 keys")
            daemon.process.kill()
            assert "cannot use the daemon" in watcher.stderr.readline()
            daemon.process.wait()
            start("--eviction", "lru")
            assert shows(watcher, "evicts by lru")
        finally:
            watcher.kill()


def test_watching_in_json_gives_lines_until_nobody_reads(start, kvferry):
    daemon = start()
    flags = ["--watch", "--json", "--interval=10ms", "--socket", daemon.socket]
    with kvferry.launch("status", *flags) as watcher:
        lines = [json.loads(watcher.stdout.readline()) for _ in range(2)]
        watcher.stdout.close()
        assert watcher.wait(30) == -signal.SIGPIPE
    assert lines == [daemon.status()] * 2


@pytest.mark.parametrize("arguments", [["status"], ["status", "--json"], ["clear", "--all"]])
def test_a_missing_daemon_is_named(kvferry, socket_path, arguments):
    done = kvferry(*arguments, "--socket", socket_path, status=1)
    assert f"{socket_path}: none is running" in done.stderr
    assert done.stdout == ""


def test_any_namespace_stays_text_and_can_be_cleared_as_it_is_shown(start):
    daemon = start()
    shown = ODD_NAMES | {"": '""', "-": "-", "%2D": "%252D"}
    shelves = {text: daemon.stack.enter_context(daemon.shelf(name)) for name, text in shown.items()}
    for shelf in shelves.values():
        shelf.put(KEYS[:1])
    assert set(by_name(daemon.status())) == {*shelves, ""} - {'""'}
    for output in (daemon("status").stdout, daemon("clear", "no\x1bne", status=1).stderr):
        assert all(f"  {text}\n" in output for text in shelves)
        assert output.replace("\n", "").isprintable()
    while shelves:
        text, shelf = shelves.popitem()
        assert f"Cleared {text}, which had 1 blocks" in daemon("clear", text).stdout
        assert [s.lookup(KEYS) for s in (shelf, *shelves.values())] == [0] + [1] * len(shelves)
    assert "Cleared %C3%A9 100%25," in daemon("clear", "é 100%").stdout


def test_clear_empties_one_namespace_in_every_tier_and_for_good(start, valkey):
    server = valkey()
    daemon = start(*DISK, "--remote", server.url)
    stores = [("a", (BLOCK,)), ("b", (BLOCK,)), ("a", (100,))]
    for store in stores:
        with daemon.shelf(*store) as shelf:
            shelf.put(KEYS)
            shelf.flush()
    assert "32 blocks in host memory and 32 on disk" in daemon("clear", "a").stdout
    assert server("DBSIZE") == len(KEYS)
    daemon.process.kill()
    daemon.process.wait()
    daemon = start(*DISK, "--remote", server.url)
    shelves = [daemon.stack.enter_context(daemon.shelf(*store)) for store in stores]
    assert [shelf.get(KEYS) for shelf in shelves] == [[], KEYS, []]
    shelves[0].put(KEYS)
    assert daemon("clear", "--all").stdout.count("Cleared") == 2
    assert [shelf.lookup(KEYS) for shelf in shelves] + [server("DBSIZE")] == [0] * 4


def test_a_clear_that_a_server_misses_fails_and_still_empties_the_rest(start, valkey):
    server = valkey()
    daemon = start("--remote", server.url)
    with daemon.shelf("a") as a, daemon.shelf("b") as b:
        a.put(KEYS)
        b.put(KEYS)
        a.flush()
    server.kill()
    assert daemon("clear", "--all", status=1).stderr.count("may still have blocks") == 2
    assert daemon.status()["counters"]["host_blocks"] == 0


def test_a_doubtful_clear_removes_nothing(start):
    daemon = start()
    assert "it has none" in daemon("clear", "a", status=1).stderr
    with daemon.shelf("a") as shelf:
        shelf.put(KEYS)
        for arguments in ([], [""], ["a", "--all"], ["b", "a"], ["--all=no"]):
            assert daemon("clear", *arguments, status=2).stdout == ""
        for name in ("all", "*", "A", "a" * 5000):
            assert daemon("clear", name, status=1).stderr.endswith("it has these:\n  a\n")
        assert shelf.lookup(KEYS) == len(KEYS)
