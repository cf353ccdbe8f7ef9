"""Runs the checks of one engine in a process of their own, against the fake driver."""

import os
import subprocess
import sys
from pathlib import Path

import kvferry
from released import unpack

HERE = Path(__file__).resolve().parent
FAKE = Path(os.environ.get("KVF_FAKE_CUDA_DIR", HERE.parents[1] / "build" / "fake_cuda")).resolve()


def run_inside(requirements, *arguments, **variables):
    """Return what Python printed, with these packages on its path."""
    folders = [*map(unpack, requirements), Path(kvferry.__file__).parents[1], HERE]
    folders += [HERE.parent / "python" / "compat", *os.environ.get("PYTHONPATH", "").split(":")]
    variables |= {"PYTHONPATH": ":".join(map(str, folders)), "LD_LIBRARY_PATH": str(FAKE)}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
        check=False,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def check_inside(requirements, name, **variables):
    output = run_inside(requirements, "-m", "pytest", "-q", "--tb=short", HERE / name, **variables)
    assert " passed" in output
    assert "skipped" not in output
