"""Hits that are loaded in the step that computes their new tokens."""

import pytest

from engine import BLOCK, BLOCK_BYTES, prompt


def stored(start, settings=None, **flags):
    """An engine that has 10 blocks of prompt "a" in its tier, and nothing on its GPU."""
    engine = start(settings, **{"async_scheduling": False} | flags)
    engine.hits(prompt("a", 10))
    assert engine.llm.reset_prefix_cache()
    engine.core.collective_rpc("zero_cache_now")
    return engine


def answers_in_one_step(engine, tokens):
    name = engine.add(tokens)
    engine.step()
    is_answered = name in engine.finished
    engine.step_until(lambda: name in engine.finished)
    assert engine.finished[name].num_cached_tokens == 10 * BLOCK
    return is_answered


@pytest.mark.parametrize("way", ["by layer", "full graph", "interleaved layers", "off"])
def test_a_lone_request_is_loaded_and_computed_in_one_step(start, slow_streams, monkeypatch, way):
    if way == "interleaved layers":
        monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "BLHNC")
    engine = stored(start, {"by_layer": way != "off"})
    engine.worker.is_full_graph = way == "full graph"
    assert (len(engine.copier.pools[0].planes) == 1) == (way == "interleaved layers")
    assert answers_in_one_step(engine, prompt("a", 14)) == (way != "off")
    assert engine.hits(prompt("a", 14)) == 14
    engine.assert_nothing_is_held()


def test_the_forward_pass_begins_before_the_load_has_ended(start, monkeypatch):
    import fake_streams

    engine = stored(start)
    gate = fake_streams.driver().gate(engine.copier._streams["expedited load"].cuda_stream)
    enter_layer, were_loaded = engine.worker._enter_layer, []

    def note(name):
        were_loaded.append(all(job.is_over() for job in engine.copier.jobs.values()))
        gate.open()
        enter_layer(name)

    monkeypatch.setattr(engine.worker, "_enter_layer", note)
    assert answers_in_one_step(engine, prompt("a", 12))
    assert not were_loaded[0]


@pytest.mark.parametrize(("seconds_a_token", "is_hidden"), [(1e-12, False), (1e-3, True)])
def test_beside_other_requests_only_a_hidden_load_joins_the_step(start, seconds_a_token, is_hidden):
    engine = stored(start)
    engine.manager.prefill.record([(0, 1000)], 1000 * seconds_a_token)
    engine.add(prompt("b", 1), new_tokens=40)
    engine.step()
    assert answers_in_one_step(engine, prompt("a", 14)) == is_hidden
    engine.assert_nothing_is_held()


def test_a_hit_on_disk_never_holds_up_a_step(start, disk):
    stored(start, disk).stop()
    assert not answers_in_one_step(start(disk, async_scheduling=False), prompt("a", 12))


def test_a_producer_loads_before_the_step(start):
    """vLLM may preempt its request while the step runs, and then overlooks a failed load."""
    assert not answers_in_one_step(stored(start, role="kv_producer"), prompt("a", 12))


def test_a_layer_that_never_asks_is_loaded_before_the_pass(start, slow_streams, monkeypatch):
    monkeypatch.setattr("fake_worker.FakeWorker.silent_layers", ["model.layers.0.attn"])
    engine = stored(start)
    assert answers_in_one_step(engine, prompt("a", 14))
    engine.assert_nothing_is_held()


def test_a_model_that_stops_asking_for_a_layer_is_computed_again_once(start, slow_streams):
    engine = stored(start)
    engine.worker.silent_layers = ["model.layers.0.attn"]
    name = engine.add(prompt("a", 14))
    (request,) = engine.scheduler.requests.values()
    engine.drain()
    assert name in engine.finished
    assert request.num_preemptions == 1
    assert engine.llm.reset_prefix_cache()
    engine.worker.zero_cache_now()
    assert answers_in_one_step(engine, prompt("a", 10) + prompt("b", 2))
    engine.assert_nothing_is_held()


@pytest.mark.parametrize("meanwhile", ["one step at a time", "an abort", "a hit on the GPU"])
def test_nothing_that_follows_from_a_failed_load_is_kept(start, meanwhile):
    engine = stored(start, async_scheduling=meanwhile != "one step at a time")
    engine.worker.fail_next_load(0)
    name = engine.add(prompt("a", 30), new_tokens=3)
    engine.step()
    if meanwhile == "an abort":
        engine.llm.abort_request([name])
    elif meanwhile == "a hit on the GPU":
        name = engine.add(prompt("a", 32), new_tokens=3)
    engine.drain()
    assert engine.worker.failed_generation is not None
    assert (name in engine.finished) != (meanwhile == "an abort")
    engine.add(prompt("a", 34))
    engine.drain()
    assert engine.hits(prompt("a", 34)) >= 10
    engine.assert_nothing_is_held()


def test_one_ranks_failure_keeps_every_rank_from_saving(start, socket):
    settings = {"shared": socket, "host_bytes": 512 * BLOCK_BYTES}
    engine = stored(start, settings, distributed_executor_backend="mp", tensor_parallel_size=2)
    engine.core.collective_rpc("fail_next_load", args=(1,))
    name = engine.add(prompt("a", 14))
    (request,) = engine.scheduler.requests.values()
    engine.step()
    assert request.num_preemptions == 1
    engine.llm.abort_request([name])
    engine.drain()
    assert [engine.store.counters(group)["put_blocks"] for group in (0, 1)] == [10, 10]
