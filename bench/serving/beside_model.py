"""Copies beside a model's work, and in both directions at once. Needs a GPU and PyTorch.

Each copy moves 256 MiB between random pages. L is one pinned memcpy on the idle GPU.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, get_args

import torch
from setting import (
    PAGE_BYTES,
    PAGE_TOKENS,
    Row,
    make_planes,
    median_seconds,
    print_rows,
    same_bits,
    seconds_of,
)
from torch.nn.functional import linear, rms_norm, silu

import kvferry

REQUEST_BYTES = 256 << 20
HIDDEN, INTERMEDIATE, QKV, BATCH = 4096, 14336, 6144, 32  # Llama-3.1-8B
LOOP_SECONDS = 0.06

Favor = Literal["balance", "copy", "model"]


def copy_streams() -> dict[str, torch.cuda.Stream]:
    """At the model's priority, a stream may land in the same hardware queue as the model's."""
    return {direction: torch.cuda.Stream(priority=-1) for direction in ("load", "store")}


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def gemm(rows: int, columns: int) -> Callable[[], object]:
    left, right = normal(rows, HIDDEN), normal(columns, HIDDEN)
    return partial(torch.mm, left, right.T, out=left @ right.T)


def decode_layer() -> Callable[[], object]:
    """All of it but the attention. Its weights are far larger than the GPU's own cache."""
    shapes = (QKV, HIDDEN), (HIDDEN, HIDDEN), (2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
    qkv, output, gate_up, down = (0.02 * normal(*shape) for shape in shapes)
    states = normal(BATCH, HIDDEN)

    def run() -> torch.Tensor:
        queries = linear(rms_norm(states, [HIDDEN]), qkv)[:, :HIDDEN]
        attended = states + linear(queries, output)
        gate, up = linear(rms_norm(attended, [HIDDEN]), gate_up).chunk(2, dim=1)
        return attended + linear(silu(gate) * up, down)

    return run


class ModelLoop:
    """A graph, so that the model's speed does not depend on the thread that submits copies."""

    def __init__(self, step: Callable[[], object]) -> None:
        self.step, self.stream, self.graph = step, torch.cuda.Stream(), torch.cuda.CUDAGraph()
        step()
        each = seconds_of(lambda: [step() for _ in range(20)]) / 20
        with torch.cuda.graph(self.graph):
            for _ in range(round(LOOP_SECONDS / each)):
                step()

    def run(self, beside: Callable[[], object] | None) -> tuple[float, float]:
        """The loop's seconds, and the seconds of a copy while it runs."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.stream(self.stream):
            start.record()
            self.graph.replay()
            end.record()
        start.synchronize()
        ends = [time.perf_counter()]
        while beside is not None and not end.query():
            beside()
            ends.append(time.perf_counter())
        end.synchronize()
        # The last copy had the GPU to itself for a while.
        whole = max(len(ends) - 2, 1)
        return start.elapsed_time(end) / 1e3, (ends[min(whole, len(ends) - 1)] - ends[0]) / whole


class Memcpy:
    def __init__(self) -> None:
        self.host = torch.empty(2, REQUEST_BYTES, dtype=torch.uint8, pin_memory=True)
        self.device = torch.empty_like(self.host, device="cuda")
        self.streams = copy_streams()

    def start(self, direction: str) -> torch.cuda.Stream:
        with torch.cuda.stream(self.streams[direction]):
            if direction == "load":
                self.device[0].copy_(self.host[0], non_blocking=True)
            else:
                self.host[1].copy_(self.device[1], non_blocking=True)
        return self.streams[direction]

    def run(self, direction: str) -> None:
        self.start(direction).synchronize()


@dataclass
class Traffic:
    """Stores go from `kept` to `written`; loads from `saved`, which holds the same, to `loaded`."""

    context: kvferry.Context
    planes: list[torch.Tensor]
    name: str
    cache: kvferry.Pool
    host: kvferry.Pool
    route: str = ""

    def __post_init__(self) -> None:
        count = REQUEST_BYTES // self.cache.item_bytes
        self.kept, self.loaded = torch.randperm(self.cache.items)[: 2 * count].view(2, count)
        self.saved, self.written = torch.randperm(self.host.items)[: 2 * count].view(2, count)
        self.streams = copy_streams()
        self.context.copy(self.host, self.saved, self.cache, self.kept).wait()

    def start(self, direction: str) -> kvferry.Ticket:
        copy = partial(self.context.copy, stream=self.streams[direction])
        if direction == "load":
            return copy(self.cache, self.loaded, self.host, self.saved)
        return copy(self.host, self.written, self.cache, self.kept)

    def run(self, direction: str) -> None:
        ticket = self.start(direction)
        ticket.wait()
        self.route = str(ticket.route)

    def _items(self) -> Iterator[torch.Tensor]:
        return (plane.view(self.cache.items, -1) for plane in self.planes)

    def poison(self) -> None:
        loaded = self.loaded.cuda()
        for items in self._items():
            items[loaded] = 0
        self.context.copy(self.host, self.written, self.cache, self.loaded).wait()

    def verify(self, direction: str) -> None:
        if direction == "store":
            self.context.copy(self.cache, self.loaded, self.host, self.written).wait()
        loaded, kept = self.loaded.cuda(), self.kept.cuda()
        if not all(same_bits(items[loaded], items[kept]) for items in self._items()):
            raise SystemExit(f"{self.name}: a {direction} delivered wrong bytes")


def make_traffic(favor: Favor, planes: list[torch.Tensor], packs: bool) -> Iterator[Traffic]:
    pages = len(planes[0])
    layer_first = list(torch.empty(len(planes), *planes[0].shape, dtype=planes[0].dtype))
    with kvferry.Context(favor=favor) as context:
        traffic = partial(Traffic, context, planes)
        by_page, by_token = context.pool(planes), context.pool(planes, paged=True)
        # The favor does not change the route of long runs.
        if favor == "balance":
            yield traffic("item-major, 2 MiB", by_page, context.host_pool(by_page, pages))
        if favor == "balance" and packs:
            yield traffic(
                "packed, 2 MiB", by_page, context.host_pool(by_page, pages, packed="bf16")
            )
        tokens = pages * PAGE_TOKENS
        yield traffic("item-major, 128 KiB", by_token, context.host_pool(by_token, tokens))
        with context.pool(layer_first, pin=True) as pinned:
            yield traffic("layer-first, 32 KiB", by_page, pinned)
            yield traffic("layer-first, 2 KiB", by_token, context.pool(layer_first, paged=True))


def beside_loops(
    run: Callable[[], object], link: Callable[[], object], loops: dict[str, ModelLoop], rounds: int
) -> Row:
    idle = median_seconds({"copy": run, "link": link}, 2 * rounds + 1)
    row: Row = {"idle, of L": idle["link"] / idle["copy"]}
    for name, loop in loops.items():
        turns = [(loop.run(None)[0], *loop.run(run)) for _ in range(rounds)]
        alone, loaded, copy = (statistics.median(column) for column in zip(*turns, strict=True))
        row |= {f"{name}, of L": idle["link"] / copy, f"{name}, its time": loaded / alone}
    return row


def token_delay(traffic: Traffic, rounds: int) -> Row:
    """An engine reads each step's tokens with two tiny copies, which share the copy engine."""
    device, stream = torch.zeros(2, 8, device="cuda"), torch.cuda.Stream()
    host, times = device.cpu().pin_memory(), []
    for _ in range(2 * rounds + 1):
        ticket = traffic.start("store")
        time.sleep(0.001)
        start = time.perf_counter()
        with torch.cuda.stream(stream):
            for to, of in zip(host, device, strict=True):
                to.copy_(of, non_blocking=True)
        stream.synchronize()
        times.append(time.perf_counter() - start)
        ticket.wait()
    return {"tokens beside a store, ms": 1e3 * statistics.median(times)}


def both_ways(traffic: Traffic, memcpy: Memcpy, rounds: int) -> Row:
    def start_both(mover: Traffic | Memcpy) -> None:
        mover.start("load")
        mover.start("store")

    traffic.poison()
    runs = {"copy": partial(start_both, traffic), "link": partial(start_both, memcpy)}
    seconds = median_seconds(runs, 2 * rounds + 1)
    traffic.context.synchronize()
    traffic.verify("load")
    traffic.verify("store")
    return {
        "GB/s": 2 * REQUEST_BYTES / seconds["copy"] / 1e9,
        "of two memcpys": seconds["link"] / seconds["copy"],
    }


def make_loops() -> dict[str, ModelLoop]:
    return {
        "decode step": ModelLoop(decode_layer()),
        "decode GEMM": ModelLoop(gemm(BATCH, 2 * INTERMEDIATE)),
        "prefill GEMM": ModelLoop(gemm(4096, INTERMEDIATE)),
    }


def measure(arguments: argparse.Namespace) -> list[Row]:
    loops = make_loops()
    planes = make_planes(arguments.pool_gib * (1 << 30) // PAGE_BYTES, arguments.sample)
    memcpy = Memcpy()
    links = {direction: partial(memcpy.run, direction) for direction in ("load", "store")}
    beside = partial(beside_loops, loops=loops, rounds=arguments.rounds)
    rows: list[Row] = [
        {"host runs": "one memcpy", "favor": "", "way": way, "route": "", **beside(link, link)}
        for way, link in links.items()
    ]
    duplex: list[Row] = []
    for favor in arguments.favors:
        for traffic in make_traffic(favor, planes, packs=arguments.sample is not None):
            case: Row = {"host runs": traffic.name, "favor": favor}
            for way, link in links.items():
                traffic.poison()
                figures = beside(partial(traffic.run, way), link)
                traffic.verify(way)
                rows.append({**case, "way": way, "route": traffic.route, **figures})
            delay = token_delay(traffic, arguments.rounds)
            duplex.append(case | both_ways(traffic, memcpy, arguments.rounds) | delay)
    return rows + duplex


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=Path, help="real KV from entropy.py, for a packed pool")
    parser.add_argument("--pool-gib", type=int, default=2, help="the size of each pool")
    parser.add_argument("--rounds", type=int, default=3, help="the median counts")
    parser.add_argument("--favors", nargs="+", choices=get_args(Favor), default=get_args(Favor))
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    torch.manual_seed(1)
    print_rows(measure(arguments), arguments.json)


if __name__ == "__main__":
    main()
