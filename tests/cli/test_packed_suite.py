import json
import random
import struct
import subprocess
import sys
from pathlib import Path

import pytest

PLOT = Path(__file__).resolve().parents[2] / "bench/plot.py"
SIZES = ["--model", "llama-3.1-8b", "--layers", "2"]


@pytest.fixture
def sample(tmp_path):
    normal = random.Random(1).gauss
    path = tmp_path / "sample"
    path.write_bytes(b"".join(struct.pack("<f", normal(0, 1))[2:] for _ in range(50_000)))
    return ["--kv-sample", str(path)]


@pytest.mark.parametrize("gpu", [False, True])
def test_every_case_is_verified(kvferry, sample, gpu):
    rows = kvferry.tiny_bench("packed", *SIZES, *sample, gpu=gpu)["rows"]
    cases = [("real", "host"), ("real", "file"), ("random", "host")]
    assert [(row["data"], row["tier"]) for row in rows] == [c for c in cases for _ in range(2)]
    for row in rows:
        assert row["verified"]
        assert row["baselines"]["raw"]["verified"]
        assert row["packing_ratio"] == pytest.approx(1.42 if row["data"] == "real" else 1, abs=0.01)
        assert (row.get("of_link") is not None) == (gpu and row["tier"] == "host")
    assert not list(kvferry.folder.iterdir())


def test_real_values_need_a_sample(kvferry):
    skipped, *rows = kvferry.tiny_bench("packed", *SIZES)["rows"]
    assert "--kv-sample" in skipped["why"]
    assert {row["data"] for row in rows} == {"random"}
    assert "cannot read 'none'" in kvferry("bench", "--kv-sample", "none", status=2).stderr


def test_wrong_bytes_are_noticed(kvferry, sample):
    rows = kvferry.tiny_bench("packed", *SIZES, *sample, fault="drop", status=1)["rows"]
    assert {row["state"] for row in rows} == {"wrong bytes"}


def test_the_pieces_of_raw_and_packed_pools_make_a_plot(kvferry, sample, tmp_path):
    flags = ["--piece", "2K", "--no-baselines", *sample]
    run = kvferry.tiny_bench("pieces", "packed-pieces", *flags, gpu=True)
    packed = [row["piece_bytes"] for row in run["rows"] if row["suite"] == "packed-pieces"]
    assert packed == [1024, 1024, 2048, 2048]
    (tmp_path / "run.json").write_text(json.dumps(run))
    subprocess.run([sys.executable, PLOT, "run.json"], cwd=tmp_path, check=True)
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")
