"""Restore prompts through KvferryLinker and through HiCache, on verified bytes, and print Markdown.

Each setting gets a process with SGLang's own radix cache and pools, and the same host memory. They
start together, and are measured one at a time. No model runs.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from launch import daemon, linker_config

LINKER = "linker"
LOAD_MODES = {LINKER: "prefetch", "linker, layer_wise": "layer_wise"}
# The I/O back end, the layout of host memory, and the thread blocks of a load.
HICACHE = {
    "default": ("kernel", "page_first", None),
    "kernel, page_first, 16 blocks": ("kernel", "page_first", 16),
    "kernel, layer_first, 16 blocks": ("kernel", "layer_first", 16),
    "direct, page_first_direct": ("direct", "page_first_direct", None),
    "direct, layer_first": ("direct", "layer_first", None),
}


def _flags(setting: str, options: argparse.Namespace, folder: str) -> dict[str, Any]:
    if mode := LOAD_MODES.get(setting):
        config = linker_config(Path(folder, mode), mode)
        return {
            "enable_unified_cache_external_linker": True,
            "unified_cache_external_linker_backend": "dynamic",
            "unified_cache_external_linker_config": config,
        }
    backend, layout, blocks = HICACHE[setting]
    if blocks:
        os.environ["SGLANG_HICACHE_LOAD_BLOCK_QUOTA"] = str(blocks)
    return {
        "enable_hierarchical_cache": True,
        "hicache_io_backend": backend,
        "hicache_mem_layout": layout,
        # SGLang rounds up to the next page.
        "hicache_ratio": (options.host_tokens - options.page_size / 2) / device_tokens(options),
    }


def device_tokens(options: argparse.Namespace) -> int:
    return int(max(options.tokens) + 4 * options.page_size)


def _work(setting: str, options: argparse.Namespace, folder: str, pipe: Any) -> None:
    """It answers once when it is ready, and once with its figures."""
    try:
        flags = _flags(setting, options, folder)
        from radix_rig import Rig

        rig = Rig(Path(tempfile.mkdtemp(dir=folder)), options, device_tokens(options), flags)
        rig.save(0, min(options.tokens))
        rig.restore(0, min(options.tokens))  # kernels are compiled at their first use
        pipe.send(None)
        pipe.recv()
        seconds = {}
        for seed, tokens in enumerate(options.tokens, 1):
            rig.save(seed, tokens)
            restores = [rig.restore(seed, tokens) for _ in range(1 + options.rounds)][1:]
            if any(restored != tokens for restored, _ in restores):
                raise RuntimeError(f"a restore of {tokens} tokens was short")
            seconds[tokens] = statistics.median(taken for _, taken in restores)
        # Twice as many tokens as the memory holds raw.
        size = min(options.tokens) // 4
        seeds = range(1000, 1000 + 2 * options.host_tokens // size)
        for seed in seeds:
            rig.save(seed, size)
        pipe.send({"seconds": seconds, "held": sum(rig.restore(seed, size)[0] for seed in seeds)})
    except Exception:
        pipe.send(traceback.format_exc())


def _answer(pipe: Any, deadline: float) -> Any:
    try:
        return pipe.recv() if pipe.poll(max(deadline - time.monotonic(), 0)) else "it took too long"
    except EOFError:
        return "its process died"


def measure(options: argparse.Namespace, start_method: str = "spawn") -> dict[str, Any]:
    """The figures of each setting, or the text of its failure."""
    context: Any = multiprocessing.get_context(start_method)
    token_bytes = 2 * options.layers * options.heads * options.head_size * 2
    processes, pipes = [], {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as daemons:
        for mode in LOAD_MODES.values():
            daemons.enter_context(daemon(Path(folder, mode), options.host_tokens * token_bytes))
        try:
            for setting in (*LOAD_MODES, *(options.hicache or HICACHE)):
                pipes[setting], theirs = context.Pipe()
                processes.append(
                    context.Process(target=_work, args=(setting, options, folder, theirs))
                )
                processes[-1].start()
                theirs.close()
            deadline = time.monotonic() + options.start_timeout
            results = {setting: _answer(pipe, deadline) for setting, pipe in pipes.items()}
            for process, failure in zip(processes, results.values(), strict=True):
                if failure:
                    process.kill()  # or it could disturb the others
            for setting, pipe in pipes.items():
                if not results[setting]:
                    pipe.send(None)
                    results[setting] = _answer(pipe, time.monotonic() + options.start_timeout)
                print(f"{setting}: {results[setting]}", file=sys.stderr)
        finally:
            for process in processes:
                process.kill()
                process.join()
    return results


def table(results: dict[str, Any], lengths: Sequence[int]) -> Iterator[str]:
    done = {setting: found for setting, found in results.items() if isinstance(found, dict)}
    yield f"| | {' | '.join(f'{tokens:,} tokens, ms' for tokens in lengths)} | tokens held |"
    yield "| --- " * (len(lengths) + 2) + "|"
    for setting in results:
        cells = ["failed"] * (len(lengths) + 1)
        if found := done.get(setting):
            cells = [f"{found['seconds'][tokens] * 1e3:.1f}" for tokens in lengths]
            cells.append(f"{found['held']:,}")
        yield f"| {'HiCache, ' * (setting in HICACHE)}{setting} | {' | '.join(cells)} |"
    ours, done = done.get(LINKER), {name: done[name] for name in HICACHE if name in done}
    if ours and done:
        ratios = [
            ours["seconds"][tokens] / min(found["seconds"][tokens] for found in done.values())
            for tokens in lengths
        ]
        ratios.append(ours["held"] / max(found["held"] for found in done.values()))
        yield f"| the linker over HiCache's best | {' | '.join(f'{r:.2f}' for r in ratios)} |"


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[8192, 32768])
    parser.add_argument("--host-tokens", type=int, default=49152, help="host memory, in raw tokens")
    parser.add_argument("--layers", type=int, default=32, help="the defaults are Llama-3.1-8B's")
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--head-size", type=int, default=128)
    parser.add_argument("--page-size", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--hicache", action="append", choices=HICACHE, help="by default, all")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--start-timeout", type=float, default=300, help="in seconds")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    options = parser.parse_args(arguments)
    if any(tokens <= 0 or tokens % (4 * options.page_size) for tokens in options.tokens):
        parser.error("each of --tokens must be a multiple of four pages")
    if options.host_tokens <= device_tokens(options):
        parser.error("HiCache needs more --host-tokens than the longest prompt and four pages")
    return options


def main() -> int:
    options = parse()
    results = measure(options)
    print(*table(results, options.tokens), sep="\n")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    return any(isinstance(found, str) for found in results.values())


if __name__ == "__main__":
    sys.exit(main())
