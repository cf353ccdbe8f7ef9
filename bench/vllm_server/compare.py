"""Compare whole vLLM servers on one GPU: no offload, vLLM's own CPU tier, and kvferry.

    python bench/vllm_server/compare.py MODEL --trace TRACE [-- FLAGS FOR EVERY SERVER]

It checks each tier's restores, and then times them. The results, a table, a plot and the servers'
logs go to --out. docs/performance.md has the method.
"""

import argparse
import asyncio
import contextlib
import importlib.metadata
import json
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import kvferry
from checks import check_restore, hit_on_gpu
from models import SHAPES, Model, find_model
from prompts import random_tokens, read_trace, trace_prompts
from server import BenchmarkError, Server, request_body
from summary import write_summary
from workloads import first_tokens, replay

TIERS: dict[str, tuple[str, dict[str, object]] | None] = {
    "none": None,
    "lru": ("OffloadingConnector", {"eviction_policy": "lru"}),
    "arc": ("OffloadingConnector", {"eviction_policy": "arc"}),
    "kvferry": ("KvferryConnector", {}),
}
_MEMORY_FLAGS = ("--kv-cache-memory-bytes", "--gpu-memory-utilization")
_START = time.monotonic()


def _say(text: str) -> None:
    print(f"[{time.monotonic() - _START:4.0f} s] {text}", file=sys.stderr, flush=True)


def _save(results: Any, out: Path) -> None:
    """After each part, so that a run that is cut short keeps what it has measured."""
    (out / "results.json").write_text(json.dumps(results))


def _positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "model", help=f"a name or folder; for random weights, {' or '.join(SHAPES)}"
    )
    parser.add_argument("--trace", type=Path, required=True, help="in Mooncake's format")
    parser.add_argument("--out", type=Path, default=Path("build/vllm-server"))
    parser.add_argument("--tiers", nargs="+", choices=list(TIERS), default=list(TIERS))
    parser.add_argument("--lengths", nargs="+", type=_positive, default=[1024, 8192, 32768])
    for flag, default, meaning in [
        ("--gpu-tokens", 48 << 10, "the size of each server's cache on the GPU"),
        ("--host-tokens", 160 << 10, "its host memory, in tokens that are not packed"),
        ("--rounds", 16, "of each first token"),
        ("--requests", 144, "from the start of the trace"),
        ("--block-tokens", 64, "for each block of the trace"),
        ("--unique-requests", 48, "in the traffic with no reuse"),
        ("--new-tokens", 32, "in each answer of a replay"),
        ("--clients", 4, "in a replay"),
    ]:
        parser.add_argument(flag, type=_positive, default=default, help=f"{meaning} ({default})")
    parser.add_argument("--no-restart", action="store_true", help="leave out the check of the disk")
    end = words.index("--") if "--" in words else len(words)
    arguments = parser.parse_args(words[:end])
    arguments.server_flags = words[end + 1 :]
    return arguments


def make_server(
    name: str, tier: str, model: Model, arguments: argparse.Namespace, **settings: object
) -> Server:
    flags = [
        f"--max-model-len={max(arguments.lengths) + max(arguments.new_tokens, 8) + 1}",
        f"--kv-cache-memory-bytes={arguments.gpu_tokens * model.token_bytes}",
        "--gpu-memory-utilization=0.1",  # only what must be free at the start, beside the others
        f"--max-num-seqs={2 * arguments.clients}",
        "--max-num-batched-tokens=8192",
    ]
    if choice := TIERS[tier]:
        extra = choice[1] | {"cpu_bytes_to_use": arguments.host_tokens * model.token_bytes}
        config = {"kv_connector": choice[0], "kv_role": "kv_both"}
        config_json = json.dumps(config | {"kv_connector_extra_config": extra | settings})
        flags.append(f"--kv-transfer-config={config_json}")
    log = arguments.out / f"{name}.log"
    log.write_text("")
    return Server(name, model, flags + arguments.server_flags, log)


async def measure(
    servers: Sequence[Server], trace: list[list[int]], arguments: argparse.Namespace, results: Any
) -> None:
    model, longest = servers[0].model, max(arguments.lengths)
    for server in servers:
        await server.ask(request_body(random_tokens(model, longest // 4, "warm up"), 4))
        if server.name != "none":
            _say(f"checking the restores of '{server.name}'")
            results["checks"][server.name] = [
                await check_restore(server, await hit_on_gpu(server, length))
                for length in arguments.lengths
            ]
    for length in arguments.lengths:
        _say(f"timing the first token at {length} tokens")
        for case, times in (await first_tokens(servers, length, arguments.rounds)).items():
            results["first_token"].setdefault(length, {}).setdefault(case, {}).update(times)
        _save(results, arguments.out)
    for server in servers:
        if seconds := await server.metric("kv_offload_load_time_total"):
            loaded = await server.metric("kv_offload_load_bytes_total")
            results["load_gb_per_s"][server.name] = loaded / seconds / 1e9
    unique = range(arguments.unique_requests)
    traffic = {
        "no_reuse": [random_tokens(model, longest // 8, "unique", n) for n in unique],
        "trace": trace_prompts(model, trace, arguments.block_tokens, longest),
    }
    for name, prompts in traffic.items():
        _say(f"replaying {len(prompts)} requests ({name.replace('_', ' ')})")
        results[name] |= await replay(servers, prompts, arguments.new_tokens, arguments.clients)
        _save(results, arguments.out)


@contextlib.asynccontextmanager
async def running(servers: Sequence[Server]) -> AsyncIterator[None]:
    _say(f"starting {', '.join(server.name for server in servers)}")
    try:
        await asyncio.gather(*[server.start() for server in servers])
        yield
    finally:
        await asyncio.gather(*[server.stop() for server in servers])


def _versions() -> dict[str, str]:
    with kvferry.Context() as context:
        found = {"gpu": context.device_info().name, "kvferry": kvferry.__version__}
    return found | {name: importlib.metadata.version(name) for name in ("vllm", "torch")}


async def run(arguments: argparse.Namespace, scratch: Path) -> None:
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    trace = read_trace(arguments.trace, arguments.requests)
    model = find_model(arguments.model, scratch)
    settings = vars(arguments) | {"trace": arguments.trace.name, "out": None}
    results: Any = {"settings": settings, "token_bytes": model.token_bytes, "versions": _versions()}
    results |= {
        part: {} for part in ("checks", "first_token", "load_gb_per_s", "no_reuse", "trace")
    }
    servers = {tier: make_server(tier, tier, model, arguments) for tier in arguments.tiers}
    # Three servers of an 8B model fill a GPU of 80 GB, so this one runs before the others.
    alone = [servers.pop("none")] if "none" in servers else []
    with_disk, references = [], []
    if "kvferry" in servers and not arguments.no_restart:
        size = 2 * sum(arguments.lengths) * model.token_bytes
        disk = {"path": str(scratch / "store"), "disk_bytes": size, "cpu_bytes_to_use": size}
        with_disk.append(make_server("kvferry-disk", "kvferry", model, arguments, **disk))
    for group, beside in ((alone, with_disk), (list(servers.values()), [])):
        if not group + beside:
            continue
        async with running(group + beside):
            for server in beside:
                references = [await hit_on_gpu(server, length) for length in arguments.lengths]
                await server.stop()
            if group:
                await measure(group, trace, arguments, results)
    for server in with_disk:
        # It is alone now, so vLLM can size and map its cache as it does by default.
        server.flags = [flag for flag in server.flags if not flag.startswith(_MEMORY_FLAGS)]
        server.flags.append("--gpu-memory-utilization=0.8")  # the rest is for the probe
        async with running([server]):
            await server.ask(request_body(random_tokens(model, 100, "warm up"), 4))
            results["restart"] = [await check_restore(server, one) for one in references]
            _save(results, arguments.out)


def main() -> None:
    arguments = parse_arguments(sys.argv[1:])
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            asyncio.run(run(arguments, Path(scratch)))
    except (BenchmarkError, OSError, kvferry.Error) as error:
        sys.exit(f"compare.py: {error}")
    print(write_summary([arguments.out / "results.json"], arguments.out))


if __name__ == "__main__":
    main()
