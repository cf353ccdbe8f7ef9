"""A daemon of the benchmark's own, and the linker's configuration for it."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def daemon(socket: Path, host_bytes: int) -> Iterator["subprocess.Popen[bytes]"]:
    # LRU, as in HiCache, so that both hold the same prompts.
    flags = [f"--socket={socket}", f"--host-bytes={host_bytes}", "--eviction=lru"]
    with subprocess.Popen(["kvferry", "serve", *flags]) as process:
        try:
            while not socket.exists():
                if process.poll() is not None:
                    raise RuntimeError("the daemon did not start")
                time.sleep(0.01)
            yield process
        finally:
            process.terminate()


def linker_config(socket: Path, load_mode: str) -> dict[str, Any]:
    return {
        "linker": "KvferryLinker",
        "linker_module_path": "kvferry.plugins.sglang_linker",
        "linker_extra_config": {"shared": str(socket)},
        "load_mode": load_mode,
        "prefetch_policy": "wait_complete",
    }
