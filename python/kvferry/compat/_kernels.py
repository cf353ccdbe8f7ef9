"""Whether our kernels run here. Without them no copy takes an engine's tables on the device, so a
plug-in leaves the engine its own."""

import functools
import subprocess
import sys

from kvferry._errors import logger
from kvferry.compat._runtime import context

_OLDEST_ARCHITECTURE = 80  # as in cmake/Kernels.cmake


def _known_obstacle() -> str | None:
    """What the driver tells before any device is opened."""
    info = context().info()
    if info.accelerator != "cuda":
        return None
    newest = max(context().device_info(i).architecture for i in range(info.device_count))
    if newest < _OLDEST_ARCHITECTURE:
        return f"they need sm_{_OLDEST_ARCHITECTURE} or later, and the GPU is sm_{newest}"
    return info.no_kernels


def _load() -> str | None:
    if context().info().accelerator != "cuda":
        return None
    context().device_pool([1], 1).close()  # a device's first pool loads them
    return context().info().no_kernels


def _report(obstacle: str | None) -> bool:
    if obstacle:
        logger.error("kvferry's kernels cannot run, so the engine keeps its own: %s", obstacle)
    return not obstacle


@functools.cache
def kernels_load() -> bool:
    """For a process that has chosen its device."""
    return _report(_load())


@functools.cache
def kernels_should_load() -> bool:
    """For a process that may still fork its workers, which it could not with the driver started."""
    if sys.modules["torch"].cuda.is_initialized():
        return kernels_load()
    script = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _known_obstacle as f"
    command = [sys.executable, "-c", f"{script}; print(f() or '')", *sys.path]
    return _report(subprocess.check_output(command, text=True).strip())
