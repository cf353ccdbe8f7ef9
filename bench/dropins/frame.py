"""What a case of the drop-in benchmark is, and how it is timed."""

import dataclasses
import functools
import importlib
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

import kvferry.compat

Call = Callable[[], object]
Record = dict[str, Any]

OURS, NATIVE = "drop-in", "native"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUND_SECONDS, MOST_CALLS = 0.01, 200  # few enough calls that no queue fills


@dataclasses.dataclass(frozen=True)
class Case:
    """One request, and the ways to make it. Each way only enqueues."""

    call: str
    request: str
    bytes: int
    ours: Call
    # By label, each at its best settings. A stand-in's label starts with "baseline".
    peers: Mapping[str, Call]
    clear: Call  # spoils the destination
    is_right: Callable[[], bool]
    native: Call | None = None  # the same request through kvferry.Context


def noise(*shape: int, device: str = DEVICE) -> Any:
    """Random bytes. On "cpu" they are pinned if there is a GPU."""
    values = torch.randint(0, 256, shape, dtype=torch.uint8, device=DEVICE)
    if device == DEVICE:
        return values
    return torch.empty(shape, dtype=torch.uint8, pin_memory=True).copy_(values)


@functools.cache
def import_peer(module: str) -> Any:
    """An engine's module, or None where it cannot run."""
    try:
        return importlib.import_module(module) if DEVICE == "cuda" else None
    except Exception as error:
        print(f"no peer {module}: {error!r:.300}", file=sys.stderr)
        return None


def _drain() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    else:
        kvferry.compat.synchronize()


def _time_round(call: Call, calls: int) -> tuple[float, float]:
    """Seconds a call: until the last has returned, and until the last has finished."""
    _drain()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    submitted = time.perf_counter()
    _drain()
    return (submitted - start) / calls, (time.perf_counter() - start) / calls


def _verify(case: Case, call: Call) -> None:
    case.clear()
    _drain()
    if case.is_right():
        raise RuntimeError("the check passes with no copy")
    _time_round(call, 1)
    kvferry.compat.synchronize()
    if not case.is_right():
        raise RuntimeError("wrong bytes")


def measure(case: Case, rounds: int) -> Record:
    """Verify each way, then time them in turns. One that fails is reported, and left out."""
    ways = {OURS: case.ours, **({NATIVE: case.native} if case.native else {}), **case.peers}
    results: dict[str, Record] = {}
    calls: dict[str, int] = {}
    for name, call in ways.items():
        try:
            _verify(case, call)
            # A first call starts threads, and a round of few calls would time only their waking.
            fastest = min(_time_round(call, 1)[1] for _ in range(3))
            calls[name] = max(1, min(MOST_CALLS, int(ROUND_SECONDS / fastest)))
        except Exception as error:
            results[name] = {"error": f"{type(error).__name__}: {error}"[-600:]}
    samples = [
        {name: _time_round(ways[name], calls[name]) for name in calls} for _ in range(rounds)
    ]
    for name in calls:
        submit, total = (statistics.median(s[name][i] for s in samples) for i in range(2))
        results[name] = {
            "submit_us": 1e6 * submit,
            "total_us": 1e6 * total,
            "gbps": case.bytes / total / 1e9,
        }
    return {"call": case.call, "request": case.request, "bytes": case.bytes, "ways": results}


def measure_link(size: int, rounds: int) -> dict[str, float]:
    """GB/s of one plain copy in each direction."""
    host, device = noise(size, device="cpu"), noise(size)
    copies: dict[str, Call] = {
        "to_device": lambda: device.copy_(host, non_blocking=True),
        "to_host": lambda: host.copy_(device, non_blocking=True),
    }
    return {
        name: size / statistics.median(_time_round(copy, 1)[1] for _ in range(rounds)) / 1e9
        for name, copy in copies.items()
    }
