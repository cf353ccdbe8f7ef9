"""Checks of arguments, and their forms for C. Each refusal is an InvalidError with the name."""

import contextlib
import io
import itertools
import operator
import os
from collections.abc import Mapping, Sequence, Set
from typing import Any

from kvferry._errors import InvalidError
from kvferry._types import PACKINGS, Packing

_MOST_ENTRIES = 65536  # KVF_MAX_PLANES; a pool has fewer files


def shown(value: Any) -> str:
    """A value for a message. Printing a tensor would take many lines, and wait for its device."""
    try:
        if shape := getattr(value, "shape", None):
            return f"{type(value).__name__} of shape {tuple(shape)}"
        if isinstance(value, list | tuple) and value and getattr(value[0], "shape", None):
            return f"a {type(value).__name__} that starts with {shown(value[0])}"
        return f"{value!r:.80}"
    except (TypeError, ValueError):  # such as an integer of thousands of digits
        return f"this {type(value).__name__}"


def refusal(name: str, wanted: str, value: object) -> InvalidError:
    return InvalidError(f"{name} must be {wanted}, not {shown(value)}")


def unsigned(name: str, value: Any, bits: int = 64) -> int:
    """Check an integer that C would otherwise cut short."""
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if not 0 <= number < 1 << bits or value is True or value is False:
        raise refusal(name, f"an integer from 0 to 2**{bits} - 1", value)
    return number


def truth(name: str, value: object) -> bool:
    try:
        return bool(value)
    except (RuntimeError, TypeError, ValueError):
        raise refusal(name, "True or False", value) from None


def choice(name: str, value: object, choices: Sequence[str]) -> int:
    if not isinstance(value, str) or value not in choices:
        raise refusal(name, f"one of {', '.join(choices)}", value)
    return choices.index(value)


def listed(name: str, values: Any, wanted: str) -> list[Any]:
    """Planes or files. A set has no order, and an open file would pass for a list of names."""
    try:
        entries = iter(values)
    except TypeError:
        entries = None
    if entries is None or isinstance(values, str | bytes | bytearray | Set | Mapping | io.IOBase):
        raise refusal(name, wanted, values)
    found = list(itertools.islice(entries, _MOST_ENTRIES + 1))
    if not found:
        raise InvalidError(f"{name} is empty")
    if len(found) > _MOST_ENTRIES:
        raise InvalidError(f"{name} has more than {_MOST_ENTRIES} entries")
    return found


def c_path(name: str, path: Any) -> bytes:
    with contextlib.suppress(TypeError, ValueError):
        encoded = os.fsencode(path)
        if encoded and b"\0" not in encoded:
            return encoded
    raise refusal(name, "the name of a file", path)


def c_device(device: int | None) -> int:
    return -1 if device is None else unsigned("device", device, 31)


def c_packing(packed: Packing | None) -> int:
    return 0 if packed is None else 1 + choice("packed", packed, PACKINGS)
