"""The context that all drop-ins share, and how its errors reach an engine."""

import functools
import os
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from kvferry._context import Context
from kvferry._errors import Error, InvalidError, WaitTimeoutError
from kvferry._native import failures

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# An engine's own copies fail across two registrations, and it does not know where ours would meet.
_PIN_CHUNK_BYTES = 1 << 40

_context: Context | None = None
_lock = threading.Lock()
_failures_seen = 0


def _forget_parent() -> None:
    global _context, _lock
    _context, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_parent)


def context() -> Context:
    """The context of every drop-in in this process, made on first use. Do not close it."""
    global _context
    if _context is None:
        with _lock:
            _context = _context or Context(pin_chunk_bytes=_PIN_CHUNK_BYTES)
    return _context


def synchronize(timeout: float | None = None) -> None:
    """Wait for the drop-ins' copies. Raise, once, the first kvferry.Error that none has raised.

    With no timeout every copy is over by then, so their memory can be freed after an error too.
    """
    errors: list[Error] = []
    while _context is not None:
        try:
            _context.synchronize(timeout)
            break
        except Error as error:
            errors.append(error)
            if timeout is not None or isinstance(error, InvalidError):  # that one would recur
                break
    if errors:
        raise errors[0]


def wait_for_copies() -> None:
    """For an engine's call that comes before a free. As a drop_in, it could raise and not wait."""
    try:
        synchronize()
    except Error as error:
        raise RuntimeError(f"an earlier copy failed: {error}") from error


def raise_earlier_failure() -> None:
    """Raise, once, the error of a copy that failed after its call returned. Never waits."""
    global _failures_seen
    count = failures()
    if count == _failures_seen:
        return
    try:
        synchronize(0)
    except WaitTimeoutError:
        return  # the failed copy may be among those still running, so the next call looks again
    except Error as error:
        _failures_seen = count
        error.args = (f"an earlier copy failed, so this call did nothing: {error}",)
        raise
    _failures_seen = count


def drop_in(call: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a call raise as the engines do: RuntimeError, with the kvferry.Error as its cause."""

    @functools.wraps(call)
    def guarded(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        try:
            if failures() != _failures_seen:
                raise_earlier_failure()
            return call(*arguments, **keywords)
        except Error as error:
            raise RuntimeError(f"{call.__name__}: {error}") from error

    return guarded
