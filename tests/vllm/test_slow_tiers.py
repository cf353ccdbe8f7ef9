"""A block on a disk or a server is loaded only if that is quicker than computing it."""

import time

import numpy as np
import pytest

from engine import BLOCK, BLOCK_BYTES, prompt, write_model
from kvferry.plugins._prefill import PrefillTime
from servers import eventually

BLOCK_SECONDS = 1  # to compute one


@pytest.fixture
def restarted(start, disk, monkeypatch):
    """An engine whose disk has "a", and takes so many seconds for a block as a test says."""

    def restart(seconds, in_host=0, backlog=0):
        first = start(disk | {"packed": None})
        first.hits(prompt("a", 20))
        first.stop()
        engine = start(disk | {"packed": None})
        assert engine.hits(prompt("a", in_host)) == in_host
        engine.manager.prefill.record([(0, 10 * BLOCK)], 10 * BLOCK_SECONDS)
        if seconds:
            counters = engine.store.counters
            speed = {"disk_read_bytes_per_second": BLOCK_BYTES / seconds}
            speed["disk_read_backlog_bytes"] = backlog * BLOCK_BYTES
            monkeypatch.setattr(engine.store, "counters", lambda *group: counters(*group) | speed)
        return engine

    return restart


@pytest.mark.parametrize(
    ("seconds", "in_host", "backlog", "hits"),
    [(0.9, 0, 0, 20), (1.1, 0, 0, 0), (1.1, 6, 0, 6), (0.5, 6, 13, 20), (0.5, 6, 15, 6)],
)
def test_the_part_that_pays_is_loaded(restarted, seconds, in_host, backlog, hits):
    assert restarted(seconds, in_host, backlog).hits(prompt("a", 20)) == hits


def test_what_was_too_slow_is_in_host_memory_the_next_time(restarted):
    engine = restarted(2)
    assert engine.hits(prompt("a", 20)) == 0
    eventually(lambda: engine.store.counters()["host_blocks"] == 20)
    assert engine.hits(prompt("a", 20)) == 20
    engine.assert_nothing_is_held()


def test_a_disk_that_has_not_been_read_yet_is_tried(restarted):
    assert restarted(None).hits(prompt("a", 20)) == 20


@pytest.mark.parametrize("kind", [{"fake_window": 4 * BLOCK}, {"fake_mamba": True}], ids=str)
@pytest.mark.parametrize(("seconds", "hits"), [(1, 20), (1.98, 0)])
def test_windows_and_states_count_too(restarted, model, kind, seconds, hits):
    """Each of the two groups has half of a block's bytes."""
    write_model(model, **kind)
    assert restarted(seconds).hits(prompt("a", 20)) == hits


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_an_engine_learns_how_long_it_computes(start, monkeypatch, async_scheduling):
    engine = start({"always_load": False}, async_scheduling=async_scheduling)
    forward, now = engine.worker._forward, [0.0]

    def take_time(request, first, end):
        now[0] += end - first
        return forward(request, first, end)

    monkeypatch.setattr(engine.worker, "_forward", take_time)
    clock = type(time)("clock")
    clock.monotonic = lambda: now[0]
    monkeypatch.setattr("kvferry.plugins._vllm.steps.time", clock)
    for name in "abc":
        engine.hits(prompt(name, 32))
    assert engine.manager.prefill.seconds(0, 1000) == pytest.approx(1000, rel=0.01)


def test_a_long_prompt_has_the_fixed_cost_of_each_of_its_steps(start):
    prefill = start(max_num_batched_tokens=512).manager.prefill
    for tokens in (128, 256, 512):
        prefill.record([(0, tokens)], 0.06 + 1e-4 * tokens)
    assert prefill.seconds(0, 2048) == pytest.approx(4 * 0.06 + 1e-4 * 2048)
    assert prefill.seconds(0, 496) == pytest.approx(1e-4 * 496)  # the rest needs that step anyway


@pytest.mark.parametrize("seed", range(5))
def test_attention_and_the_fixed_cost_are_told_apart_despite_outliers(seed):
    def seconds(start, end):
        return 3e-5 * (end - start) + 8e-10 * (end**2 - start**2) / 2

    prefill, chance = PrefillTime(), np.random.default_rng(seed)
    for step in range(300):
        start = int(chance.integers(24_000))
        end = start + int(2 ** chance.uniform(7, 13))
        factor = 20 if step % 37 == 0 else chance.uniform(0.97, 1.03)
        prefill.record([(start, end)], factor * (0.01 + seconds(start, end)))
    for span in [(0, 1024), (0, 32768), (30_000, 32768)]:
        assert prefill.seconds(*span) == pytest.approx(seconds(*span), rel=0.1)
