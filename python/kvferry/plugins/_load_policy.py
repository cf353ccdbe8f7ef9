"""Chooses how much of a prefix to load, where a disk or a server may be slower than computing."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from kvferry._errors import NoMemoryError
from kvferry._lease import Lease
from kvferry._store import Store
from kvferry.plugins._prefill import PrefillTime

_LOWER_TIERS = ("disk", "remote")
# A request waits this share of its time to compute for a tier's first reads to show its speed.
_PATIENCE = 0.02


@dataclass(frozen=True, slots=True)
class Blocks:
    """Consecutive blocks of a request that the GPU lacks and the store has."""

    owner: object
    tiers: Sequence[str | None]
    stored_bytes: float  # of each
    start: int  # the position of the first token that they spare
    ends: Sequence[int]  # the position that the request would reach with each; `start` if none
    prefetch: Callable[[int], Lease]  # from that one on


class LoadPolicy:
    def __init__(self, store: Store, prefill: PrefillTime) -> None:
        self._store, self._prefill = store, prefill
        self._accepted: Counter[str] = Counter()  # bytes that the store has not been asked for yet
        self._prefetch: Lease | None = None
        self._prefetch_owner: object = None  # the last
        self._prefetch_start = 0.0

    def count_worth_loading(self, blocks: Blocks) -> int | None:
        """How many of the leading blocks give the earliest first token. None: ask again soon."""
        lower = [tier for tier in _LOWER_TIERS if tier in blocks.tiers]
        if not lower or not self._prefill.is_known:
            return len(blocks.tiers)
        tiers, counters = np.array(blocks.tiers), self._store.counters()
        saved = self._prefill.seconds(blocks.start, np.array(blocks.ends))
        gains, is_unknown = saved, False
        for tier in lower:
            read = np.cumsum(tiers == tier) * blocks.stored_bytes
            backlog = self._accepted[tier]
            if not self._prefetches_for(blocks.owner):
                backlog += counters[f"{tier}_read_backlog_bytes"]
            speed = counters[f"{tier}_read_bytes_per_second"]
            is_unknown |= not speed
            gains = gains - np.where(read, (read + backlog) / max(speed, 1), 0)
        count = len(gains) - int(np.argmax(np.append(0, gains)[::-1]))
        is_idle = not any(counters[f"{tier}_read_backlog_bytes"] for tier in lower)
        # A prefetch may read nothing, and its request must not go on to wait for another.
        is_free = self._prefetch is None and self._prefetch_owner is not blocks.owner
        if count < len(gains) and is_idle and is_free:
            self._start_prefetch(blocks, count)
        if is_unknown and self._prefetches_for(blocks.owner):
            waited = time.monotonic() - self._prefetch_start
            return None if waited < _PATIENCE * saved[-1] else count
        return count

    def _prefetches_for(self, owner: object) -> bool:
        return self._prefetch is not None and self._prefetch_owner is owner

    def _start_prefetch(self, blocks: Blocks, first: int) -> None:
        """It measures the tier again, and the next request finds the blocks in host memory."""
        with contextlib.suppress(NoMemoryError):  # the store has too many leases
            self._prefetch = blocks.prefetch(first)
            self._prefetch_owner, self._prefetch_start = blocks.owner, time.monotonic()

    def accept(self, tiers: Iterable[str | None], stored_bytes: float) -> None:
        for tier, count in Counter(tiers).items():
            if tier in _LOWER_TIERS:
                self._accepted[tier] += int(count * stored_bytes)

    def end_step(self) -> None:
        self._accepted.clear()
        if self._prefetch is not None and self._prefetch.done:
            self._prefetch.release()
            self._prefetch = None
