"""Errors, checks of arguments, and the log."""

import logging
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

logger = logging.getLogger("kvferry")


class Error(Exception):
    """The base of every error that kvferry raises."""

    failed: Sequence[int] = ()
    """From Ticket.wait: the positions in the id or span lists that failed."""


class WaitTimeoutError(Error, TimeoutError):
    """A wait timed out. The work goes on."""


class InvalidError(Error, ValueError, TypeError):
    """An argument has a bad value or type. No byte moved."""


class RangeError(Error, IndexError):
    """An id is outside its pool."""


class NoMemoryError(Error, MemoryError):
    """Memory, threads or descriptors ran out."""


class UnavailableError(Error):
    """There is no driver, or a forced route declines the request."""


class DriverError(Error):
    """The driver refused one call. The next copy can work."""


class DeviceLostError(Error):
    """No copy on that device can work again."""


class FileError(Error, OSError):
    """A file operation failed, or met the end of the file."""


class CaptureError(Error):
    """The stream is capturing a graph. The capture stays valid."""


class ForkedError(Error):
    """The object belongs to the parent of this process."""


class DamagedError(Error):
    """An item of a packed pool does not unpack."""


class MissError(Error, LookupError):
    """A store lacks a block, or found it damaged."""


_BY_STATUS: dict[int, type[Error]] = {
    1: WaitTimeoutError,
    2: InvalidError,
    3: RangeError,
    4: NoMemoryError,
    5: UnavailableError,
    6: DriverError,
    7: DeviceLostError,
    8: FileError,
    9: CaptureError,
    10: ForkedError,
    11: DamagedError,
    12: MissError,
}


def make_error(status: int, message: str, os_error: int, failed: list[int] | None) -> Error:
    error = _BY_STATUS.get(status, Error)(message)
    error.failed = failed or []
    if os_error and isinstance(error, OSError):
        error.errno = os_error
    return error


def close_after_block(close: Callable[[], None], raised: type[BaseException] | None) -> None:
    try:
        close()
    except Error:
        if raised is None:  # else it would hide the exception that ended the block
            raise


def log(level: int, message: bytes) -> None:
    logger.log((logging.ERROR, logging.WARNING, logging.DEBUG)[level], "%s", os.fsdecode(message))


def unsigned(name: str, value: Any, bits: int = 64) -> int:
    """Check an integer that C would otherwise cut short."""
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if not 0 <= number < 1 << bits:
        raise InvalidError(f"{name} must be an integer from 0 to 2**{bits} - 1, not {value!r:.80}")
    return number


def choice(name: str, value: object, choices: Sequence[str]) -> int:
    if not isinstance(value, str) or value not in choices:
        raise InvalidError(f"{name} must be one of {', '.join(choices)}, not {value!r:.80}")
    return choices.index(value)
