"""Logs a failed copy when it fails, where the library would wait for the engine's next call."""

import functools
import os
import threading

from kvferry import _native


def _log_forever(seen: int) -> None:
    while True:
        seen = _native.log_next_failure(seen)


@functools.cache
def log_failures_promptly() -> None:
    arguments = (_native.failures(),)
    threading.Thread(target=_log_forever, args=arguments, name="kvf-log", daemon=True).start()


os.register_at_fork(after_in_child=log_failures_promptly.cache_clear)
