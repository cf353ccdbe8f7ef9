"""SGLang's scheduler and radix cache drive the linker. The forward pass checks every byte."""

import signal
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.multiprocess import MultiProcessCollector

from daemons import counters, damage_last_block, kill_daemon
from engine import PAGE, EngineError, linker, prompt
from fake_forward import ANSWER
from models import CONFIGS, write_model
from servers import daemons_at, eventually

PAGE_BYTES = PAGE * 2 * 2 * 2 * 32 * 2  # layers, K and V, heads, values, bytes
# For two ranks and 10 pages. MLA's are saved once, and SGLang drops some of a window early.
BLOCKS = {"mha": 20, "mla": 10, "sparse": 20, "window": 36, "mamba": 22}


@pytest.mark.parametrize("kind", CONFIGS)
def test_two_ranks_restore_every_kind_of_pool(start, socket, tmp_path, kind):
    engine = start(write_model(tmp_path / "model", kind), linker(socket) | {"tp_size": 2})
    assert engine.run(prompt("a", 10)) == 0
    eventually(lambda: counters(socket)["put_blocks"] == BLOCKS[kind])
    assert engine.run(prompt("b", 8)) == 0
    engine.forget()
    fork = prompt("b", 7)[:-1] + prompt("c", 2)
    names = [engine.send(tokens, new_tokens=3) for tokens in (prompt("a", 12), fork)]
    assert engine.results(names) == [10, 0 if kind == "mamba" else 7]  # no state is at the fork
    assert counters(socket)["host_hits"] > 0


@pytest.mark.parametrize("tree", ["rust", "python"])
def test_both_radix_trees_restore(start, socket, model, monkeypatch, tree):
    """The other tests have SGLang's default, Rust, which it quietly drops on a newer PyTorch."""
    monkeypatch.setenv("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND", tree)
    engine = start(model, linker(socket))
    mapped = Path(f"/proc/{engine.ranks[0].pid}/maps").read_text()
    assert ("rust_tree_core" in mapped) == (tree == "rust")
    engine.run(prompt("a", 10))
    engine.forget()
    assert engine.run(prompt("a", 12)) == 10


def test_pools_that_sglang_describes_are_restored_too(start, socket, tmp_path, monkeypatch):
    monkeypatch.setattr("kvferry.plugins._sglang.device_pools._is_plain", lambda _: False)
    engine = start(write_model(tmp_path / "model", "sparse"), linker(socket))
    engine.run(prompt("a", 10))
    engine.forget()
    assert engine.run(prompt("a", 12)) == 10


def test_replicas_share_pages_and_answers_but_salts_do_not(start, socket, model):
    first, second = [start(model, linker(socket, packed="bf16") | {"dp_rank": n}) for n in (0, 1)]
    question = prompt("a", 4)
    first.run(question, new_tokens=PAGE + 1)
    eventually(lambda: counters(socket)["put_blocks"] == 5)
    assert second.run(question + [ANSWER] * (PAGE + 1)) == 5
    assert second.run(question, cache_salt="another tenant") == 0
    tokens = [counters(socket)[name] // PAGE for name in ("request_tokens", "request_hit_tokens")]
    assert tokens == [4 + 5 + 4, 5]


def test_without_a_daemon_each_rank_has_a_store_of_its_own(start, model, disk):
    flags = linker("false", **disk) | {"tp_size": 2}
    first = start(model, flags)
    first.run(prompt("a", 10))
    first.stop()
    assert len(list(Path(disk["path"]).iterdir())) == 2
    assert start(model, flags).run(prompt("a", 12)) == 10


def test_a_prefix_that_stays_on_the_device_outlives_what_follows_it(start, socket, model):
    engine = start(model, linker(socket, host_bytes=20 * PAGE_BYTES, eviction="lru"))
    system = prompt("system", 4)[:-1]
    for turn in range(8):
        engine.run(system + prompt(turn, 4))
    engine.stop()
    assert counters(socket)["host_evictions"] > 0
    assert start(model, linker(socket)).run(system + prompt(7, 4)) == 8


def test_a_damaged_shard_is_computed_again_by_both_ranks(start, socket, model, disk):
    flags = linker(socket, **disk) | {"tp_size": 2}
    first = start(model, flags)
    first.run(prompt("a", 10))
    first.stop()
    kill_daemon(socket, signal.SIGTERM)
    damage_last_block(disk["path"])
    second = start(model, flags)
    assert second.run(prompt("a", 10)) == 0
    assert counters(socket)["damaged"] == 1
    second.forget()
    assert second.run(prompt("a", 10)) == 10


def test_another_machine_restores_through_a_server(
    start, new_socket, valkey, tmp_path, monkeypatch
):
    monkeypatch.setattr("kvferry.plugins._sglang.lookups._REMOTE_LOOKUP_SECONDS", 60)
    here, there = new_socket(), new_socket()
    first = start(write_model(tmp_path / "model", "mamba"), linker(here, remote=valkey.url))
    first.run(prompt("a", 10))
    eventually(lambda: counters(here)["remote_writes"] == 11)
    second = start(write_model(tmp_path / "copy", "mamba"), linker(there, remote=valkey.url))
    assert second.run(prompt("a", 12)) == 10
    valkey.kill()
    assert second.run(prompt("b", 9)) == 0


def test_requests_survive_a_frozen_daemon_and_a_dead_one_starts_again(start, socket, model):
    engine = start(model, linker(socket, remote_timeout="0.5s"))
    engine.run(prompt("a", 10))
    engine.forget()
    [daemon] = daemons_at(socket)
    daemon.suspend()
    assert engine.run(prompt("a", 10)) == 0
    kill_daemon(socket)

    def is_restored():
        engine.forget()
        return engine.run(prompt("a", 10)) == 10

    eventually(is_restored, seconds=60)


def test_pages_go_only_to_engines_that_compute_the_same(start, socket, tmp_path):
    def hits(flags=None, folder="model", namespace=None, **model):
        flags = linker(socket, namespace=namespace) | (flags or {})
        engine = start(write_model(tmp_path / folder, "mla", **model), flags)
        pages = engine.run(prompt("a", 4))
        engine.stop()
        return pages

    assert hits() == 0
    assert hits({"tp_size": 2, "served_model_name": "other"}, folder="copy") == 4
    assert hits(weights=1) == 0
    assert hits(namespace="mine") == 0
    assert hits({"json_model_override_args": '{"rms_norm_eps": 0.001}'}) == 0
    assert hits({"dtype": "float16"}) == 0


def test_new_weights_leave_the_shared_pages_alone(start, socket, model, tmp_path):
    engine = start(model, linker(socket))
    engine.run(prompt("a", 10))
    engine.forget()
    eventually(lambda: engine.control("UpdateCacheLinker", attach=False).success)  # once it is idle
    newer = write_model(tmp_path / "newer", weights=1)
    assert engine.control("UpdateWeightFromDisk", model_path=str(newer), load_format="auto").success
    assert engine.control("UpdateCacheLinker", attach=True).success
    assert engine.run(prompt("a", 12)) == 0
    engine.forget()
    assert engine.run(prompt("a", 12)) == 12
    engine.flush()
    assert engine.run(prompt("a", 12)) == 0
    assert start(model, linker(socket)).run(prompt("a", 12)) == 10


def test_the_counters_are_among_sglangs_metrics(start, socket, model, metrics_folder):
    engine = start(model, linker(socket) | {"enable_metrics": True, "served_model_name": "m"})
    engine.run(prompt("a", 10))
    engine.forget()
    engine.run(prompt("a", 10))
    registry = CollectorRegistry()
    MultiProcessCollector(registry, metrics_folder)
    labels = {"model_name": "m", "rank": "dp0-pp0-cp0-tp0"}
    eventually(lambda: registry.get_sample_value("sglang:kvferry_host_hits_total", labels) == 10)
    assert registry.get_sample_value("sglang:kvferry_host_capacity_bytes", labels) == 32 << 20


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        ({"name_space": "a"}, {}, "has no setting 'name_space'. Did you mean 'namespace'?"),
        ({}, {"checkpoint_engine_wait_weights_before_ready": True}, "Set 'namespace'"),
    ],
)
def test_a_wrong_launch_says_what_to_change(start, socket, model, settings, flags, message):
    with pytest.raises(EngineError, match=message):
        start(model, linker(socket, **settings) | flags)
    assert not daemons_at(socket)
