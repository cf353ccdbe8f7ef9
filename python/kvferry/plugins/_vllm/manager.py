"""Answers vLLM's scheduler from the store's index. Nothing here waits for a disk or a server."""

import contextlib
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from vllm import envs
from vllm.v1.kv_offload.base import (
    LookupResult,
    OffloadingManager,
    PrepareStoreOutput,
    RequestOffloadingContext,
    StepResult,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvferry._errors import NoMemoryError
from kvferry._lease import Lease
from kvferry.plugins._load_policy import Blocks, LoadPolicy
from kvferry.plugins._prefill import PrefillTime
from kvferry.plugins._vllm.events import Events
from kvferry.plugins._vllm.keys import (
    CacheGroup,
    Chain,
    by_group,
    chain_of,
    salted,
    suffix_for,
    suffix_of,
)
from kvferry.plugins._vllm.layer_policy import HostHit
from kvferry.plugins._vllm.layout import Layout, logger
from kvferry.plugins._vllm.metrics import Reporter
from kvferry.plugins._vllm.remote import Lookup, RemoteLookups
from kvferry.plugins._vllm.tier import Run, StoreKeys, Tier

_SIZES = ("host_capacity_bytes", "disk_capacity_bytes", "remote_up")
_SPEEDS = ("disk", "host")
_SOURCES = {
    "host": CacheHitSource.HOST,
    "disk": CacheHitSource.DISK,
    "remote": CacheHitSource.EXTERNAL_UNSPECIFIED,
    None: CacheHitSource.EXTERNAL_UNSPECIFIED,
    "unknown": CacheHitSource.EXTERNAL_UNSPECIFIED,
}
_RESULTS = dict.fromkeys(_SOURCES, LookupResult.HIT) | {
    None: LookupResult.MISS,
    "unknown": LookupResult.RETRY,
}


@dataclass(slots=True)
class _Request:
    private: Hashable = None  # what tells its blocks apart, if its hashes do not
    is_saved: bool = True
    remote: dict[int, Lookup] = field(default_factory=dict)  # by cache group
    leases: list[Lease] = field(default_factory=list)  # of the blocks that it is about to load
    gpu_tokens: int = 0  # that it needs neither load nor compute
    asked_tokens: int = 0  # of its prompt, before it first ran
    hit_tokens: int = 0
    has_run: bool = False
    transfers: int = 0
    finished: bool = False
    inputs: Any = None  # vLLM's request
    last_hash: list[bytes] | None = None  # that `chains` reach
    chains: list[Chain] = field(default_factory=list)


class StoreManager(OffloadingManager):  # type: ignore[misc]
    """It needs connect() before its first request."""

    def __init__(self, offloading: Any) -> None:
        self._offloading = offloading
        self.tier: Tier | None = None
        self.generation = 0
        self.prefill = PrefillTime()
        self.on_host_hit: Callable[[HostHit], None] | None = None
        self._private_salt = secrets.token_hex(32)
        self._requests: dict[str, _Request] = {}
        self._found: dict[str, dict[bytes, str | None]] = defaultdict(dict)  # in this step
        self._reloads: Counter[int] = Counter()  # by adapter

    def connect(self, tier: Tier, layout: Layout) -> None:
        self.tier, self._store = tier, tier.store
        self._reporter = Reporter(tier.store, self._follow_tiers)
        self._policy = LoadPolicy(tier.store, self.prefill)
        self._has_remote, self._remote = tier.has_remote, RemoteLookups(tier.store)
        fingerprint = layout.fingerprint
        self._shared_salt = fingerprint.hex() if fingerprint else self._private_salt
        self._groups = [
            CacheGroup(
                index,
                suffix_for(group.group_id),
                group.tokens_per_block,
                group.sliding_window_size_in_chunks,
                layout.shards(index),
            )
            for index, group in enumerate(self._offloading.groups)
        ]
        self._by_suffix = {group.suffix: group for group in self._groups}
        block_tokens = min(group.block_tokens for group in self._groups)
        self._most_tokens: int | None = None
        self._sizes: list[int] = []
        self._follow_tiers(tier.store.counters())
        has_events = self._offloading.enable_kv_cache_events
        self._events = Events(tier.store, self._groups) if has_events else None
        logger.info("kvferry holds %s", tier.describe(block_tokens, fingerprint))

    def _follow_tiers(self, counters: dict[str, int]) -> None:
        """A daemon may be away at any time, and come back with other tiers."""
        assert self.tier
        sizes = [counters[name] for name in _SIZES]
        if not counters["host_capacity_bytes"]:
            self._most_tokens, self._sizes = None, []
            self.tier.restart_daemon()
        elif sizes != self._sizes:
            self._sizes = sizes
            for group in self._groups:
                group.stored_bytes = self.tier.stored_bytes(group.shards, counters)
            # With no tier below, the end of a longer prompt would only evict its start.
            is_bounded = self.tier.is_host_only(counters) and len(self._groups) == 1
            blocks = counters["host_capacity"] // len(self.tier.layout.groups)
            self._most_tokens = blocks * self._groups[0].block_tokens if is_bounded else None

    def on_new_request(self, req_context: Any) -> Any:
        self._requests[req_context.req_id] = _Request()
        return RequestOffloadingContext()

    def learn_inputs(self, request: Any) -> None:
        """vLLM hashes an adapter by its name, and may hash an image by a caller's id. In another
        process these could mean something else."""
        ours, adapter = self._requests[request.request_id], request.lora_request
        ours.inputs = request
        if adapter:
            self._reloads[adapter.adapter_id] += adapter.load_inplace
            ours.private = (adapter.adapter_id, self._reloads[adapter.adapter_id])
            # A server that replaces an adapter in place does not tell its scheduler.
            ours.is_saved = not envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING
        elif request.mm_features or request.resumable:
            ours.private = "multimodal"

    def request_of(self, req_id: str) -> Any:
        return self._requests[req_id].inputs

    def must_wait(self, request: Any) -> bool:
        """While the servers have many questions to answer, the rest of the queue asks none."""
        return self._remote.is_full and not self._requests[request.request_id].remote

    def _release(self, request: _Request) -> None:
        for lease in request.leases:
            lease.release()
        for lookup in request.remote.values():
            self._remote.cancel(lookup)
        request.leases, request.remote = [], {}

    def note_gpu_hit(self, request: Any, tokens: int) -> None:
        self._requests[request.request_id].gpu_tokens = tokens

    def note_admission(self, request: Any, loaded_tokens: int) -> None:
        """Only the first counts towards the hit rate. Others follow a load or a preemption."""
        ours = self._requests[request.request_id]
        if not ours.has_run:
            ours.asked_tokens = max(request.num_prompt_tokens - ours.gpu_tokens, 0)
            ours.hit_tokens, ours.has_run = min(loaded_tokens, ours.asked_tokens), True

    def _salt(self, request: _Request) -> Hashable:
        if request.private is None:
            return self._shared_salt
        return (self._private_salt, request.private)

    def _chains(self, request: _Request) -> list[Chain]:
        hashes, hash_tokens = request.inputs.block_hashes, self._offloading.cache.tokens_per_hash
        if request.last_hash != hashes[-1:]:
            request.last_hash, salt = hashes[-1:], self._salt(request)
            request.chains = [chain_of(hashes, hash_tokens, salt, group) for group in self._groups]
        return request.chains

    def _salted(self, request: _Request, keys: list[bytes], group: CacheGroup) -> list[bytes]:
        chain = self._chains(request)[group.index]
        return chain.find(keys) or salted(keys, self._salt(request), group)

    def _touch(self, request: _Request) -> None:
        """One call reaches all the groups of a block size."""
        chains = zip(self._groups, self._chains(request), strict=True)
        for chain in {group.block_tokens: chain for group, chain in chains}.values():
            self._store.touch(chain.salted)

    def _locate(self, keys: list[bytes], group: CacheGroup) -> list[str | None]:
        """The slowest tier among the ranks' shards of each block."""
        tiers: list[Any] = [self._store.locate(keys, group=shard) for shard in group.shards]
        if len(tiers) == 1:
            return list(tiers[0])
        return [
            None if None in own else min(own, key=_SPEEDS.index) for own in zip(*tiers, strict=True)
        ]

    def lookup(self, key: bytes, req_context: Any) -> Any:
        found = self._found[req_context.req_id]
        if key not in found:
            found |= self._find(key, req_context)
        return _RESULTS[found[key]]

    def _find(self, key: bytes, req_context: Any) -> dict[bytes, str | None]:
        """vLLM asks key by key. The first question about a group is answered for all its keys."""
        request, group = self._requests[req_context.req_id], self._by_suffix[suffix_of(key)]
        chain = self._chains(request)[group.index]
        try:
            asked = chain.keys.index(key)
        except ValueError:  # it ends within a block
            return {key: self._locate(salted([key], self._salt(request), group), group)[0]}
        # It goes forward from the first block that the GPU lacks, but back from a window's end.
        if group.last:
            first, start, end = 0, max(asked + 1 - group.last, 0), asked + 1
        else:
            first, start, end = asked, asked, len(chain.keys)
        tiers = ["gpu"] * first + self._locate(chain.salted[first:], group)
        if self._has_remote and None in tiers[start:end]:
            request.remote[group.index] = self._remote.add_hits(
                request.remote.get(group.index), chain.salted, range(start, end), tiers, group
            )
        if not group.last:
            self._drop_slow_blocks(request, chain, group, tiers, start)
        return dict(zip(chain.keys[first:], tiers[first:], strict=True))

    def _prefetch(self, keys: list[bytes], group: CacheGroup) -> Lease:
        alike = (each for each in self._groups if each.block_tokens == group.block_tokens)
        return self._store.lease(keys, groups=[n for g in alike for n in g.shards], prefetch=True)

    def _drop_slow_blocks(
        self, request: _Request, chain: Chain, group: CacheGroup, tiers: list[str | None], at: int
    ) -> None:
        """Ends the hit that starts `at` that block where computing becomes quicker."""
        hit = tiers[at : [*tiers, None].index(None, at)]
        if not hit or "unknown" in hit:
            return
        size, end = group.block_tokens, at + len(hit)
        blocks = Blocks(
            request,
            hit,
            size * sum(g.stored_bytes / g.block_tokens for g in self._groups if not g.last),
            at * size,
            range((at + 1) * size, (end + 1) * size, size),
            lambda first: self._prefetch(chain.salted[at + first : end], group),
        )
        count = self._policy.count_worth_loading(blocks)
        if count is None:
            tiers[at] = "unknown"
        elif count < len(hit):
            tiers[at + count] = None

    def _is_worth_loading(self, keys: Collection[bytes], req_context: Any) -> bool:
        """A window or a state is of use only whole, and its place is known only now."""
        request, found = self._requests[req_context.req_id], self._found[req_context.req_id]
        tiers = [found.get(key) for key in keys]
        if tiers.count("host") == len(tiers):
            return True
        group, end = self._groups[0], max(map(req_context.get_offload_key_position, keys))
        chain = self._chains(request)[0].salted[: end // group.block_tokens]
        blocks = Blocks(
            request,
            tiers,
            fmean(self._by_suffix[suffix_of(key)].stored_bytes for key in keys),
            request.gpu_tokens,
            [request.gpu_tokens] * (len(keys) - 1) + [end],
            lambda _: self._prefetch(chain[request.gpu_tokens // group.block_tokens :], group),
        )
        return self._policy.count_worth_loading(blocks) == len(keys)

    def commit_hits(self, keys: Collection[bytes], req_context: Any) -> Mapping[bytes, Any] | None:
        """It holds nothing, since vLLM calls it in every step in which a request awaits blocks."""
        has_windows = any(group.last for group in self._groups)
        if not keys or (has_windows and not self._is_worth_loading(keys, req_context)):
            return None
        tiers = list(map(self._found[req_context.req_id].get, keys))
        if self.on_host_hit and not has_windows and tiers.count("host") == len(tiers):
            self.on_host_hit(self._describe_hit(self._requests[req_context.req_id], len(tiers)))
        return dict(zip(keys, map(_SOURCES.get, tiers), strict=True))

    def _describe_hit(self, request: _Request, blocks: int) -> HostHit:
        group = self._groups[0]
        others = (each for each in self._requests.values() if each is not request)
        return HostHit(
            request.inputs,
            request.gpu_tokens + blocks * group.block_tokens,
            blocks * group.stored_bytes / len(group.shards),
            all(each.inputs.is_finished() for each in others if each.inputs),
        )

    def note_failed_step(self) -> None:
        """Workers drop the stores that were planned so far, since their KV may be wrong."""
        self.generation += 1
        for request in self._requests.values():
            if request.inputs and request.inputs.has_failed_kv_load:
                request.hit_tokens = 0

    def prepare_load(self, keys: Collection[bytes], req_context: Any) -> StoreKeys:
        request, spec = self._requests[req_context.req_id], StoreKeys(self.generation)
        request.transfers += 1
        self._touch(request)
        found = self._found[req_context.req_id]
        for index, own in by_group(keys, self._groups).items():
            group = self._groups[index]
            self._policy.accept(map(found.get, own), group.stored_bytes)
            ours = self._salted(request, own, group)
            spec.runs[index] = [Run(ours)]
            # The stores of this step are submitted before its loads, and must not evict them.
            with contextlib.suppress(NoMemoryError):  # the store has too many leases
                request.leases.append(self._store.lease(ours, groups=group.shards))
                spec.runs[index] = [Run(ours, lease=request.leases[-1].id)]
        return spec

    def prepare_store(
        self, keys: Collection[bytes], req_context: Any, *, trigger: Any, drain: bool = False
    ) -> Any:
        request, spec = self._requests[req_context.req_id], StoreKeys(self.generation)
        offered = list(keys) if request.is_saved else []
        if self._most_tokens is not None and req_context.num_tokens > self._most_tokens:
            position = req_context.get_offload_key_position
            offered = [key for key in offered if position(key) <= self._most_tokens]
        new: list[bytes] = []
        for index, own in by_group(offered, self._groups).items():
            group = self._groups[index]
            ours = self._salted(request, own, group)
            tiers = self._locate(ours, group)
            if any(tiers) and not group.last:
                self._store.touch(ours)
            absent = [at for at, tier in enumerate(tiers) if tier is None]
            new += [own[at] for at in absent]
            spec.runs[index] = self._runs(
                req_context, group, [(own[at], ours[at]) for at in absent]
            )
        request.transfers += bool(new)
        return PrepareStoreOutput(new, spec, [])

    def _runs(
        self, req_context: Any, group: CacheGroup, keys: list[tuple[bytes, bytes]]
    ) -> list[Run]:
        """The store takes the keys of a put for a chain, so each gap starts another."""
        runs: list[Run] = []
        following = None
        for theirs, ours in keys:
            block = (req_context.get_offload_key_position(theirs) - 1) // group.block_tokens
            if block != following:
                request = self._requests[req_context.req_id]
                chain = self._chains(request)[group.index].salted
                runs.append(Run([], chain[block - 1] if 0 < block <= len(chain) else None))
            runs[-1].keys.append(ours)
            following = block + 1
        return runs

    def on_request_finished(self, req_context: Any) -> None:
        self._requests[req_context.req_id].finished = True
        self._retire(req_context)

    def _retire(self, req_context: Any) -> None:
        """A request that the GPU served whole has used its blocks too."""
        request = self._requests[req_context.req_id]
        if not request.transfers and (request.finished or request.leases):
            self._release(request)
        if request.finished and not request.transfers:
            del self._requests[req_context.req_id]
            self._touch(request)
            if request.has_run:
                self._store.record_request(request.asked_tokens, request.hit_tokens)

    def on_schedule_end(self, context: Any) -> bool:
        self._found.clear()
        self._policy.end_step()
        self._remote.poll()
        for req_id in context.preempted_req_ids:
            if req_id in self._requests:
                self._release(self._requests[req_id])
        return False

    def on_step_end(self, context: Any) -> Any:
        for transfer in context.transfers:
            request = self._requests[transfer.req_context.req_id]
            request.transfers -= 1
            if transfer.trigger is None and not transfer.success:
                request.hit_tokens = 0
            self._announce(request, transfer)
            self._retire(transfer.req_context)
        if not self.tier:
            return StepResult()
        is_last_step = not self._requests
        events = self._events.take(is_last_step) if self._events else []
        return StepResult(events=events, stats=self._reporter.take(is_last_step))

    def _announce(self, request: _Request, transfer: Any) -> None:
        """What the store has now counts, since it may have left a block out."""
        if not self._events:
            return
        for index, own in by_group(transfer.keys, self._groups).items():
            group = self._groups[index]
            own.sort(key=transfer.req_context.get_offload_key_position)
            ours = self._salted(request, own, group)
            blocks = list(zip(own, ours, self._locate(ours, group), strict=True))
            self._events.note_transfer(transfer.req_context, group, blocks)

    def reset_cache(self) -> None:
        """The weights may have changed. Other engines keep their blocks, and ours age out.

        vLLM will not report the transfers that are in flight.
        """
        self.generation += 1
        if self.tier and self._events:
            self._events.forget()
        self._shared_salt = self._private_salt = secrets.token_hex(32)
        for request in self._requests.values():
            self._release(request)
        self._requests = {
            req_id: _Request(request.private, request.is_saved, inputs=request.inputs)
            for req_id, request in self._requests.items()
            if not request.finished
        }
