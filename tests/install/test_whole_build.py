"""A default build has every part, for every driver, or it fails and names what it lacks."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kvferry

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("KVF_BUILD", ROOT / "build")).resolve()


def configure(folder, *flags, **variables):
    command = ["cmake", "-S", ROOT, "-B", folder, "-DKVF_TESTS=OFF", *flags]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    return done.returncode, " ".join(done.stderr.split())


def test_missing_libraries_stop_the_build_and_are_named(tmp_path):
    hidden = [f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"]
    status, errors = configure(tmp_path, *hidden)
    assert status != 0
    assert "install liburing-dev libxxhash-dev libmd-dev libhiredis-dev" in errors


def test_without_nvcc_the_kernels_have_to_be_turned_off(tmp_path):
    compiler = f"-DCMAKE_C_COMPILER={shutil.which('cc')}"
    assert configure(tmp_path, compiler, "-DKVF_KERNELS=OFF")[0] == 0
    hidden = [f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DCMAKE_FIND_ROOT_PATH_MODE_PROGRAM=ONLY"]
    status, errors = configure(tmp_path, *hidden, "-DKVF_KERNELS=ON")
    assert status != 0
    assert "the CUDA kernels need nvcc" in errors


def test_without_python_the_package_has_to_be_turned_off(tmp_path):
    flags = ["-DKVF_KERNELS=OFF", "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON"]
    status, errors = configure(tmp_path, *flags)
    assert status != 0
    assert "needs the headers of Python" in errors
    assert configure(tmp_path, *flags, "-DKVF_PYTHON=OFF")[0] == 0


@pytest.fixture(scope="module")
def oldest_assembler():
    """That of CUDA 12.0, which the drivers of that version also contain."""
    target = BUILD / "ptxas-12.0"
    if not target.exists():
        install = [
            "install",
            "-q",
            "--no-deps",
            "--target",
            target,
            "nvidia-cuda-nvcc-cu12==12.0.76",
        ]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return target / "nvidia/cuda_nvcc/bin/ptxas"


@pytest.mark.parametrize(
    ("binary", "kernel"),
    [
        (kvferry._native.__file__, "kvf_copy_many"),
        (kvferry._native.__file__, "kvf_unpack_many"),
        (BUILD / "kvferry", "bench_check"),
    ],
    ids=["copies", "packing", "benchmark"],
)
def test_cuda_12_0_compiles_the_embedded_kernels(oldest_assembler, tmp_path, binary, kernel):
    texts = re.findall(rb"\n\.version [^\0]+", Path(binary).read_bytes())
    ptx = max((text for text in texts if f".entry {kernel}(".encode() in text), key=len)
    (tmp_path / "kernels.ptx").write_bytes(ptx)
    subprocess.run([oldest_assembler, "-arch=sm_90", "kernels.ptx"], cwd=tmp_path, check=True)
    assert kernel.encode() in (tmp_path / "elf.o").read_bytes()
