"""Compare whole vLLM servers on one GPU: no offload, vLLM's own CPU tier, and kvferry.

    python bench/vllm_server/compare.py MODEL --trace TRACE [-- FLAGS FOR EVERY SERVER]

It checks each tier's restores, and then times them. The results, a table, a plot and the servers'
logs go to --out. docs/performance.md has the method.
"""

import argparse
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from checks import check_restore, hit_on_gpu
from command import (
    TIERS,
    add_options,
    make_server,
    new_parser,
    parse,
    positive,
    run_command,
    running,
    save,
    versions,
)
from daemon import Daemon
from models import find_model
from prompts import random_tokens, read_trace, trace_prompts
from server import Server, request_body, say
from summary import write_summary
from workloads import beside_loads, first_tokens, next_turns, replay

_PARTS = (
    *("checks", "first_token", "next_turn", "load_gb_per_s"),
    *("beside_loads", "no_reuse", "trace"),
)
_MEMORY_FLAGS = ("--kv-cache-memory-bytes", "--gpu-memory-utilization")
_BYTES_FOR_FOUR_SERVERS = 120 << 30  # of an 8B model


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__, "build/vllm-server", requests=144)
    parser.add_argument("--tiers", nargs="+", choices=list(TIERS), default=list(TIERS))
    parser.add_argument("--lengths", nargs="+", type=positive, default=[1024, 8192, 32768])
    add_options(
        parser,
        ("--gpu-tokens", 48 << 10, "the size of each server's cache on the GPU"),
        ("--host-tokens", 160 << 10, "its host memory, in tokens that are not packed"),
        ("--rounds", 16, "of each first token, and more of a short prompt"),
        ("--block-tokens", 64, "for each block of the trace"),
        ("--unique-requests", 48, "in the traffic with no reuse"),
        ("--new-tokens", 32, "in each answer of a replay"),
    )
    parser.add_argument("--no-restart", action="store_true", help="leave out the check of the disk")
    arguments = parse(parser)
    arguments.longest = max(arguments.lengths)
    return arguments


async def empty(servers: Sequence[Server], daemon: Daemon, arguments: argparse.Namespace) -> None:
    for server in servers:
        if server.name == "kvferry":  # a reset would keep the old blocks until they age out
            await daemon.restart([server], arguments.host_tokens * server.model.token_bytes)
        await server.forget(offloaded_too=server.name != "kvferry")


async def loaded(server: Server) -> list[float]:
    return [await server.metric(f"kv_offload_load_{unit}_total") for unit in ("bytes", "time")]


async def measure(
    servers: Sequence[Server],
    daemon: Daemon,
    trace: list[list[int]],
    arguments: argparse.Namespace,
    results: Any,
) -> None:
    model, longest = servers[0].model, max(arguments.lengths)
    for server in servers:
        await server.ask(request_body(random_tokens(model, longest // 4, "warm up"), 4))
        if server.name != "none":
            say(f"checking the restores of '{server.name}'")
            results["checks"][server.name] = [
                await check_restore(server, await hit_on_gpu(server, length))
                for length in arguments.lengths
            ]
    for length in arguments.lengths:
        say(f"timing the first token at {length} tokens")
        before = [await loaded(server) for server in servers]
        for case, times in (await first_tokens(servers, length, arguments.rounds)).items():
            results["first_token"].setdefault(length, {}).setdefault(case, {}).update(times)
        for server, earlier in zip(servers, before, strict=True):
            size, seconds = map(operator.sub, await loaded(server), earlier)
            if seconds:
                results["load_gb_per_s"].setdefault(length, {})[server.name] = size / seconds / 1e9
        save(results, arguments.out)
    say("timing a conversation's next turn")
    for case, times in (await next_turns(servers, longest, 2 * arguments.rounds)).items():
        results["next_turn"].setdefault(case, {}).update(times)
    if tiers := [server for server in servers if server.name != "none"]:
        say("timing tokens beside loads")
        await empty(tiers, daemon, arguments)
        results["beside_loads"] = await beside_loads(tiers, longest // 4, arguments.gpu_tokens)
    unique = range(arguments.unique_requests)
    traffic = {
        "no_reuse": [random_tokens(model, longest // 8, "unique", n) for n in unique],
        "trace": trace_prompts(model, trace, arguments.block_tokens, longest),
    }
    for name, prompts in traffic.items():
        say(f"replaying {len(prompts)} requests ({name.replace('_', ' ')})")
        await empty(servers, daemon, arguments)
        fleets = {server.name: [server] for server in servers}
        results[name] |= await replay(fleets, prompts, arguments.new_tokens, arguments.clients)
        save(results, arguments.out)


async def run(arguments: argparse.Namespace, scratch: Path) -> None:
    trace = read_trace(arguments.trace, arguments.requests)
    model = find_model(arguments.model, scratch)
    settings = vars(arguments) | {"trace": arguments.trace.name, "out": None}
    results: Any = {"settings": settings, "token_bytes": model.token_bytes, "versions": versions()}
    results |= {part: {} for part in _PARTS}
    size = 2 * sum(arguments.lengths) * model.token_bytes
    disk = {"path": [str(scratch / "store")], "disk_bytes": size}
    async with Daemon(scratch, "compare") as daemon:
        ours = {"kvferry": {"shared": daemon.socket}}
        servers = {
            tier: make_server(tier, tier, model, arguments, **ours.get(tier, {}))
            for tier in arguments.tiers
        }
        if "none" in servers and results["versions"]["gpu_bytes"] < _BYTES_FOR_FOUR_SERVERS:
            async with running([alone := servers.pop("none")]):
                await measure([alone], daemon, trace, arguments, results)
        references = []
        async with running(list(servers.values())):
            if servers:
                await measure(list(servers.values()), daemon, trace, arguments, results)
            if (server := servers.get("kvferry")) and not arguments.no_restart:
                await daemon.restart([server], size, **disk)
                references = [await hit_on_gpu(server, length) for length in arguments.lengths]
        await daemon.stop()
        if references:
            again = disk | {"shared": daemon.socket, "cpu_bytes_to_use": size, "always_load": True}
            server = make_server("kvferry-disk", "kvferry", model, arguments, **again)
            # It is alone now, so vLLM can size and map its cache as it does by default.
            server.flags = [flag for flag in server.flags if not flag.startswith(_MEMORY_FLAGS)]
            server.flags.append("--gpu-memory-utilization=0.8")  # the rest is for the probe
            async with running([server]):
                await server.ask(request_body(random_tokens(model, 100, "warm up"), 4))
                results["restart"] = [await check_restore(server, one) for one in references]
    save(results, arguments.out)
    print(write_summary([arguments.out / "results.json"], arguments.out))


if __name__ == "__main__":
    run_command(run, parse_arguments())
