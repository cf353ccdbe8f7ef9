"""bench/vllm_server, with whole `vllm serve` processes. Its timings mean nothing here."""

import json
import os
import subprocess
import sys

import pytest

from support import ROOT

SMALL = "--lengths 256 512 --gpu-tokens 1024 --host-tokens 2048 --rounds 2 --unique-requests 4"


def compare(model, trace, *flags):
    command = [sys.executable, ROOT / "bench/vllm_server/compare.py", model, "--trace", trace]
    command += ["--out", model.parent / "out", *SMALL.split(), *flags, "--", "--enforce-eager"]
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=900, check=False
    )


@pytest.fixture
def trace(tmp_path):
    """Four conversations, two of which fit the GPU, as a Windows editor would save them."""
    lines = [json.dumps({"hash_ids": [*range(n % 4 * 8, n % 4 * 8 + 7)]}) for n in range(12)]
    (tmp_path / "trace.jsonl").write_text("\r\n".join([*lines, "", ""]), "utf-8-sig")
    return tmp_path / "trace.jsonl"


def test_it_checks_and_compares_servers(model, trace, socket):
    result = compare(model, trace, "--tiers", "none", "lru", "kvferry", "--clients=1")
    assert result.returncode == 0, result.stderr
    out = model.parent / "out"
    results = json.loads((out / "results.json").read_text())
    hits = {tier: round(found["hit_percent"]) for tier, found in results["trace"].items()}
    assert hits == {"none": 0, "lru": 67, "kvferry": 67}
    assert [check["tokens"] for check in results["restart"]] == [256, 512]
    assert "| first token, 512 tokens, restored, ms |  | " in result.stdout
    assert list(results["next_turn"]["restored"]) == ["lru", "kvferry"]
    assert results["load_gb_per_s"]["512"]["kvferry"] > 0
    assert (out / "results.png").read_bytes().startswith(b"\x89PNG")
    assert "Traceback" not in (out / "kvferry.log").read_text().split("Application startup")[1]


@pytest.mark.parametrize("text", ["", "hash_ids\n1,2\n", '{"hash_ids": 5}'])
def test_a_bad_trace_is_refused_before_any_server_starts(model, trace, text):
    trace.write_text(text)
    result = compare(model, trace)
    assert result.returncode == 1
    assert str(trace) in result.stderr
    assert not list(model.parent.glob("out/*.log"))
