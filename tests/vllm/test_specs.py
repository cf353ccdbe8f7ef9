"""The two specs for vLLM's own OffloadingConnector."""

import dataclasses

import pytest
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

from engine import BLOCK_BYTES, prompt, write_model

RAW = {"spec_name": "KvferryOffloadingSpec", "spec_module_path": "kvferry.plugins.vllm_offloading"}
PACKED = {"spec_name": "KvferryPackedSpec", "spec_module_path": "kvferry.plugins.vllm_packed"}
SIZE = {"cpu_bytes_to_use": 256 * BLOCK_BYTES}


def worker_side(engine):
    return engine.worker.connector.kv_connector.connector_worker


@pytest.mark.parametrize("spec", [RAW, PACKED, PACKED | {"packed": "fp16"}], ids=str)
@pytest.mark.parametrize(
    ("settings", "window"),
    [
        ({"eviction_policy": "arc"}, None),
        ({"blocks_per_chunk": 4}, None),
        ({"sync_load_budget_bytes": 1 << 20}, None),
        ({}, 64),
    ],
    ids=str,
)
def test_a_prompt_comes_back(start, model, slow_streams, spec, settings, window):
    write_model(model, fake_window=window)
    engine = start(spec | SIZE | settings, connector="OffloadingConnector")
    assert [engine.hits(prompt(name, 20)) for name in "aba"] == [0, 0, 20]
    assert worker_side(engine).worker.context.counters()["bytes"] >= 40 * BLOCK_BYTES // 2


def test_a_load_may_start_within_a_chunk(start):
    engine = start(PACKED | SIZE | {"blocks_per_chunk": 4}, connector="OffloadingConnector")
    engine.hits(prompt("a", 20))
    engine.hits(prompt("a", 6))
    name = engine.add(prompt("a", 20))
    engine.drain()
    assert engine.finished[name].num_cached_tokens == 20 * 16


def test_only_the_raw_spec_shares_a_tier_among_replicated_ranks(start, monkeypatch):
    from kvferry.plugins.vllm_offloading import KvferryOffloadingSpec
    from kvferry.plugins.vllm_packed import KvferryPackedSpec

    config = worker_side(start(RAW | SIZE, connector="OffloadingConnector")).spec.config
    parallel = dataclasses.replace(config.parallel, world_size=4, local_world_size=4, tp_size=4)
    config = dataclasses.replace(config, parallel=parallel, replicated_layout=True)
    monkeypatch.setattr(CPUOffloadingSpec, "_uses_shared_region", lambda _: True)
    monkeypatch.setattr(CPUOffloadingSpec, "create_worker", lambda *_: "vLLM's")
    raw, packed = KvferryOffloadingSpec(config), KvferryPackedSpec(config)
    assert (raw.num_chunks, raw.replicated_layout, raw.create_worker(None)) == (256, True, "vLLM's")
    assert (packed.num_chunks, packed.replicated_layout) == (64, False)
