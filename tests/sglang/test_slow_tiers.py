"""The linker loads a page from a disk or a server only if that is quicker than computing it."""

import signal
from types import SimpleNamespace

import pytest

from daemons import counters, kill_daemon
from engine import DEVICE_PAGES, PAGE, linker, prompt
from kvferry import Store
from kvferry.plugins._prefill import PrefillTime
from kvferry.plugins._sglang import lookups
from models import write_model
from servers import eventually

PAGE_BYTES = PAGE * 2 * 2 * 2 * 32 * 2  # layers, K and V, heads, values, bytes


@pytest.fixture
def restarted(start, socket, disk, tmp_path, monkeypatch):
    """An engine that computes a page in a second. Its disk has "a", and takes so many seconds for
    a page of full attention as a test says."""

    def restart(seconds, kind="mha", in_host=0, ranks=1, always_load=None):
        model = write_model(tmp_path / "model", kind)
        flags = linker(socket, **disk, always_load=always_load) | {"tp_size": ranks}
        first = start(model, flags)
        first.run(prompt("a", 10))
        first.stop()
        kill_daemon(socket, signal.SIGTERM)
        real_counters, record = Store.counters, PrefillTime.record
        speed = {"disk_read_bytes_per_second": PAGE_BYTES / seconds, "disk_read_backlog_bytes": 0}

        def take_time(prefill, spans, _):
            record(prefill, spans, sum(end - start for start, end in spans) / PAGE)

        monkeypatch.setattr(Store, "counters", lambda store: real_counters(store) | speed)
        monkeypatch.setattr(PrefillTime, "record", take_time)
        engine = start(model, flags)
        assert not in_host or engine.run(prompt("a", in_host)) == in_host
        engine.forget()
        return engine

    return restart


@pytest.mark.parametrize(
    ("seconds", "case", "hits"),
    [
        (0.9, {"ranks": 2}, 10),
        (1.1, {"ranks": 2}, 0),
        (1.1, {"in_host": 4}, 4),
        (1.1, {"always_load": True}, 10),
        (1, {"kind": "window"}, 10),  # each of its two pools has half of a page's bytes
        (2.2, {"kind": "mamba"}, 0),
    ],
)
def test_the_part_that_pays_is_loaded(restarted, seconds, case, hits):
    assert restarted(seconds, **case).run(prompt("a", 10)) == hits


def test_what_was_too_slow_is_in_host_memory_the_next_time(restarted, socket):
    engine = restarted(2)
    assert engine.run(prompt("a", 10)) == 0
    eventually(lambda: counters(socket)["host_blocks"] == 2 * (DEVICE_PAGES * 2 // 3) + 10)
    engine.forget()
    assert engine.run(prompt("a", 10)) == 10


def test_a_step_is_timed_from_the_end_of_the_one_that_it_overlaps(monkeypatch):
    ends = iter([13, 16])
    monkeypatch.setattr(lookups, "time", SimpleNamespace(monotonic=lambda: next(ends)))
    tier, params = (
        SimpleNamespace(store=None),
        SimpleNamespace(page_size=PAGE, chunked_prefill_size=-1),
    )
    timed = lookups.Lookups(tier, [], params, always_load=False, counts=False)
    prefill = SimpleNamespace(is_extend=lambda: True)
    for launch, tokens in ((10, 300), (11, 600)):
        spans = {"prefix_lens": [0, 0], "extend_lens": [tokens // 2] * 2}
        timed.note_step(SimpleNamespace(launch_ts=launch, forward_mode=prefill, **spans))
    seconds = [each.seconds for own in timed._prefill._samples.values() for each in own]
    assert seconds == [3, 3]
