"""An interpreter that ends with work queued, and every ticket dropped, loses none of it."""

import os
import shutil
import time

import numpy as np
import pytest

import kvferry
from leaver import CHAINS, ITEMS, content
from support import HERE, run_python
from test_fake_driver import FAKE

ON_THE_FAKE = {"LD_LIBRARY_PATH": str(FAKE), "KVF_FAKE_ABORT": "1", "KVF_FAKE_LATENCY_US": "2000"}


def check_arrivals(ctx, seed, directory):
    for chain in range(CHAINS):
        rows = content(seed, chain)
        assert (directory / f"{chain}.bin").read_bytes() == rows.tobytes(), (seed, chain)
        loaded = np.zeros_like(rows)
        pool, path = ctx.pool(loaded), directory / f"{chain}.store"
        with kvferry.Store(
            ctx, pool, namespace="n", path=path, disk_bytes=4 * rows.nbytes
        ) as store:
            store.get([str(item) for item in range(ITEMS)], pool, range(ITEMS)).wait(60)
        assert np.array_equal(loaded, rows), (seed, chain)


@pytest.mark.parametrize(
    ("accelerator", "variables"),
    [
        pytest.param("none", {}, id="host"),
        pytest.param("cuda", ON_THE_FAKE, id="fake", marks=pytest.mark.fake_driver),
        pytest.param("cuda", {}, id="gpu", marks=pytest.mark.gpu),
    ],
)
def test_exit_finishes_the_chains_of_many_threads(ctx, tmp_path, accelerator, variables):
    seed = 1000 * int(os.environ.get("KVF_TEST_SEED", "1"))
    end = time.monotonic() + float(os.environ.get("KVF_TEST_SOAK_SECONDS", "1"))
    while True:
        directory = tmp_path / str(seed)
        directory.mkdir()
        result = run_python(HERE / "leaver.py", accelerator, seed, directory, **variables)
        assert not result.stderr, f"seed {seed}: {result.stderr}"
        check_arrivals(ctx, seed, directory)
        shutil.rmtree(directory)
        seed += 1
        if time.monotonic() > end:
            break
