"""scikit-build-core, which also asks pip for nvcc where cmake/Kernels.cmake would find none."""

import os
import shutil
from pathlib import Path
from typing import Any

from scikit_build_core import build


def _nvcc_requirements() -> list[str]:
    toolkits = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    toolkits += ["/usr/local/cuda", os.environ.get("VENV", ".venv") + "/nvcc/nvidia/cu13"]
    folders = [*os.get_exec_path(), *(f"{toolkit}/bin" for toolkit in toolkits if toolkit)]
    is_wanted = "KVF_KERNELS=OFF" not in os.environ.get("CMAKE_ARGS", "")
    if not is_wanted or shutil.which("nvcc", path=os.pathsep.join(folders)):
        return []
    lines = Path(__file__).with_name("nvcc-requirements.txt").read_text().splitlines()
    return [line for line in lines if not line.startswith("#")]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *_nvcc_requirements()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *_nvcc_requirements()]


def __getattr__(hook: str) -> Any:
    return getattr(build, hook)
