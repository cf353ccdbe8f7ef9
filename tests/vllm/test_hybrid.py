"""Models whose layers keep a window of tokens, or a state, beside full attention."""

import random

import pytest

from engine import BLOCK, BLOCK_BYTES, host, prompt, write_model

KINDS = {"window": {"fake_window": 4 * BLOCK}, "mamba": {"fake_mamba": True}}


@pytest.fixture(params=KINDS)
def hybrid(request, start, model):
    write_model(model, **KINDS[request.param])
    return start


def test_a_prompt_comes_back_from_host_memory_and_from_disk(hybrid, disk, slow_streams):
    engine = hybrid(disk)
    assert [engine.hits(prompt(name, 20)) for name in "aba"] == [0, 0, 20]
    assert all(engine.store.counters(group)["host_hits"] for group in range(2))
    engine.stop()
    assert hybrid(disk).hits(prompt("a", 24)) == 20


def test_only_the_end_of_a_window_is_loaded(hybrid):
    engine = hybrid()
    assert [engine.hits(prompt("a", 20)) for _ in range(2)] == [0, 20]
    hits = sorted(engine.store.counters(group)["host_hits"] for group in range(2))
    assert hits in ([1, 20], [4, 20])


def test_another_engine_restores_from_a_server(hybrid, valkey, patient):
    first = hybrid({"remote": valkey.url})
    first.hits(prompt("a", 20))
    first.stop()
    assert hybrid({"remote": valkey.url}).hits(prompt("a", 20)) == 20


def test_a_request_goes_on_after_a_prefetch_that_reads_nothing(hybrid, disk):
    """Its next blocks are on a disk of unknown speed, and no window or state follows them."""
    engine = hybrid(disk | {"always_load": False} | host(40))
    engine.hits(prompt("a", 8))
    engine.hits(prompt("a", 20))
    for other in range(30):
        engine.hits(prompt("a", 8))
        engine.hits(prompt(other, 4))
        engine.store.flush()
    assert engine.store.counters()["disk_read_bytes_per_second"] == 0
    assert engine.hits(prompt("a", 14) + prompt("b", 3)) == 8


def test_random_traffic_in_a_small_tier_reads_only_right_bytes(hybrid, slow_streams):
    engine, chance = hybrid({"host_bytes": 40 * BLOCK_BYTES}), random.Random(0)
    for _ in range(60):
        engine.add(prompt(chance.choice("abcd"), chance.randrange(1, 24)), chance.randrange(1, 20))
        for _ in range(chance.randrange(8)):
            engine.step()
    engine.assert_nothing_is_held()
    counters = engine.store.counters()
    assert counters["host_hits"] > 0 < counters["host_evictions"]


def test_every_group_of_a_bf16_model_is_packed(hybrid):
    assert [group.packed for group in hybrid().manager.tier.layout.groups] == ["bf16", "bf16"]
