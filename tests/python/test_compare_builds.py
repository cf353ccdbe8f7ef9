import subprocess
import sys
from pathlib import Path

import torch

import kvferry
from support import ROOT

SITE = Path(kvferry.__file__).parents[1]


def compare(*arguments):
    command = [sys.executable, ROOT / "bench/compare_builds.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def test_every_case_gets_four_times_and_a_ratio():
    result = compare(SITE, SITE, "--rounds=1")
    assert result.returncode == 0, result.stderr
    rows = [line.rsplit(maxsplit=5) for line in result.stdout.splitlines()[1:]]
    assert len(rows) == (22 if torch.cuda.is_available() else 13)
    assert all(float(figure) > 0 for row in rows for figure in row[1:])


def test_a_folder_without_the_package_is_refused(tmp_path):
    """Python would otherwise time whichever kvferry is installed."""
    result = compare(SITE, tmp_path)
    assert result.returncode == 2
    assert str(tmp_path) in result.stderr
