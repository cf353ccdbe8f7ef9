"""Engines on a daemon's cache."""

import os
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import kvferry
from checks import FAKE
from engine import BLOCK, BLOCK_BYTES, prompt, write_model
from kvferry.plugins import _daemon
from kvferry.plugins._vllm import settings as connector_settings
from kvferry.plugins._vllm.manager import StoreManager
from kvferry.plugins.vllm_connector import KvferryConnector
from servers import Server, daemons_at, eventually


@pytest.fixture
def serve(socket):
    started = []

    def start_daemon(size="4MiB"):
        command = [FAKE.parent / "kvferry", "serve", f"--socket={socket}", "--host-bytes", size]
        started.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        assert "serving" in started[-1].stderr.readline()
        return started[-1]

    yield start_daemon
    for daemon in started:
        daemon.kill()
        daemon.communicate()


def test_a_restarted_engine_restores_from_host_memory(serve, socket, start):
    serve()
    first = start({"shared": socket}, bare=True)
    first.hits(prompt("a", 30))
    first.stop()
    second = start({"shared": socket}, bare=True)
    assert second.hits(prompt("a", 35)) == 30
    assert second.store.counters()["host_hits"] == 30


def test_engines_with_no_settings_share_a_daemon(start, monkeypatch):
    monkeypatch.setattr(_daemon, "available_memory", lambda: 8 << 20)
    first = start(bare=True)
    first.hits(prompt("a", 10))
    first.stop()
    second = start({"shared": "True"}, bare=True)
    assert second.hits(prompt("a", 10)) == 10
    assert second.store.counters()["host_capacity_bytes"] == 4 << 20


def test_an_engine_that_cannot_be_told_apart_keeps_its_blocks_to_itself(serve, start, model):
    serve()
    (model / "model.safetensors").unlink()
    for _ in range(2):
        engine = start(bare=True)
        assert [engine.hits(prompt("a", 10)) for _ in range(2)] == [0, 10]
        engine.stop()


def test_an_operator_clears_one_model_by_its_name(serve, socket, start):
    serve()
    for clears in (False, True):
        if clears:
            command = [FAKE.parent / "kvferry", "clear", "--socket", socket]
            subprocess.run([*command, "vllm/llama"], check=True)
        found = []
        for settings in ({}, {"namespace": "tuned"}):
            engine = start(settings, bare=True)
            found.append(engine.hits(prompt("a", 10)))
            engine.stop()
        assert found == [0, 10 * clears]


@pytest.mark.parametrize("is_killed", [True, False])
def test_an_engine_starts_its_daemon_again_unless_it_was_stopped(socket, start, is_killed):
    engine = start({"shared": socket})
    (daemon,) = daemons_at(socket)
    daemon.kill() if is_killed else daemon.terminate()
    eventually(lambda: not daemons_at(socket))
    assert engine.hits(prompt("a", 10)) == 0
    if is_killed:
        eventually(lambda: engine.hits(prompt("a", 10)) == 10)
    else:
        time.sleep(0.3)
        assert not daemons_at(socket)


def kill(socket, how=psutil.Process.kill):
    (daemon,) = daemons_at(socket)
    how(daemon)
    eventually(lambda: not daemons_at(socket) and not _daemon._is_claimed(socket))


def test_a_daemon_is_started_again_with_its_own_settings(socket, start, disk, monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir(Path(socket).parent)
        _daemon.ensure_running(disk | {"shared": socket, "host_bytes": 3 << 20, "path": ["kv"]})
    engine = start({"shared": socket})
    kill(socket)
    eventually(lambda: engine.hits(prompt("a", 10)) == 10)
    counters = engine.store.counters()
    assert (counters["host_capacity_bytes"], counters["disk_capacity_bytes"]) == (3 << 20, 1 << 24)
    assert f"--path={Path(socket).parent / 'kv'}" in daemons_at(socket)[0].cmdline()


def test_an_operators_daemon_is_left_dead_where_an_engine_had_one_before(socket, serve):
    settings = {"shared": socket, "host_bytes": 1 << 20}
    _daemon.ensure_running(settings)
    kill(socket, psutil.Process.terminate)
    serve()
    kill(socket)
    _daemon.Restarter(settings)()
    time.sleep(0.5)
    assert not daemons_at(socket)


def test_a_daemon_with_a_password_is_started_again_only_with_that(socket, valkey):
    plain = {"shared": socket, "host_bytes": 1 << 20}
    valkey("ACL", "SETUSER", "engine", "on", ">a secret", "~*", "+@all")
    ours = plain | {"remote": f"valkey://engine@127.0.0.1:{valkey.port}", "password": "a secret"}
    _daemon.ensure_running(ours)
    assert "a secret" not in Path(f"{socket}.json").read_text()
    kill(socket)
    _daemon.Restarter(plain)()
    time.sleep(0.5)
    assert not daemons_at(socket)
    _daemon.Restarter(ours)()
    eventually(lambda: _daemon._is_listening(socket))


def test_an_engine_saves_though_its_daemon_died_while_it_warmed_up(socket, start, monkeypatch):
    def connect_late(*arguments):
        kill(socket)
        connect(*arguments)

    connect = StoreManager.connect
    monkeypatch.setattr(StoreManager, "connect", connect_late)
    engine = start({"shared": socket})
    eventually(lambda: engine.hits(prompt("a", 10)) == 10)
    assert engine.manager._groups[0].stored_bytes > 0


def test_an_engine_fills_a_daemon_that_comes_back_larger(socket, serve, start):
    serve(str(8 * BLOCK_BYTES))
    engine = start({"shared": socket, "packed": None}, bare=True)
    kill(socket)
    serve()
    eventually(lambda: engine.hits(prompt("a", 30)) == 30)


def test_a_socket_that_cannot_be_made_names_the_setting(socket):
    Path(f"{socket}.log").mkdir()
    with pytest.raises(kvferry.UnavailableError, match="Set 'shared'"):
        _daemon.ensure_running({"shared": socket, "host_bytes": 1 << 20})


@pytest.mark.parametrize(("value", "is_on"), [(0, False), ("off", False), (1, True), ("", True)])
def test_shared_takes_a_switch_in_any_form(socket, value, is_on):
    found = connector_settings.parse({"shared": value}).for_store.get("shared")
    assert found == (socket if is_on else None)


def test_several_processes_cannot_do_without_the_daemon(start):
    config = start().core.vllm_config
    config.parallel_config.distributed_executor_backend = "mp"
    with pytest.raises(kvferry.InvalidError, match="shared is false"):
        KvferryConnector(config, None, SimpleNamespace(hisparse_host_num_blocks=None))


def test_the_hit_rate_is_counted_in_tokens_that_the_gpu_lacked(start):
    engine = start()
    assert [engine.hits(prompt("a", blocks)) for blocks in (10, 12)] == [0, 10]
    engine.add(prompt("a", 15))
    engine.drain()
    counters = engine.store.counters()
    assert counters["request_tokens"] == (10 + 12 + 3) * BLOCK + 3
    assert counters["request_hit_tokens"] == 10 * BLOCK


def test_an_engine_with_another_meaning_misses(serve, socket, start):
    serve()
    first = start({"shared": socket}, bare=True)
    first.hits(prompt("a", 10))
    first.stop()
    other = start({"shared": socket}, bare=True, hf_overrides={"rms_norm_eps": 0.5})
    assert other.hits(prompt("a", 10)) == 0


def test_no_request_fails_when_the_daemon_is_killed_at_any_step(serve, socket, start, slow_streams):
    daemon = serve()
    engine = start({"shared": socket}, bare=True)
    for steps in range(1, 6):
        stored = prompt(f"stored {steps}", 12)
        engine.hits(stored)
        assert engine.hits(stored) == 12
        assert engine.llm.reset_prefix_cache()
        requests = {engine.add(tokens, BLOCK) for tokens in (stored, prompt(f"new {steps}", 20))}
        for _ in range(steps):
            engine.step()
        daemon.kill()
        daemon.wait()
        engine.assert_nothing_is_held()
        assert requests <= engine.finished.keys()
        daemon, deadline = serve(), time.monotonic() + 30
        while not engine.store.counters()["host_capacity"]:
            assert time.monotonic() < deadline
            time.sleep(0.02)


def test_a_missing_daemon_is_started_and_outlives_the_engine(socket, start, disk):
    first = start({"shared": socket, "host_bytes": "3MiB"} | disk)
    first.hits(prompt("a", 10))
    assert not [child for child in psutil.Process().children(True) if child.name() == "kvferry"]
    first.stop()
    second = start({"shared": socket}, bare=True)
    assert second.hits(prompt("a", 10)) == 10
    counters = second.store.counters()
    assert (counters["host_capacity_bytes"], counters["disk_capacity_bytes"]) == (3 << 20, 1 << 24)


def test_a_daemon_that_is_started_gets_its_password_in_private(socket, start, tmp_path):
    server = Server(tmp_path, password="a secret")
    try:
        with pytest.raises(kvferry.InvalidError, match="credentials"):
            _daemon.ensure_running({"shared": socket, "remote": "valkey://:x@127.0.0.1:1"})
        url = f"valkey://127.0.0.1:{server.port}"
        engine = start({"shared": socket, "remote": url, "password": "a secret"})
        engine.hits(prompt("a", 4))
        engine.store.flush()
        assert server("DBSIZE") == 4
    finally:
        server.kill()


def test_a_daemon_is_not_bound_to_the_processors_of_the_rank_that_starts_it(socket):
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("it needs two processors")
    os.sched_setaffinity(0, {min(allowed)})
    try:
        _daemon.ensure_running({"shared": socket, "host_bytes": 1 << 20})
    finally:
        os.sched_setaffinity(0, allowed)
    (daemon,) = daemons_at(socket)
    assert allowed <= set(daemon.cpu_affinity())


def test_a_daemon_that_cannot_start_says_why(socket):
    with pytest.raises(kvferry.UnavailableError, match="--path and --disk-bytes"):
        _daemon.ensure_running({"shared": socket, "host_bytes": 1 << 20, "disk_bytes": 1 << 20})


MLA = {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "kv_lora_rank": 48,
    "qk_rope_head_dim": 16,
    "head_dim": 64,
}


@pytest.mark.parametrize(
    ("config", "flags", "groups"),
    [
        ({"num_hidden_layers": 4, "fake_window": 4 * BLOCK}, {"pipeline_parallel_size": 2}, 4),
        ({"fake_window": 4 * BLOCK}, {"pipeline_parallel_size": 2}, 2),
        ({}, {"tensor_parallel_size": 2}, 2),
        (MLA, {"tensor_parallel_size": 2}, 1),
    ],
    ids=["stages with windows", "stages that lack a group", "tensor shards", "MLA is stored once"],
)
def test_ranks_in_their_own_processes_share_one_store(socket, start, model, config, flags, groups):
    write_model(model, **config)
    settings = {"shared": socket, "host_bytes": 512 * BLOCK_BYTES}
    engine = start(settings, distributed_executor_backend="mp", **flags)
    assert [engine.hits(prompt(name, 20)) for name in "aba"] == [0, 0, 20]
    assert len(engine.manager.tier.layout.groups) == groups
    assert all(engine.store.counters(group)["host_hits"] for group in range(groups))
    assert engine.llm.reset_prefix_cache(reset_connector=True)
    assert [engine.hits(prompt("a", 20)) for _ in range(2)] == [0, 20]
    engine.assert_nothing_is_held()


def test_the_counters_are_among_vllms_metrics(start):
    engine = start(disable_log_stats=False)
    assert [engine.hits(prompt("a", 10)) for _ in range(3)] == [0, 10, 10]
    values = {metric.name: getattr(metric, "value", None) for metric in engine.llm.get_metrics()}
    assert values["vllm:kvferry_host_hits"] == 20
    assert values["vllm:kvferry_host_bytes"] == engine.store.counters()["host_bytes"] > 0
