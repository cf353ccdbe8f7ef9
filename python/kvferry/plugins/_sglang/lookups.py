"""Which prefixes of a request the linker offers: those that it has, and that are worth loading."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from kvferry._errors import Error, logger
from kvferry._lease import Lease
from kvferry.plugins._load_policy import Blocks, LoadPolicy
from kvferry.plugins._prefill import PrefillTime
from kvferry.plugins._sglang.tier import Need, Tier

_REMOTE_LOOKUP_SECONDS = 0.2
_POLL_SECONDS = 0.001
_SLOWEST_FIRST = ("remote", "disk", "host")


class _Lookup(Future[list[int]]):
    """It has no thread, and ends when its owner asks after it."""

    def __init__(self, lease: Lease, answer: Callable[[int], list[int] | None]) -> None:
        super().__init__()
        self._lease, self._answer = lease, answer
        self._deadline = time.monotonic() + _REMOTE_LOOKUP_SECONDS
        # SGLang starts the load as soon as it has the answer, so the lease need not last.
        self.add_done_callback(lambda _: lease.release())

    def done(self) -> bool:
        try:
            is_due = not super().done() and (self._lease.done or time.monotonic() > self._deadline)
            if is_due and (lengths := self._answer(self._lease.hits)) is not None:
                self.set_result(lengths)
        except Error as error:
            logger.warning("SGLang's lookup failed: %s", error)
            self.set_result([])
        return super().done()

    def result(self, timeout: float | None = None) -> list[int]:
        while not self.done():
            time.sleep(_POLL_SECONDS)
        return super().result()


class Lookups:
    """Each rank goes by its own measurements, and SGLang takes a prefix that all of them offer."""

    def __init__(
        self, tier: Tier, needs: Sequence[Need], params: Any, *, always_load: bool, counts: bool
    ) -> None:
        self._tier, self._needs, self._page_size = tier, needs, params.page_size
        self._always_load, self._counts = always_load, counts
        chunk = params.chunked_prefill_size or 0  # None or -1 if prompts are not cut
        self._prefill, self._step_end = PrefillTime(chunk if chunk > 0 else math.inf), 0.0
        self.policy = LoadPolicy(tier.store, self._prefill)
        self.request: Any = None  # the one for which SGLang is about to ask
        self.is_retry = False  # so that request has been counted

    def note_step(self, batch: Any) -> None:
        """SGLang launches a step while the one before it runs, so it begins when that one ends."""
        began, self._step_end = max(batch.launch_ts or 0, self._step_end), time.monotonic()
        if batch.forward_mode.is_extend() and batch.extend_lens and not self._always_load:
            counts = zip(batch.prefix_lens, batch.extend_lens, strict=True)
            spans = [(first, first + count) for first, count in counts]
            self._prefill.record(spans, self._step_end - began)
        self.policy.end_step()

    def start(self, keys: list[bytes], *, is_first: bool) -> Future[list[int]]:
        """SGLang looks a prefix up a second time if the ranks have agreed on a shorter one."""
        request, self.request = self.request, None
        position = request.prefix_len if request else 0
        counts = is_first and self._counts and not self.is_retry

        def answer(longest: int) -> list[int] | None:
            lengths: list[int] | None = self._tier.lengths(keys, longest, self._needs)
            if is_first and lengths and self._prefill.is_known:
                lengths = self._worth_loading(keys, lengths, position)
            if counts and lengths is not None:
                pages = len(keys), max(lengths, default=0)
                self._tier.store.record_request(*(count * self._page_size for count in pages))
            return lengths

        return _Lookup(self.lease(keys), answer)

    def longest_worth_loading(self, keys: list[bytes], lengths: list[int]) -> int:
        """Of prefixes that host memory and the disk have. It never waits."""
        worth = self._worth_loading(keys, lengths, 0) if self._prefill.is_known else lengths
        return max(worth or (), default=0)

    def lease(self, keys: list[bytes], prefetch: bool = False) -> Lease:
        groups = [need.group for need in self._needs]
        return self._tier.store.lease(keys, groups=groups, prefetch=prefetch)

    def _locate(self, keys: list[bytes], need: Need) -> list[str]:
        """Of pages that the store has."""
        return [tier or "remote" for tier in self._tier.store.locate(keys, group=need.group)]

    def _pages(self, keys: list[bytes], lengths: list[int], start: int) -> Blocks | None:
        """The pools of which a prefix needs every page, unless host memory has them all."""
        own, needs = keys[: lengths[-1]], [need for need in self._needs if not need.last]
        places = [self._locate(own, need) for need in needs]
        if all(tiers.count("host") == len(own) for tiers in places):
            return None
        tiers = [min(page, key=_SLOWEST_FIRST.index) for page in zip(*places, strict=True)]
        ends = [start] * len(own)
        for length in lengths:
            ends[length - 1] += length * self._page_size
        stored = sum(self._tier.stored_bytes(need.group) for need in needs)
        return Blocks(keys, tiers, stored, start, ends, lambda first: self.lease(own[first:], True))

    def _last_pages(self, keys: list[bytes], length: int, start: int) -> Blocks | None:
        """Likewise the windows and the states at a prefix's end, which are of use only whole."""
        own = keys[:length]
        places = {need: self._locate(own[-need.last :], need) for need in self._needs if need.last}
        tiers = [tier for pool in places.values() for tier in pool]
        if tiers.count("host") == len(tiers):
            return None
        sizes = [self._tier.stored_bytes(need.group) * len(pool) for need, pool in places.items()]
        ends = [start] * (len(tiers) - 1) + [start + length * self._page_size]
        stored = sum(sizes) / len(tiers)
        return Blocks(keys, tiers, stored, start, ends, lambda _: self.lease(own, True))

    def _worth_loading(self, keys: list[bytes], lengths: list[int], start: int) -> list[int] | None:
        """None while the policy waits to see a tier's speed."""
        if pages := self._pages(keys, lengths, start):
            if (count := self.policy.count_worth_loading(pages)) is None:
                return None
            lengths = [length for length in lengths if length <= count]
        if lengths and (last := self._last_pages(keys, lengths[-1], start)):
            if (count := self.policy.count_worth_loading(last)) != len(last.tiers):
                return None if count is None else []
            self.policy.accept(last.tiers, last.stored_bytes)
        if lengths and pages:
            self.policy.accept(pages.tiers[: lengths[-1]], pages.stored_bytes)
        return lengths
