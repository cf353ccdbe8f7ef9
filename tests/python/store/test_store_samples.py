"""What release 0.1.0 wrote to a directory and to a server, in each encoding, is read whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import kvferry
from blocks import content, names

SAMPLES = Path(__file__).resolve().parent / "format-1-tiers"
ENCODINGS = [None, "bf16", "fp16", "fp8"]
SIZES = (8192, 580)
KEYS = names("sample", 2)


def blocks():
    """Noise, which needs its tails, and values of few exponents, which do not."""
    rows = np.stack([content(key, sum(SIZES)) for key in KEYS])
    rows[1] = rows[1] & 0x87 | 0x38
    return rows


def pool_of(ctx, rows):
    return ctx.pool(np.split(rows, SIZES[:1], axis=1))


def assert_is_whole(ctx, packed, **tier):
    found = np.zeros_like(blocks())
    with kvferry.Store(ctx, SIZES, namespace="sample", packed=packed, **tier) as store:
        assert store.lookup(KEYS) == len(KEYS)
        store.get(KEYS, pool_of(ctx, found), range(len(KEYS))).wait()
    assert (found == blocks()).all()


@pytest.mark.parametrize("packed", ENCODINGS)
def test_a_directory(ctx, path, packed):
    shutil.copytree(SAMPLES / (packed or "raw") / "directory", path)
    assert_is_whole(ctx, packed, path=path, disk_bytes=1 << 20)


@pytest.mark.parametrize("packed", ENCODINGS)
def test_the_values_on_a_server(ctx, serve, packed):
    """A file is a value. Its name is the key, with - in place of each colon."""
    server = serve()
    for file in (SAMPLES / (packed or "raw") / "server").iterdir():
        server("SET", file.name.replace("-", ":"), file.read_bytes())
    assert_is_whole(ctx, packed, remote=server.url)
