"""kvferry simulate, and through it the hit rates of the eviction policies."""

import gzip
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BENCH = ROOT / "bench/eviction"
SYNTHETIC = runpy.run_path(str(BENCH / "synthetic_traces.py"))
BLOCK = 64 << 20
CLIENTS = pytest.mark.parametrize(
    "client",
    [
        ["--calls=lookup"],
        ["--calls=get"],
        ["--calls=lease"],
        ["--calls=vllm", "--chunk-blocks=4", "--concurrency=4"],
    ],
    ids=lambda flags: flags[0],
)
SMALL = [[1, 2, 3], [1, 2, 4, 5], [6], [1, 2, 3]]


def as_lines(requests):
    return "".join(
        json.dumps({"timestamp": 0, "hash_ids": ids}) + "\n" for ids in requests
    ).encode()


CLEAN = as_lines(SMALL)


def save(kvferry, data, name="trace"):
    (kvferry.folder / name).write_bytes(data)
    return name


def rows(kvferry, requests, blocks, *flags):
    sizes = [f"--memory={count * BLOCK}" for count in blocks]
    return kvferry.json("simulate", save(kvferry, as_lines(requests)), *sizes, *flags)["rows"]


def test_a_small_trace_gives_the_figures_counted_by_hand(kvferry):
    result = kvferry.json("simulate", save(kvferry, CLEAN), "--memory", "256MiB,", "1G")
    assert (result["requests"], result["blocks"], result["distinct_blocks"]) == (4, 11, 6)
    assert result["best_hit_rate"] == pytest.approx(5 / 11, abs=1e-6)
    assert [row["raw_blocks"] for row in result["rows"]] == [4, 16]
    assert [round(11 * row["raw_lru"]) for row in result["rows"]] == [4, 5]
    last_line = kvferry("simulate", "trace", "--memory=1G").stdout.splitlines()[-1]
    assert last_line.split() == ["1", "GiB", "16", *["45.5%"] * 4]


def test_an_id_after_another_prefix_is_another_block(kvferry):
    result = kvferry.json("simulate", save(kvferry, as_lines([[1, 2], [3, 2], [2]])))
    assert result["distinct_blocks"] == 5


def lru_hits(requests, capacity):
    """Blocks are named by their whole prefix, and kept from the oldest to the newest."""
    kept, hits = {}, 0
    for ids in requests:
        blocks = [tuple(ids[: i + 1]) for i in range(min(len(ids), capacity))]
        hits += sum(block in kept for block in blocks)
        for block in reversed(blocks):
            kept[block] = kept.pop(block, True)
        while len(kept) > capacity:
            del kept[next(iter(kept))]
    return hits


@pytest.mark.parametrize("calls", ["lookup", "get", "vllm"])
def test_lru_evicts_the_oldest_leaf(kvferry, calls):
    requests = SYNTHETIC["make"]("chats", 500)
    blocks = sum(map(len, requests))
    for row in rows(kvferry, requests, [10, 200, 600], "--calls", calls):
        assert round(row["raw_lru"] * blocks) == lru_hits(requests, row["raw_blocks"])


def test_packing_holds_a_loop_that_raw_blocks_do_not(kvferry):
    requests = SYNTHETIC["make"]("loop", 400)  # four rounds of 1,200 blocks
    too_small, enough = rows(kvferry, requests, [1200 * 100 // 144, 1200 * 100 // 139])
    assert (too_small["packed_lru"], enough["raw_lru"], enough["packed_lru"]) == (0, 0, 0.75)


@CLIENTS
@pytest.mark.parametrize("name", SYNTHETIC["MAKERS"])
def test_the_default_policy_is_never_a_point_behind_lru(kvferry, name, client):
    for row in rows(kvferry, SYNTHETIC["make"](name, 2000), [8, 100, 250, 500, 1000], *client):
        assert row["raw_density"] >= row["raw_lru"] - 0.01, row
        assert row["packed_density"] >= row["packed_lru"] - 0.01, row


@CLIENTS
@pytest.mark.parametrize(("name", "blocks", "lead"), [("loop", 800, 0.3), ("zipf", 500, 0.05)])
def test_the_default_policy_learns_from_every_client(kvferry, name, blocks, lead, client):
    (row,) = rows(kvferry, SYNTHETIC["make"](name, 4000), [blocks], *client)
    assert row["raw_density"] >= row["raw_lru"] + lead


@pytest.mark.parametrize("calls", ["lease", "vllm"])
def test_requests_that_overlap_hide_no_loss(kvferry, calls):
    flags = ["--calls", calls, "--chunk-blocks=4", "--concurrency=8"]
    for row in rows(kvferry, SYNTHETIC["make"]("chats", 4000), [128, 256], *flags):
        assert row["raw_density"] >= row["raw_lru"] - 0.01, row


def test_a_lease_teaches_as_much_as_a_get(kvferry):
    requests = SYNTHETIC["make"]("zipf", 4000)
    get, lease = (rows(kvferry, requests, [1000], "--calls", one)[0] for one in ["get", "lease"])
    assert lease["raw_density"] == pytest.approx(get["raw_density"], abs=0.01)


def test_sizes_double_until_the_best_hit_rate(kvferry):
    result = kvferry.json("simulate", save(kvferry, as_lines(SYNTHETIC["make"]("loop", 400))))
    assert [row["raw_blocks"] for row in result["rows"]] == [16 << i for i in range(8)]
    assert result["rows"][-1]["raw_density"] == result["best_hit_rate"] == 0.75


def test_sizes_stop_where_overlapping_requests_keep_the_best_out_of_reach(kvferry):
    result = kvferry.json("simulate", save(kvferry, as_lines([[1, 2]] * 2)), "--concurrency=2")
    assert [(row["raw_blocks"], row["raw_density"]) for row in result["rows"]] == [(2, 0), (4, 0)]


@pytest.mark.parametrize(
    ("flags", "block_bytes", "packed"),
    [
        (["--model", "meta-llama/Llama-3.1-8B-Instruct"], BLOCK, "bf16"),
        (["--model=deepseek-v3-fp8", "--block-tokens=64"], 61 * 656 * 64, "fp8"),
        (["--model=llama-3.1-70b"], 512 * 320 << 10, "bf16"),
        (["--model=llama-3.1-70b-tp8"], 512 * 40 << 10, "bf16"),
        (["--model=llama-3.1-70b", "--layers=40"], 512 * 160 << 10, "bf16"),
        (["--model=llama-3.1-70b", "--heads=2"], 512 * 80 << 10, "bf16"),
        (["--model=qwen3-32b", "--kv-type=fp8"], 512 * 128 << 10, "fp8"),
        (["--layers=3", "--heads=5", "--element-size=4"], 3 * 2 * 5 * 128 * 4 * 512, "none"),
    ],
)
def test_the_model_decides_the_size_of_a_block(kvferry, flags, block_bytes, packed):
    result = kvferry.json("simulate", save(kvferry, CLEAN), "--memory=1G", *flags)
    assert (result["block_bytes"], result["packed"]) == (block_bytes, packed)
    assert result["rows"][0]["raw_blocks"] == (1 << 30) // block_bytes


def test_the_help_names_the_defaults(kvferry):
    text = kvferry("simulate", "--help").stdout
    assert f"preset ({kvferry.json('simulate', save(kvferry, CLEAN))['model']})" in text
    assert "calls (lookup)" in text


def with_ids(spell):
    return as_lines([[spell(one) for one in ids] for ids in SMALL])


SAME_TRACE = {
    "gzip": gzip.compress(CLEAN),
    "joined gzip": b"".join(map(gzip.compress, CLEAN.splitlines(keepends=True))),
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "bom": b"\xef\xbb\xbf" + CLEAN,
    "blank lines": b"\n" + CLEAN.replace(b"\n", b" \n\t\n  "),
    "no last newline": CLEAN.rstrip(),
    "other fields": CLEAN.replace(b'"timestamp": 0', '"text": "é \\" \\n {", "a": [{}]'.encode()),
    "long line": CLEAN.replace(b'"timestamp": 0', b'"text": "' + b"x" * 300_000 + b'"'),
    "string ids": with_ids(lambda one: f"{one:064x}"),
    "mixed ids": as_lines([["1", 2.0, 3], *SMALL[1:]]),
    "negative ids": with_ids(lambda one: -(2**63) + one - 1),
    "ids of 64 bits": with_ids(lambda one: 2**64 - one),
}


@pytest.mark.parametrize("form", SAME_TRACE)
def test_a_trace_saved_another_way_gives_the_same_result(kvferry, form):
    expected = kvferry.json("simulate", save(kvferry, CLEAN))
    name = save(kvferry, SAME_TRACE[form], 'día "1".jsonl')
    assert kvferry.json("simulate", name) == expected
    with (kvferry.folder / name).open("rb") as file:
        assert kvferry.json("simulate", "-", stdin=file) == expected


BAD_TRACES = {
    "trace has no blocks": as_lines([[]]),
    "line 1: it has zero bytes, as UTF-16": CLEAN.decode().encode("utf-16"),
    "line 1: a trace has one JSON object on each line, and this starts with '['": b"[\n" + CLEAN,
    "starts with '# día %s'": CLEAN + "# día %s\r\n".encode(),
    "line 4: it is not one whole JSON object": CLEAN[:-4],
    "line 1: more follows its first JSON value": CLEAN.replace(b"\n", b""),
    "line 6: it has no list named hash_ids": CLEAN + b'\n{"hash_ids": "1 2"}',
    "line 2: the id 1.5 is not an exact whole number": as_lines([[1], [1.5]]),
    "line 1: the id null is not": as_lines([[None]]),
    "line 1: an id has more than 64 bits": as_lines([[2**64]]),
    "it cannot be read: unexpected end of file": gzip.compress(CLEAN)[:-12],
    "it cannot be read: incorrect data check": gzip.compress(CLEAN)[:-8] + bytes(8),
}


@pytest.mark.parametrize("message", BAD_TRACES)
def test_a_bad_trace_is_refused_with_its_cause(kvferry, message):
    done = kvferry("simulate", save(kvferry, BAD_TRACES[message]), "--json", status=1)
    assert message in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)


def test_a_huge_file_that_is_not_text_is_refused_at_its_start(kvferry):
    os.truncate(kvferry.folder / save(kvferry, b""), 1 << 30)
    with (kvferry.folder / "trace").open("rb") as file:
        assert "line 1: it has zero bytes" in kvferry("simulate", "-", stdin=file, status=1).stderr
        assert file.tell() < 1 << 20


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "simulate needs a trace"),
        (["día %s"], 1, "día %s: No such file or directory"),
        (["."], 1, "Is a directory"),
        (["trace", "--memory=64"], 2, "--memory: 64 B must hold from 1 to"),
        (["trace", "--memory=1G,lots"], 2, "--memory: 'lots' is not a size"),
        (["trace", "--calls=put"], 2, "'put' is not one of lookup, get, lease, vllm"),
        (["trace", "--model=org/new"], 1, "'org/new' is no file or folder"),
        (["trace", "--model=."], 1, "./config.json: No such file"),
        (["trace", "--model=.", "--layers=2"], 2, "change a preset, not a config.json"),
        (["trace", "--model-type=llama"], 2, "--model-type needs a config.json"),
        (["trace", "--kv-type=fp8", "--element-size=2"], 2, "either --kv-type or --element-size"),
        (["trace", "--block-tokens=65536"], 2, "with this model and --block-tokens"),
    ],
)
def test_a_mistake_is_named(kvferry, arguments, status, message):
    assert message in kvferry("simulate", *arguments, status=status).stderr


def test_the_benchmark_reports_the_lead_that_the_command_gives(kvferry):
    (row,) = rows(kvferry, SYNTHETIC["make"]("loop", 2000), [600], "--calls=lease")
    program = Path(os.environ.get("KVF_BUILD", ROOT / "build")) / "kvferry"
    flags = [kvferry.folder / "trace", "--command", program, "--blocks=600", "--clients=lease"]
    text = subprocess.check_output([sys.executable, BENCH / "hit_rates.py", *flags], text=True)
    _, whole, *quarters, _ = text.splitlines()
    assert f"{100 * (row['raw_density'] - row['raw_lru']):+6.2f} at    600 raw" in whole
    assert len(quarters) == 4
