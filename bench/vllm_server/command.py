"""What the commands of this folder share: their options, their servers and their results."""

import argparse
import asyncio
import contextlib
import importlib.metadata
import json
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import kvferry
from models import SHAPES, Model
from server import BenchmarkError, Server, say

TIERS: dict[str, tuple[str, dict[str, object]] | None] = {
    "none": None,
    # Loads within the step give the earliest first token, and the others spare running requests.
    "lru": ("OffloadingConnector", {"eviction_policy": "lru", "sync_load_budget_bytes": 1 << 40}),
    "arc": ("OffloadingConnector", {"eviction_policy": "arc"}),
    "kvferry": ("KvferryConnector", {}),
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def add_options(parser: argparse.ArgumentParser, *options: tuple[str, int, str]) -> None:
    for flag, default, meaning in options:
        parser.add_argument(flag, type=positive, default=default, help=f"{meaning} ({default})")


def new_parser(description: str | None, out: str, requests: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "model", help=f"a name or folder; for random weights, {' or '.join(SHAPES)}"
    )
    parser.add_argument("--trace", type=Path, required=True, help="in Mooncake's format")
    parser.add_argument("--out", type=Path, default=Path(out))
    add_options(
        parser,
        ("--requests", requests, "from the start of the trace"),
        ("--clients", 4, "in a replay"),
    )
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    arguments = parser.parse_args(words[:end])
    arguments.server_flags = words[end + 1 :]
    return arguments


def make_server(
    name: str, tier: str, model: Model, arguments: argparse.Namespace, **settings: object
) -> Server:
    flags = [
        f"--max-model-len={arguments.longest + max(arguments.new_tokens, 15) + 1}",
        f"--kv-cache-memory-bytes={arguments.gpu_tokens * model.token_bytes}",
        "--gpu-memory-utilization=0.02",  # only what must be free at the start, beside the others
        f"--max-num-seqs={2 * arguments.clients}",
        "--max-num-batched-tokens=8192",
        *model.flags,
    ]
    if choice := TIERS[tier]:
        extra = choice[1] | {"cpu_bytes_to_use": arguments.host_tokens * model.token_bytes}
        config = {"kv_connector": choice[0], "kv_role": "kv_both"}
        config_json = json.dumps(config | {"kv_connector_extra_config": extra | settings})
        flags.append(f"--kv-transfer-config={config_json}")
    log = arguments.out / f"{name}.log"
    log.write_text("")
    return Server(name, model, flags + arguments.server_flags, log)


@contextlib.asynccontextmanager
async def running(servers: Sequence[Server]) -> AsyncIterator[None]:
    say(f"starting {', '.join(server.name for server in servers)}")
    try:
        await asyncio.gather(*[server.start() for server in servers])
        yield
    finally:
        await asyncio.gather(*[server.stop() for server in servers])


def versions() -> dict[str, Any]:
    with kvferry.Context() as context:
        gpu = context.device_info()
    found = {"gpu": gpu.name, "gpu_bytes": gpu.memory_bytes, "kvferry": kvferry.__version__}
    return found | {name: importlib.metadata.version(name) for name in ("vllm", "torch")}


def save(results: Any, out: Path) -> None:
    """After each part, so that a run that is cut short keeps what it has measured."""
    (out / "results.json").write_text(json.dumps(results))


def run_command(
    run: Callable[[argparse.Namespace, Path], Awaitable[None]], arguments: argparse.Namespace
) -> None:
    async def until_terminated(scratch: Path) -> None:
        task = asyncio.current_task()
        assert task
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        await run(arguments, scratch)

    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            asyncio.run(until_terminated(Path(scratch)))
    except (BenchmarkError, OSError, kvferry.Error) as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")
