"""What the serving benchmarks share: a paged cache in Llama-3.1-8B's geometry, and their output."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

LAYERS, KV_HEADS, HEAD_SIZE = 32, 8, 128
PAGE_TOKENS = 16
PAGE_BYTES = 2 * LAYERS * PAGE_TOKENS * KV_HEADS * HEAD_SIZE * 2

Row = dict[str, str | float]


def make_planes(pages: int, sample: Path | None = None) -> list[torch.Tensor]:
    """K and V of each layer, filled by repeating the sample, or else with random values."""
    shape = (2 * LAYERS, pages, PAGE_TOKENS, KV_HEADS, HEAD_SIZE)
    if sample is None:
        return list(torch.randn(shape, dtype=torch.bfloat16, device="cuda"))
    values = torch.frombuffer(bytearray(sample.read_bytes()), dtype=torch.bfloat16).cuda()
    count = pages * PAGE_BYTES // 2
    return list(values.repeat(-(-count // len(values)))[:count].view(shape))


def same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    return bool(torch.equal(left.view(torch.int16), right.view(torch.int16)))


def seconds_of(run: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def median_seconds(runs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The runs take turns, since the speed of the link drifts."""
    turns = [{name: seconds_of(run) for name, run in runs.items()} for _ in range(rounds)]
    return {name: statistics.median(turn[name] for turn in turns) for name in runs}


def print_rows(rows: list[Row], as_json: bool) -> None:
    if as_json:
        json.dump({"gpu": torch.cuda.get_device_name(), "rows": rows}, sys.stdout, indent=1)
        return
    headings: list[str] = []
    for row in rows:
        if list(row) != headings:
            headings = list(row)
            print(f"\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}")
        cells = (f"{value:.2f}" if isinstance(value, float) else value for value in row.values())
        print(f"| {' | '.join(map(str, cells))} |")
