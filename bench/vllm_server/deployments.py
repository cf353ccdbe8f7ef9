"""Check and time whole vLLM servers on a daemon's cache, on one GPU.

    python bench/vllm_server/deployments.py MODEL --trace TRACE [-- FLAGS FOR EVERY SERVER]

`models` checks the restores of small models with other kinds of cache. `engines` runs two servers
of MODEL for each tier: a small cache, two engines, slow tiers, a killed daemon and a restart. The
results and the servers' logs go to --out. docs/performance.md has the method.
"""

import argparse
import asyncio
import contextlib
import json
import signal
import time
from pathlib import Path
from typing import Any

from checks import Reference, check_restore, hit_on_gpu
from command import (
    add_options,
    make_server,
    new_parser,
    parse,
    run_command,
    running,
    save,
    versions,
)
from daemon import Daemon, reconnect
from models import KINDS, Model, find_model
from prompts import random_tokens, read_trace, trace_prompts
from server import BenchmarkError, Server, request_body, say
from slow_tiers import slow_tiers
from summary import describe_deployments
from workloads import replay

_RESTORES = 21


def parse_arguments() -> argparse.Namespace:
    # In a shorter replay, kvferry's policy has not yet learnt more than LRU knows.
    parser = new_parser(__doc__, "build/vllm-deployments", requests=400)
    parts = ["models", "engines"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    peers = ["lru", "arc"]
    parser.add_argument(
        "--peers", nargs="*", choices=peers, default=peers, help="each takes room for two servers"
    )
    parser.add_argument("--server-program", default="redis-server", help="Valkey's or Redis's")
    add_options(
        parser,
        ("--length", 8192, "of the prompts that are checked and timed"),
        ("--longest", 16 << 10, "prompt of the trace"),
        ("--gpu-tokens", 17 << 10, "the size of each server's cache on the GPU"),
        ("--host-tokens", 24 << 10, "host memory for each engine, in tokens that are not packed"),
        ("--block-tokens", 32, "for each block of the trace"),
        ("--new-tokens", 8, "in each answer of a replay"),
        ("--large-gib", 64, "the cache with which an engine's start is timed"),
    )
    return parse(parser)


async def check_kind(kind: str, arguments: argparse.Namespace, scratch: Path) -> Any:
    model = find_model(kind, scratch)
    async with Daemon(scratch, kind) as daemon:
        server = make_server(kind, "kvferry", model, arguments, shared=daemon.socket)
        async with running([server]):
            block = int(await server.probe("block_tokens"))
            reference = await hit_on_gpu(server, arguments.length // block * block)
            return await check_restore(server, reference)


async def check_kinds(arguments: argparse.Namespace, scratch: Path, results: Any) -> None:
    checks = [check_kind(kind, arguments, scratch) for kind in KINDS]
    found = dict(zip(KINDS, await asyncio.gather(*checks, return_exceptions=True), strict=True))
    failures = {kind: each for kind, each in found.items() if isinstance(each, BaseException)}
    results["models"] = {kind: found[kind] for kind in KINDS if kind not in failures}
    if failures:
        raise BenchmarkError("; ".join(f"{kind}: {error}" for kind, error in failures.items()))


async def _restore_ms(server: Server, reference: Reference) -> float:
    """With one new token, the step is a CUDA graph, whose time varies least."""
    length = reference.length
    body = request_body(json.loads(reference.body)["prompt"][: length + 1])
    await server.forget()
    await asyncio.sleep(0.05)
    answer = await server.ask(body)
    if answer.cached_tokens != length:
        raise BenchmarkError(f"'{server.name}' had {answer.cached_tokens} tokens, not {length}")
    return answer.times_ms[0]


async def kill_under_load(ours: list[Server], daemon: Daemon, length: int) -> dict[str, int]:
    """A request that fails ends the benchmark. The engines must start the daemon again."""
    model, answered = ours[0].model, 0
    bodies = [request_body(random_tokens(model, length // 2 + 1, "kill", n), 4) for n in range(8)]

    async def client(server: Server, first: int) -> None:
        nonlocal answered
        for body in (bodies[first:] + bodies[:first]) * 2:
            await server.ask(body)
            answered += 1

    clients = asyncio.gather(*[client(server, first) for server in ours for first in (0, 4)])
    while answered < 4 * len(bodies) + 2 and not clients.done():
        await asyncio.sleep(0.005)
    before = answered
    await daemon.stop(signal.SIGKILL)
    await clients
    await reconnect(ours, 0)
    await check_restore(ours[1], await hit_on_gpu(ours[0], length))
    return {"answered_before": before, "answered_after": answered - before}


async def restart(
    server: Server, reference: Reference, arguments: argparse.Namespace, scratch: Path
) -> dict[str, Any]:
    """Two more servers start beside it, so that both meet the same load on the machine."""

    async def timed(each: Server) -> float:
        start = time.monotonic()
        await each.start()
        return time.monotonic() - start

    async with Daemon(scratch, "large") as daemon, contextlib.AsyncExitStack() as stack:
        large = {"shared": daemon.socket, "cpu_bytes_to_use": arguments.large_gib << 30}
        servers = [
            make_server("start-none", "none", server.model, arguments),
            make_server("start-large", "kvferry", server.model, arguments, **large),
        ]
        for each in (*servers, server):
            stack.push_async_callback(each.stop)
        seconds = await asyncio.gather(*map(timed, (*servers, server)))
        await asyncio.gather(*[each.stop() for each in servers])
        await daemon.stop(signal.SIGKILL)
        await server.ask(request_body(random_tokens(server.model, 100, "warm up"), 4))
        times = [await _restore_ms(server, reference) for _ in range(_RESTORES)]
        await check_restore(server, reference)
    return {"start_s": {"none": seconds[0], "large": seconds[1]}, "after_ms": times}


async def run_engines(
    model: Model, arguments: argparse.Namespace, scratch: Path, results: Any
) -> None:
    trace, length = read_trace(arguments.trace, arguments.requests), arguments.length
    size = arguments.host_tokens * model.token_bytes
    async with Daemon(scratch, "engines") as daemon:
        pairs = {
            tier: [make_server(f"{tier}-{n}", tier, model, arguments) for n in range(2)]
            for tier in arguments.peers
        }
        theirs = [server for pair in pairs.values() for server in pair]
        ours = pairs["kvferry"] = [
            make_server(
                f"kvferry-{n}", "kvferry", model, arguments, shared=daemon.socket, always_load=n > 0
            )
            for n in range(2)
        ]
        async with running(theirs + ours):
            warm_up = request_body(random_tokens(model, length, "warm up"), 4)
            await asyncio.gather(*[each.ask(warm_up) for each in theirs + ours])
            for part, engines in (("one_engine", 1), ("two_engines", 2)):
                say(f"replaying the trace on {part.replace('_', ' ')}")
                await daemon.restart(ours, engines * size)
                for server in theirs:
                    await server.forget(offloaded_too=True)
                prompts = trace_prompts(
                    model, trace, arguments.block_tokens, arguments.longest, part
                )
                fleets = {tier: pair[:engines] for tier, pair in pairs.items()}
                found = await replay(fleets, prompts, arguments.new_tokens, arguments.clients)
                results[part] = found
                save(results, arguments.out)
            await asyncio.gather(*[each.stop() for each in theirs])
            reference = await hit_on_gpu(ours[0], length)
            results["other_engine"] = await check_restore(ours[1], reference)
            say("killing the daemon under load")
            results["killed_daemon"] = await kill_under_load(ours, daemon, length)
            save(results, arguments.out)
            program = arguments.server_program
            results["slow_tiers"] = await slow_tiers(
                ours[0], ours[1], daemon, length, program, scratch
            )
            save(results, arguments.out)
            await daemon.restart(ours, 2 * size)
            reference = await hit_on_gpu(ours[0], length)
            before = [await _restore_ms(ours[0], reference) for _ in range(_RESTORES)]
        say("restarting an engine")
        results["restart"] = await restart(ours[0], reference, arguments, scratch)
        results["restart"]["before_ms"] = before


async def run(arguments: argparse.Namespace, scratch: Path) -> None:
    results: Any = {"settings": vars(arguments) | {"trace": arguments.trace.name, "out": None}}
    results["versions"] = versions()
    try:
        if "models" in arguments.parts:
            await check_kinds(arguments, scratch, results)
        if "engines" in arguments.parts:
            await run_engines(find_model(arguments.model, scratch), arguments, scratch, results)
    finally:
        save(results, arguments.out)
        print("\n".join(describe_deployments(results)))


if __name__ == "__main__":
    run_command(run, parse_arguments())
