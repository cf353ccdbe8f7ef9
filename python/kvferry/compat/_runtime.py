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
_unraised: list[Error] = []


def _forget_parent() -> None:
    global _context, _lock
    _context, _lock = None, threading.Lock()
    _unraised.clear()


os.register_at_fork(after_in_child=_forget_parent)


def _open() -> Context:
    made = Context(pin_chunk_bytes=_PIN_CHUNK_BYTES)
    made._raise_at_submit()  # no engine reads a ticket
    return made


def context() -> Context:
    """The context of every drop-in in this process, made on first use. Do not close it."""
    global _context
    if _context is None:
        with _lock:
            _context = _context or _open()
    return _context


def _take_unraised() -> list[Error]:
    with _lock:
        errors = _unraised[:]
        del _unraised[: len(errors)]
    return errors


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
    if errors := _take_unraised() + errors:
        raise errors[0]


def wait_for_copies() -> None:
    """For an engine's call that comes before a free."""
    try:
        synchronize()
    except Error as error:
        raise RuntimeError(f"an earlier copy failed: {error}") from error


def _collect_failures() -> None:
    """Move the error of a copy that failed after its call returned to `_unraised`. Never waits."""
    global _failures_seen
    count = failures()
    try:
        synchronize(0)
    except WaitTimeoutError:
        pass  # the failed copy may be among those still running, so the next call looks again
    except Error as error:
        _unraised.append(error)
    else:
        _failures_seen = count


def _call_after_failure(call: Callable[[], _Result]) -> _Result:
    """The call does its work first. One that copies nothing has a result to keep, and so passes."""
    _collect_failures()
    if not _unraised:
        return call()
    copies = context().counters()["copies"]
    result = call()
    if context().counters()["copies"] > copies and (errors := _take_unraised()):
        errors[0].args = (f"this call did its work, but an earlier copy failed: {errors[0]}",)
        raise errors[0]
    return result


def drop_in(call: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a call raise as the engines do: RuntimeError, with the kvferry.Error as its cause."""

    @functools.wraps(call)
    def guarded(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        try:
            if failures() != _failures_seen:
                return _call_after_failure(functools.partial(call, *arguments, **keywords))
            return call(*arguments, **keywords)
        except Error as error:
            raise RuntimeError(f"{call.__name__}: {error}") from error

    return guarded
