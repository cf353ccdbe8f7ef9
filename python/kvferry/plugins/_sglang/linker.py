"""The linker between SGLang's radix cache and a daemon's store."""

import contextlib
import functools
import itertools
import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.allocator.page_interleave import page_interleave_shard_size
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker

from kvferry._arguments import switch
from kvferry._context import Context
from kvferry._errors import Error, InvalidError
from kvferry._native import Ticket
from kvferry._store import Group
from kvferry.plugins import _daemon, _settings
from kvferry.plugins._sglang import device_pools, hooks, metrics
from kvferry.plugins._sglang.admission import Admission
from kvferry.plugins._sglang.copier import Copier
from kvferry.plugins._sglang.device_pools import KV, STATE, WINDOW, DevicePool
from kvferry.plugins._sglang.events import Events
from kvferry.plugins._sglang.identity import Engine, identify, runtime
from kvferry.plugins._sglang.layer_wise import HostHits, LayerLoads
from kvferry.plugins._sglang.lookups import Lookups
from kvferry.plugins._sglang.tier import Need, Part, Rank, Tier, rank_label, salted

logger = logging.getLogger("sglang.kvferry")

_SMALLEST_GOOD_PAGE = 16
_PARSERS: dict[str, _settings.Parser] = {"always_load": switch, "shared": _daemon.parse_socket}


class _Offload(NamedTuple):
    future: Future[bool]
    salt: bytes
    events: dict[bytes, Any]


def _rank_of(params: Any) -> Rank:
    group = params.attn_tp_cache_group or params.tp_cache_group
    shard, shards = (group.rank(), group.size()) if group else (0, 1)
    stage = params.page_size, params.attn_cp_rank, params.attn_cp_size
    return Rank(shard, shards, stage, rank_label(0, params.pp_rank, params.attn_cp_rank, shard))


def _check_deployment(engine: Engine, params: Any, settings: Mapping[str, Any]) -> None:
    context = runtime()
    if context and context.get_parallel().dcp_enabled:
        raise InvalidError("KvferryLinker cannot serve an engine with decode context parallelism")
    if page_interleave_shard_size(params.token_to_kv_pool_allocator) > 1:
        raise InvalidError("KvferryLinker cannot serve a cache whose pages are spread over ranks")
    is_shared = any(name in settings for name in ("path", "remote", "shared"))
    if is_shared and not engine.knows_weights and "namespace" not in settings:
        raise InvalidError(
            "KvferryLinker cannot fingerprint this engine's weights, and shared pages need that. "
            "Set 'namespace' to a name for these weights, and change it whenever they change."
        )


def _last_pages(params: Any) -> dict[str, int | None]:
    """How many pages at the end of a prefix each kind of pool needs, or None for all."""
    window = max((slot.window or 0 for slot in params.tree_slots), default=0)
    return {KV: None, WINDOW: -(-window // params.page_size) or None, STATE: 1}


def _hashes_of(transfers: Sequence[Any]) -> Sequence[str]:
    return next(list(transfer.keys) for transfer in transfers if transfer.name == KV)


def _part(pool: DevicePool, last: int | None, packed: Any) -> Part:
    sizes = [tensor[0].nbytes for tensor in pool.tensors]
    rows = [(tensor.dtype, tensor.shape[1:]) for tensor in pool.tensors]
    return Part(pool.name, Group(sizes, packed, last), pool.is_sharded, (pool.order, rows))


class KvferryLinker(UnifiedCacheLinker):  # type: ignore[misc]
    """By default it loads a prefix before SGLang admits the request, so a failed load is computed
    instead, and the scheduler's thread, which calls it, waits for no copy, disk or server.
    """

    load_mode = "prefetch"
    # SGLang may set it, but a lookup that blocks would only stall the scheduler.
    prefetch_async_lookup = property(lambda _: True, lambda *_: None)

    def __init__(
        self,
        server_args: Any,
        params: Any,
        *,
        components: set[Any],
        extra_config: Mapping[str, Any] | None = None,
        forward_stream: Any = None,
    ) -> None:
        settings = _settings.parse("KvferryLinker", extra_config or {}, _PARSERS)
        always_load = settings.pop("always_load", False)
        if not settings.setdefault("shared", _daemon.default_socket()):
            del settings["shared"]
            settings.setdefault("host_bytes", _settings.default_host_bytes())
        self._device_pools = device_pools.describe(params, components)
        engine = identify(server_args.model_path)
        _check_deployment(engine, params, settings)
        self._page_size, self._rank = params.page_size, _rank_of(params)
        self._context = Context()
        try:
            self._open(engine, params, settings)
        except BaseException:
            self._context.close()
            raise
        self.forward_stream = forward_stream
        pages = functools.partial(self._pages, self._loader)
        self.layer_done_counter = LayerLoads(
            self._tier, self._device_pools, self._pools, self._loader, pages
        )
        self.pools = {pool.source: pool for pool in self._device_pools}
        self._lineage = hooks.watch(is_linker=True)
        self._offloads: deque[_Offload] = deque()
        self._reads: list[Future[Any]] = []
        self._is_leader = self._rank.shard == 0 and params.attn_cp_rank == 0
        self._lookups = Lookups(
            self._tier,
            self._needs,
            params,
            always_load=always_load,
            counts=self._is_leader,
        )
        self._admission = Admission()
        self._host_hits = HostHits(self._tier, self._needs, self._lookups)
        self._events = Events(self._tier, self._needs) if params.enable_kv_cache_events else None
        self._stop_metrics = None
        if self._is_leader:
            self._stop_metrics = metrics.start_reporting(self._tier.store, self._rank.label)
            self._log_start(settings.get("shared"))

    def _open(self, engine: Engine, params: Any, settings: dict[str, Any]) -> None:
        self._pools = {pool.name: self._context.pool(pool.tensors) for pool in self._device_pools}
        device = next(iter(self._pools.values())).info().device
        can_pack = device is not None and not self._context.info().no_kernels
        last = _last_pages(params)
        self._parts = []
        for pool in self._device_pools:
            # FP16 and FP8 pack by a tenth, which does not pay for the kernels' time.
            pays = can_pack and all(tensor.dtype == torch.bfloat16 for tensor in pool.tensors)
            packed = settings.get("packed", "bf16" if pays else None)
            self._parts.append(_part(pool, last[pool.source], packed))
        settings = {"device": device} | settings
        self._tier = Tier(self._context, engine, self._rank, self._parts, settings)
        self._needs = [
            Need(self._tier.numbers[pool.name], last[pool.source]) for pool in self._device_pools
        ]
        self._loader = Copier("load", device, is_ordered=False)
        self._saver = Copier("offload", device, is_ordered=True)

    def _log_start(self, socket: str | None) -> None:
        packings = sorted({str(part.group.packed) for part in self._parts if part.group.packed})
        logger.info(
            "kvferry keeps pages in %s, which has %.4g GiB of host memory, %s; fingerprint %s",
            f"the daemon at {socket!r}" if socket else "a store for each rank",
            self._tier.store.counters()["host_capacity_bytes"] / 2**30,
            f"packed as {' and '.join(packings)}" if packings else "not packed",
            self._tier.salt().hex()[:16],
        )
        if self._page_size < _SMALLEST_GOOD_PAGE:
            logger.warning("kvferry is slow with pages this small. Add --page-size 64.")

    def _track(self, future: Future[Any]) -> None:
        self._reads = [*(read for read in self._reads if not read.done()), future]

    def _look_up(self, transfers: list[Any], *, is_first: bool) -> Future[list[int]]:
        keys = salted(self._tier.salt(), _hashes_of(transfers))
        return self._lookups.start(keys, is_first=is_first)

    def lookup(self, rid: str, transfers: list[Any]) -> list[int]:
        if self.load_mode == "layer_wise":
            return self._host_hits.look_up(rid, salted(self._tier.salt(), _hashes_of(transfers)))
        return self._look_up(transfers, is_first=False).result()

    def submit_lookup(
        self, rid: str, transfers: list[Any], peer_hint: str | None = None
    ) -> Future[list[int]]:
        future = self._look_up(transfers, is_first=True)
        self._track(future)
        return future

    def _pages(self, copier: Copier, transfers: Sequence[Any]) -> Iterator[tuple[str, Any, Any]]:
        """Each pool that the transfers address, with its transfer and its rows."""
        for transfer in transfers:
            step = 1 if transfer.name == STATE else self._page_size
            rows = copier.fetch(transfer.device_indices).reshape(-1)[::step] // step
            for pool in self._device_pools:
                if pool.source == transfer.name:
                    yield pool.name, transfer, rows

    def prefetch(self, transfers: list[Any]) -> Future[bool]:
        salt, store, started = self._tier.salt(), self._tier.store, time.perf_counter()
        tokens = len(_hashes_of(transfers)) * self._page_size

        def enqueue(stream: Any) -> Iterator[Ticket]:
            for name, transfer, rows in self._pages(self._loader, transfers):
                keys, group = salted(salt, transfer.keys), self._tier.numbers[name]
                yield store.get(keys, self._pools[name], rows, group=group, stream=stream)

        def finish(has_landed: bool) -> bool:
            if has_landed:
                self.total_prefetch_reqs += 1
                self.total_prefetch_tokens += tokens
                self.total_prefetch_busy_us += int((time.perf_counter() - started) * 1e6)
            return has_landed

        # An idle scheduler spins, and another thread would wait milliseconds for Python's lock.
        is_idle = not hasattr(self.forward_stream, "query") or self.forward_stream.query()
        run = self._loader.start if is_idle else self._loader.submit
        future = run(self.record_transfer_ready(), enqueue, finish)
        self._lookups.policy.end_step()  # the store's own backlog takes over
        self._track(future)
        return future

    def offload(self, transfers: list[Any], session_id: str | None = None) -> bool:
        salt, store = self._tier.salt(), self._tier.store
        offered: list[tuple[list[bytes], int]] = []
        parents = {each.name: self._lineage.parent_of(each.keys[0]) for each in transfers}

        def enqueue(stream: Any) -> Iterator[Ticket]:
            for name, transfer, rows in self._pages(self._saver, transfers):
                keys, group = salted(salt, transfer.keys), self._tier.numbers[name]
                before = parents[transfer.name]
                parent = salted(salt, [before])[0] if before else None
                offered.append((keys, group))
                # SGLang cannot evict these pages until they are saved, so no put waits for room.
                pool = self._pools[name]
                yield store.put(
                    keys, pool, rows, group=group, parent=parent, stream=stream, wait=False
                )

        def finish(was_copied: bool) -> bool:
            """SGLang offers a node again only if this says that it was not kept."""
            tiers = (store.locate(keys, group=group) for keys, group in offered)
            is_kept = was_copied and all(itertools.chain.from_iterable(tiers))
            if not is_kept:
                self._tier.revive()
            return is_kept

        future = self._saver.submit(self.record_transfer_ready(), enqueue, finish)
        pages = [page for each in transfers if each.name == KV for page in each.keys]
        events = self._events.claim(salt, pages) if self._events else {}
        self._offloads.append(_Offload(future, salt, events))
        return True

    def num_completed_offloads(self) -> int:
        return sum(1 for _ in itertools.takewhile(lambda own: own.future.done(), self._offloads))

    def pop_completed_offload(self) -> bool:
        future, salt, events = self._offloads.popleft()
        if self._events:
            self._events.announce(salt, events)
        return future.exception() is None and future.result()

    def load(self, rid: str, transfers: list[Any]) -> bool:
        self.layer_done_counter.queue(rid, transfers, self._host_hits.take_lease(rid))
        return True

    def start_layer_wise_loading(self) -> int:
        self._host_hits.release()
        return self.layer_done_counter.start(self.record_transfer_ready)

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return self.layer_done_counter.finish()

    def cancel_queued_load(self, rid: str) -> bool:
        return self.layer_done_counter.cancel(rid)

    def _drain(self) -> None:
        self._host_hits.release()
        self.layer_done_counter.drain()
        for future in (*self._reads, *(each.future for each in self._offloads)):
            with contextlib.suppress(CancelledError, Error):
                future.result()
        self._reads.clear()
        self._offloads.clear()
        if self._events:
            self._events.withdraw_all()

    def reset(self) -> None:
        """SGLang flushes its cache after new weights, and does not say whether that is why."""
        self._drain()
        self._tier.engine.leave_shared_pages()

    def close(self) -> None:
        self._drain()
        if self._stop_metrics:
            self._stop_metrics.set()
        self._loader.close()
        self._saver.close()
        self._context.close()
